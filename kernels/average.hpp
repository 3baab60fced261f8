// The moving average of the values, which a step advances after it has applied any rule.
#pragma once

#include "kernels/scalar.hpp"

namespace {

// keep * average + gain * value, where the two shares add up to 1 and a `keep` of 0 starts afresh.
// Between finite numbers the result is finite, so the proof of a step need not consider it.
template <class T> RT_INLINE T advance_average(T keep, T gain, T average, T value) {
    // Rounding the larger share would bias the result. So it moves by the smaller one.
    const bool is_slow = gain < keep;
    const T moved =
        multiply_add(is_slow ? gain : -keep, value - average, is_slow ? average : value);
    // That fails for an infinite value, or a difference that overflows.
    const T blended = multiply_add(gain, value, keep * average);
    const T next = absolute(moved) < T(INFINITY) ? moved : blended;
    // An average that is not finite would never recover, so it starts afresh too.
    const T goes_on_below = keep > T(0) ? T(INFINITY) : T(0);
    return absolute(average) < goes_on_below ? next : value;
}

} // namespace
