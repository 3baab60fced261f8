// A number that is only known to lie in a range. Running a formula on intervals bounds everything
// that it computes on any numbers from those ranges, in float32 or float64, fused or not, and with
// or without subnormals.
#pragma once

#include "kernels/scalar.hpp"

namespace {

struct Interval {
    double low, high;
    // The largest magnitude of any operation's result on the way here. It is infinite if one of
    // them may have been NaN, and then `low` and `high` mean nothing.
    double peak;

    Interval() = default;
    RT_INLINE Interval(double low, double high, double peak) : low(low), high(high), peak(peak) {}
    RT_INLINE explicit Interval(double constant) : Interval(rounded(constant, constant)) {}

    // Whatever float32 may round the numbers of a range to. Neither rounding nor flushing to zero
    // changes a sign, so an end at 0 stays there.
    static RT_INLINE Interval rounded(double low, double high) {
        return {-round_up(-low), round_up(high), 0};
    }

    // An input of a known largest magnitude, which may be infinite or NaN.
    static RT_INLINE Interval within(double bound, bool is_signed) {
        Interval input = rounded(is_signed ? -bound : 0, bound);
        input.peak = bound <= DBL_MAX ? 0 : INFINITY;
        return input;
    }

    RT_INLINE double magnitude() const { return at_least(-low, high); }

  private:
    static RT_INLINE double round_up(double x) {
        return x > 0 ? x * (1 + 0x1p-23) + FLT_MIN : at_most(x * (1 - 0x1p-23) + FLT_MIN, 0.0);
    }
};

// The rounded result of an operation whose exact result lies in [low, high].
RT_INLINE Interval result(double low, double high, Interval a, Interval b) {
    Interval x = Interval::rounded(low, high);
    x.peak = at_least(at_least(a.peak, b.peak), x.magnitude());
    return x;
}

RT_INLINE Interval hull_of(double p, double q, double r, double s) {
    return {at_most(at_most(p, q), at_most(r, s)), at_least(at_least(p, q), at_least(r, s)), 0};
}

RT_INLINE Interval operator-(Interval a) { return {-a.high, -a.low, a.peak}; }

RT_INLINE Interval operator+(Interval a, Interval b) {
    return result(a.low + b.low, a.high + b.high, a, b);
}

RT_INLINE Interval operator-(Interval a, Interval b) { return a + -b; }

RT_INLINE Interval operator*(Interval a, Interval b) {
    const Interval x = hull_of(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
    return result(x.low, x.high, a, b);
}

RT_INLINE Interval multiply_add(Interval a, Interval b, Interval c) { return a * b + c; }

RT_INLINE Interval absolute(Interval a) {
    return {at_least(at_least(a.low, -a.high), 0.0), a.magnitude(), a.peak};
}

// x * x as a plain product would have a negative low end, as if its factors could differ.
RT_INLINE Interval add_scaled_square(Interval gain, Interval x, Interval sum) {
    return multiply_add(gain * absolute(x), absolute(x), sum);
}

RT_INLINE Interval quotient_within(Interval a, Interval b, Interval limit) {
    if (!(b.low > 0 || b.high < 0))
        return {0, 0, INFINITY};
    const Interval x = hull_of(a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high);
    return result(at_least(x.low, -limit.high), at_most(x.high, limit.high), a, b);
}

RT_INLINE Interval operator/(Interval a, Interval b) {
    return quotient_within(a, b, Interval(INFINITY));
}

RT_INLINE Interval square_root(Interval a) {
    return a.low >= 0 ? result(sqrt(a.low), sqrt(a.high), a, a) : Interval{0, 0, INFINITY};
}

RT_INLINE Interval at_least(Interval a, Interval b) {
    return {at_least(a.low, b.low), at_least(a.high, b.high), at_least(a.peak, b.peak)};
}

RT_INLINE Interval at_most(Interval a, Interval b) { return -at_least(-a, -b); }

// A comparison of intervals may come out either way.
struct Comparison {
    bool may_hold, may_fail;
    double peak;
};

RT_INLINE Comparison operator>(Interval a, Interval b) {
    return {a.high > b.low, a.low <= b.high, at_least(a.peak, b.peak)};
}

RT_INLINE Comparison operator<(Interval a, Interval b) { return b > a; }

RT_INLINE Comparison operator!=(Interval a, Interval b) {
    const Comparison above = a > b, below = a < b;
    return {above.may_hold || below.may_hold, above.may_fail && below.may_fail, above.peak};
}

// A branch that cannot be taken adds nothing, not even its peak: its result is thrown away.
RT_INLINE Interval select(Comparison condition, Interval yes, Interval no) {
    const Interval a = condition.may_hold ? yes : no, b = condition.may_fail ? no : yes;
    return {at_most(a.low, b.low), at_least(a.high, b.high),
            at_least(condition.peak, at_least(a.peak, b.peak))};
}

} // namespace
