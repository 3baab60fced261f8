// Two vector registers that act as one number. GCC does not reliably vectorise loops with as many
// choices as the losses have, and a formula that is given two registers overlaps their latencies.
#pragma once

#include <string.h>

#include "kernels/cpu/prefetch.hpp"
#include "kernels/cpu/registers.hpp"
#include "kernels/losses/math.hpp"

// For what is long, and not worth compiling into every loop.
#define RT_OUTLINE __attribute__((noinline))

namespace {

// Where these have no overload, the templates of scalar.hpp work on registers too.
#ifdef RT_INTRINSIC
#define RT_OVERLOADS(R, suffix)                                                                    \
    RT_INLINE R multiply_add(R a, R b, R c) { return RT_INTRINSIC(fmadd_##suffix)(a, b, c); }      \
    RT_INLINE R at_least(R x, R bound) { return RT_INTRINSIC(max_##suffix)(bound, x); }            \
    RT_INLINE R at_most(R x, R bound) { return RT_INTRINSIC(min_##suffix)(bound, x); }
RT_OVERLOADS(Register<float>, ps)
RT_OVERLOADS(Register<double>, pd)
#undef RT_OVERLOADS
#endif

template <class S> struct Lanes {
    using Real = Register<S>;
    using Bits = decltype(Real{} < Real{});
    static constexpr uint64_t half = register_bytes / sizeof(S), width = 2 * half;

    struct Mask {
        Bits low, high;
    };

    Real low, high;

    Lanes() = default;
    RT_INLINE Lanes(Real low, Real high) : low(low), high(high) {}
    RT_INLINE explicit Lanes(S x) : low(x - Real{}), high(low) {}

    // Left to itself GCC copies 16 bytes at a time, and the wider load that follows has to wait.
    RT_INLINE Lanes(const Lanes &other) : low(other.low), high(other.high) {}
    RT_INLINE void operator=(const Lanes &other) { low = other.low, high = other.high; }

    RT_INLINE S operator[](uint64_t lane) const { return reinterpret_cast<const S *>(this)[lane]; }

    template <class Source> static RT_INLINE Lanes generate(Source source) {
        Real low = {}, high = {};
#pragma GCC unroll 16
        for (uint64_t lane = 0; lane < half; lane++)
            low[lane] = source(lane);
#pragma GCC unroll 16
        for (uint64_t lane = 0; lane < half; lane++)
            high[lane] = source(half + lane);
        return {low, high};
    }

    // Lanes past `count` repeat the last element.
    static RT_INLINE Lanes read(const rt_array &array, uint64_t at, uint64_t count,
                                uint64_t stride = 1) {
        if (count == width && stride == 1)
            return read(array, at);
        return is_narrow<S>(array)
                   ? gather_halves(typed<int16_t>(array) + at, array.dtype, count, stride)
                   : gather(typed<S>(array) + at, count, stride);
    }

    static RT_INLINE Lanes read(const rt_array &array, uint64_t at) {
        if constexpr (is_single<S>)
            if (is_narrow<S>(array))
                return read_halves(typed<int16_t>(array) + at, array.dtype);
        Real low, high;
        memcpy(&low, typed<S>(array) + at, sizeof low);
        memcpy(&high, typed<S>(array) + at + half, sizeof high);
        return {low, high};
    }

    RT_INLINE void write(const rt_array &array, uint64_t at, uint64_t count,
                         uint64_t stride = 1) const {
        if (count == width && stride == 1)
            write(array, at);
        else if (is_narrow<S>(array))
            scatter_halves(*this, typed<int16_t>(array) + at, array.dtype, count, stride);
        else
            scatter(*this, typed<S>(array) + at, count, stride);
    }

    RT_INLINE void write(const rt_array &array, uint64_t at) const {
        if constexpr (is_single<S>)
            if (is_narrow<S>(array))
                return array.dtype == RT_BFLOAT16 ? narrow<BFloat16>(typed<int16_t>(array) + at)
                                                  : narrow<Float16>(typed<int16_t>(array) + at);
        const Real first = low, second = high;
        memcpy(typed<S>(array) + at, &first, sizeof first);
        memcpy(typed<S>(array) + at + half, &second, sizeof second);
    }

    static RT_INLINE void prefetch_after(const rt_array &array, uint64_t at) {
        ::prefetch_after(typed<char>(array) + at * item_size<S>(array));
    }

    static RT_INLINE Mask first(uint64_t count) {
        return generate([](uint64_t lane) { return S(lane); }) < Lanes(S(count));
    }

  private:
    template <class Half> static RT_INLINE Lanes widen(const int16_t *from) {
        return {Real(Half::widen(load_words(from))), Real(Half::widen(load_words(from + half)))};
    }

    static RT_INLINE Lanes read_halves(const int16_t *from, rt_dtype dtype) {
        if constexpr (is_single<S>)
            return dtype == RT_BFLOAT16 ? widen<BFloat16>(from) : widen<Float16>(from);
        __builtin_unreachable(); // float64 is never mixed with narrower types
    }

    template <class Half> RT_INLINE void narrow(int16_t *to) const {
        store_words(to, Half::round(Words(low)), Half::round(Words(high)));
    }

    static RT_OUTLINE Lanes gather(const S *from, uint64_t count, uint64_t stride) {
        if (count == width)
            return generate([&](uint64_t lane) { return from[lane * stride]; });
        return generate([&](uint64_t lane) { return from[at_most(lane, count - 1) * stride]; });
    }

    static RT_OUTLINE void scatter(Lanes x, S *to, uint64_t count, uint64_t stride) {
#pragma GCC unroll 4
        for (uint64_t lane = 0; lane < count; lane++)
            to[lane * stride] = x[lane];
    }

    static RT_OUTLINE Lanes gather_halves(const int16_t *from, rt_dtype dtype, uint64_t count,
                                          uint64_t stride) {
        int16_t halves[width];
        for (uint64_t lane = 0; lane < width; lane++)
            halves[lane] = from[at_most(lane, count - 1) * stride];
        return read_halves(halves, dtype);
    }

    static RT_OUTLINE void scatter_halves(Lanes x, int16_t *to, rt_dtype dtype, uint64_t count,
                                          uint64_t stride) {
        int16_t halves[width];
        x.write({halves, width, dtype}, 0);
        for (uint64_t lane = 0; lane < count; lane++)
            to[lane * stride] = halves[lane];
    }
};

template <class S> struct ScalarOf<Lanes<S>> {
    using Type = S;
};

#define RT_OPERATOR(Result, op)                                                                    \
    template <class S> RT_INLINE Result operator op(Lanes<S> a, Lanes<S> b) {                      \
        return {a.low op b.low, a.high op b.high};                                                 \
    }
RT_OPERATOR(Lanes<S>, +)
RT_OPERATOR(Lanes<S>, -)
RT_OPERATOR(Lanes<S>, *)
RT_OPERATOR(Lanes<S>, /)
RT_OPERATOR(typename Lanes<S>::Mask, <)
RT_OPERATOR(typename Lanes<S>::Mask, >)
RT_OPERATOR(typename Lanes<S>::Mask, ==)
#undef RT_OPERATOR

template <class S> RT_INLINE Lanes<S> operator-(Lanes<S> x) { return {-x.low, -x.high}; }

template <class S> RT_INLINE Lanes<S> select(typename Lanes<S>::Mask is, Lanes<S> a, Lanes<S> b) {
    return {is.low ? a.low : b.low, is.high ? a.high : b.high};
}

template <class S> RT_INLINE Lanes<S> at_least(Lanes<S> x, Lanes<S> bound) {
    return {at_least(x.low, bound.low), at_least(x.high, bound.high)};
}

template <class S> RT_INLINE Lanes<S> at_most(Lanes<S> x, Lanes<S> bound) {
    return {at_most(x.low, bound.low), at_most(x.high, bound.high)};
}

template <class S> RT_INLINE Lanes<S> multiply_add(Lanes<S> a, Lanes<S> b, Lanes<S> c) {
#ifdef RT_INTRINSIC
    return {multiply_add(a.low, b.low, c.low), multiply_add(a.high, b.high, c.high)};
#else
    return a * b + c;
#endif
}

template <class S> RT_INLINE Lanes<S> absolute(Lanes<S> x) {
    using Bits = typename Lanes<S>::Bits;
    const Bits unsigned_part = ~Bits(-Register<S>{});
    return {Register<S>(Bits(x.low) & unsigned_part), Register<S>(Bits(x.high) & unsigned_part)};
}

template <class S> RT_OUTLINE Lanes<S> square_root(Lanes<S> x) {
    return Lanes<S>::generate([&](uint64_t lane) { return square_root(x[lane]); });
}

// Sums in double, in an order that is fixed by the lanes.
template <class S> class Accumulator {
    using T = Lanes<S>;
    Lanes<double> sums = Lanes<double>(0);

    static RT_INLINE Lanes<double> widen(Register<float> x) {
        return Lanes<double>::generate([&](uint64_t lane) { return double(x[lane]); });
    }

  public:
    RT_INLINE void add(T x, uint64_t count) {
        if (count < T::width)
            x = select(T::first(count), x, T(0));
        if constexpr (is_single<S>)
            sums = sums + (widen(x.low) + widen(x.high));
        else
            sums = sums + x;
    }

    RT_INLINE double total() const {
        const Register<double> both = sums.low + sums.high;
        double total = 0;
        for (uint64_t lane = 0; lane < Lanes<double>::half; lane++)
            total += both[lane];
        return total;
    }
};

} // namespace
