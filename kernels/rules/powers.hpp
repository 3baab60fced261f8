// Powers for a rule's `prepare`. The host's and a GPU's math libraries differ in the last bits, so
// these use only operations that IEEE 754 rounds one way, and give the same bits on both.
#pragma once

#include "kernels/scalar.hpp"

namespace {

// log(2) in two parts. The high one has 32 bits, so that its product with an exponent is exact.
constexpr double log2_high = 0x1.62e42feep-1, log2_low = 0x1.a39ef35793c76p-33;

// For a finite x above 0.
RT_INLINE double logarithm(double x) {
    int exponent = 0;
    double near_one = frexp(x, &exponent);
    if (near_one < 0.707)
        near_one *= 2, exponent--;
    // log(near_one) = 2 atanh(s) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
    const double s = (near_one - 1) / (near_one + 1), square = s * s;
    double tail = 0;
    for (int odd = 21; odd > 1; odd -= 2)
        tail = (tail + 1.0 / odd) * square;
    return exponent * log2_high + (2 * s + (2 * s * tail + exponent * log2_low));
}

// e^x = 2^exponent * (1 + excess)
struct Exponential {
    int exponent;
    double excess;

    RT_INLINE explicit Exponential(double x) {
        x = at_most(at_least(x, -800.0), 800.0);
        exponent = int(x * (1 / (log2_high + log2_low)) + (x < 0 ? -0.5 : 0.5));
        const double rest = (x - exponent * log2_high) - exponent * log2_low;
        double tail = 0;
        for (int n = 14; n > 1; n--)
            tail = (tail + 1) * (rest * (1.0 / n));
        excess = rest + rest * tail;
    }
};

// For a finite base of at least 0, and a finite exponent.
RT_INLINE double power(double base, double exponent) {
    if (exponent == 0 || exponent == 1 || exponent == 2)
        return exponent == 0 ? 1 : exponent == 1 ? base : base * base;
    if (base == 0)
        return exponent > 0 ? 0 : INFINITY;
    const Exponential result(exponent * logarithm(base));
    return ldexp(1 + result.excess, result.exponent);
}

// 1 - base^exponent without cancellation, for a base in [0, 1) and an exponent above 0.
RT_INLINE double one_minus_power(double base, double exponent) {
    if (base == 0)
        return 1;
    const Exponential result(exponent * logarithm(base));
    const double scale = ldexp(1.0, result.exponent);
    return (1 - scale) - scale * result.excess;
}

} // namespace
