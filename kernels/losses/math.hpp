// Arithmetic for the losses. Their formulas are generic in a type T, which is a scalar on a GPU and
// a vector of them on a CPU, so they choose with `select` and never branch on data.
#pragma once

#include "kernels/formats/halves.hpp"
#include "kernels/losses/job.h"

namespace {

template <class T> struct ScalarOf {
    using Type = T;
};
template <class T> using Scalar = typename ScalarOf<T>::Type;

template <class T> constexpr bool is_single = sizeof(Scalar<T>) == 4;
template <class T> constexpr double largest = is_single<T> ? FLT_MAX : DBL_MAX;

template <class Stored> RT_INLINE Stored *typed(const rt_array &array) {
    return static_cast<Stored *>(array.data);
}

// A float32 kernel takes the 16-bit types by a branch at each access, which always goes the same
// way. A kernel for each mixture of types would take many times as long to compile.
template <class T> RT_INLINE bool is_narrow(const rt_array &array) {
    return is_single<T> && array.dtype != RT_FLOAT32;
}

template <class T> RT_INLINE uint64_t item_size(const rt_array &array) {
    return is_narrow<T>(array) ? sizeof(uint16_t) : sizeof(T);
}

// A GPU has instructions for most of these conversions.
RT_INLINE float from_half(rt_dtype dtype, uint16_t bits) {
    if (dtype == RT_BFLOAT16)
        return same_bits<BFloat16>(bits);
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    return same_bits<Float16>(bits);
#endif
}

RT_INLINE uint16_t to_half(rt_dtype dtype, float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint16_t bits;
    if (dtype == RT_BFLOAT16)
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    else
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    return dtype == RT_BFLOAT16 ? BFloat16(x).bits : Float16(x).bits;
#endif
}

template <class T> RT_INLINE T load(const rt_array &array, uint64_t at) {
    return is_narrow<T>(array) ? from_half(array.dtype, typed<uint16_t>(array)[at])
                               : typed<T>(array)[at];
}

template <class T> RT_INLINE void store(const rt_array &array, uint64_t at, T x) {
    if (is_narrow<T>(array))
        typed<uint16_t>(array)[at] = to_half(array.dtype, float(x));
    else
        typed<T>(array)[at] = x;
}

template <class T> RT_INLINE T select(bool condition, T a, T b) { return condition ? a : b; }

RT_INLINE float exponential(float x) { return expf(x); }
RT_INLINE double exponential(double x) { return exp(x); }
template <class T> RT_INLINE T exponential_of_nonpositive(T x) { return exponential(x); }

RT_INLINE float log_one_plus(float x) { return log1pf(x); }
RT_INLINE double log_one_plus(double x) { return log1p(x); }

// weight * x, except that a weight of 0 gives 0 even if x is infinite or NaN.
template <class T> RT_INLINE T weigh(T weight, T x) {
    return select(weight == T(0), T(0), weight * x);
}

template <int N> constexpr double inverse_factorial = inverse_factorial<N - 1> / N;
template <> constexpr double inverse_factorial<0> = 1;

// The terms First to Last of the series of exp(x), divided by x^First.
template <int First, int Last, class T> RT_INLINE T exponential_series(T x) {
    if constexpr (First == Last)
        return T(inverse_factorial<Last>);
    else
        return multiply_add(exponential_series<First + 1, Last>(x), x, T(inverse_factorial<First>));
}

// The job's options in the type that the formula computes in.
template <class T> struct Settings {
    T threshold, sharpness, positive_weight, hard_share, soft_share;
    T softcap, inverse_softcap, z_loss;
    bool has_softcap;

    RT_INLINE explicit Settings(const rt_loss_job &job)
        : threshold(job.threshold), sharpness(job.sharpness), positive_weight(job.positive_weight),
          hard_share(job.hard_share), soft_share(job.soft_share), softcap(job.softcap),
          inverse_softcap(job.inverse_softcap), z_loss(job.z_loss), has_softcap(job.softcap != 0) {}
};

} // namespace
