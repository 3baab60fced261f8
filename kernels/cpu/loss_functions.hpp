// The exponential and the logarithm on lanes, to a few units in the last place, tails included.
// Both keep a NaN.
#pragma once

#include "kernels/cpu/loss_lanes.hpp"

namespace {

template <class S> struct FloatLayout {
    static constexpr int fraction_bits = is_single<S> ? 23 : 52, bias = is_single<S> ? 127 : 1023;
    // Adding this rounds to a whole number, and leaves it in the lowest bits.
    static constexpr S rounder = S(3) * S(uint64_t(1) << (fraction_bits - 1));
    // The logarithm of 2, with a head so short that its multiples are exact.
    static constexpr S ln2_head = is_single<S> ? 0x1.62e4p-1 : 0x1.62e42feep-1;
    static constexpr S ln2_tail = is_single<S> ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33;
};

template <class S> RT_INLINE Lanes<S> lowest_bits_as_exponent(Lanes<S> x) {
    using Bits = typename Lanes<S>::Bits;
    constexpr int shift = FloatLayout<S>::fraction_bits;
    return {Register<S>(Bits(x.low) << shift), Register<S>(Bits(x.high) << shift)};
}

// Also right for positive `x` up to bias * ln 2. Results below the least normal number may be 0.
template <class S> RT_INLINE Lanes<S> exponential_of_nonpositive(Lanes<S> x) {
    using T = Lanes<S>;
    using F = FloatLayout<S>;
    constexpr int degree = is_single<S> ? 6 : 12;
    x = at_least(x, T(-F::bias * M_LN2));
    const T biased = multiply_add(x, T(M_LOG2E), T(F::rounder + F::bias));
    const T twos = biased - T(F::rounder + F::bias);
    const T rest = multiply_add(twos, T(-F::ln2_tail), multiply_add(twos, T(-F::ln2_head), x));
    return exponential_series<0, degree>(rest) * lowest_bits_as_exponent(biased);
}

// The square of exp(x / 2), so that the result overflows exactly where exp(x) does.
template <class S> RT_INLINE Lanes<S> exponential(Lanes<S> x) {
    using T = Lanes<S>;
    const T root = exponential_of_nonpositive(at_most(T(0.5) * x, T(FloatLayout<S>::bias * M_LN2)));
    return root * root;
}

// 1/First + square/(First + 2) + ... up to Last.
template <int First, int Last, class T> RT_INLINE T odd_series(T square) {
    if constexpr (First == Last)
        return T(1.0 / Last);
    else
        return multiply_add(odd_series<First + 2, Last>(square), square, T(1.0 / First));
}

// For finite `x` of at least 0. With 1 + x = 2^twos * (1 + f), log(1 + f) = 2 atanh(f / (2 + f)).
template <class S> RT_INLINE Lanes<S> log_one_plus(Lanes<S> x) {
    using T = Lanes<S>;
    using F = FloatLayout<S>;
    using Real = typename T::Real;
    using Bits = typename T::Bits;
    constexpr int degree = is_single<S> ? 9 : 21;
    const T whole = T(1) + x;
    T twos, reduced;
    const auto split = [](Real whole, Real &twos, Real &reduced) {
        const Bits count = (Bits(whole) - Bits(S(M_SQRT1_2) - Real{})) >> F::fraction_bits;
        reduced = Real(Bits(whole) - (count << F::fraction_bits));
        twos = Real(count + Bits(F::rounder - Real{})) - F::rounder;
    };
    split(whole.low, twos.low, reduced.low);
    split(whole.high, twos.high, reduced.high);
    // For a small `x`, twos is 0 and f is `x` itself, whose low bits were rounded off `whole`.
    const T f = select(x > T(0.4), reduced - T(1), x), ratio = f / (T(2) + f);
    return multiply_add(twos, T(M_LN2), (ratio + ratio) * odd_series<1, degree>(ratio * ratio));
}

} // namespace
