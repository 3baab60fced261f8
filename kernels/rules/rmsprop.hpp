// RMSProp. capi/rules/rmsprop.c fills in the constants and bounds the intermediates.
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct RmsProp {
    RT_RULE(RT_USES_SLOT_0, RT_USES_SLOT_1 | RT_USES_SLOT_2, RT_USES_SLOT_0);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned uses, RT_THREAD T *x) {
        RT_THREAD T &square_avg = x[RT_SLOT], &buffer = x[RT_SLOT + 1], &grad_avg = x[RT_SLOT + 2];
        const T gradient = effective_gradient(k, x);
        T square = advance_second_moment(k, square_avg, gradient);
        if (uses & RT_USES_SLOT_2) {
            const T mean = advance_first_moment(k, grad_avg, gradient);
            const T variance = multiply_add(-mean * k.headroom, mean, square);
            square = at_least(variance, k.least_variance * square);
        }
        T direction = gradient / denominator(k, square);
        if (uses & RT_USES_SLOT_1)
            direction = buffer = multiply_add(k.momentum, buffer, direction);
        descend(k, x[RT_VALUE], direction);
    }
};

} // namespace
