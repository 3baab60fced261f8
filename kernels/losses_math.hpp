// Arithmetic for the losses. Their formulas are generic in a type T, which is a scalar on a GPU and
// a vector of them on a CPU, so they choose with `select` and never branch on data.
#pragma once

#include "kernels/loss_job.h"
#include "kernels/scalar.hpp"

namespace {

// Every element of a caller's array passes through these two.
template <class T, class Stored> RT_INLINE T load(const Stored *from) { return T(*from); }
template <class T, class Stored> RT_INLINE void store(Stored *to, T x) { *to = Stored(x); }

template <class T> struct ScalarOf {
    using Type = T;
};
template <class T> using Scalar = typename ScalarOf<T>::Type;

template <class T> constexpr bool is_single = sizeof(Scalar<T>) == 4;
template <class T> constexpr double largest = is_single<T> ? FLT_MAX : DBL_MAX;

template <class T> RT_INLINE T select(bool condition, T a, T b) { return condition ? a : b; }

RT_INLINE float exponential(float x) { return expf(x); }
RT_INLINE double exponential(double x) { return exp(x); }
template <class T> RT_INLINE T exponential_of_nonpositive(T x) { return exponential(x); }

RT_INLINE float log_one_plus(float x) { return log1pf(x); }
RT_INLINE double log_one_plus(double x) { return log1p(x); }

// A weight of zero silences even an infinity.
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

template <class T> struct Settings {
    T threshold, sharpness, positive_weight, hard_share, soft_share;

    RT_INLINE explicit Settings(const rt_loss_job &job)
        : threshold(job.threshold), sharpness(job.sharpness), positive_weight(job.positive_weight),
          hard_share(job.hard_share), soft_share(job.soft_share) {}
};

} // namespace
