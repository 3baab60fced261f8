// Adam and AdamW. capi/rules/adam.c fills in the constants and bounds the intermediates.
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct Adam {
    RT_RULE(RT_USES_SLOT_0 | RT_USES_SLOT_1, RT_USES_SLOT_2, RT_USES_SLOT_1 | RT_USES_SLOT_2);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned uses, RT_THREAD T *x) {
        RT_THREAD T &exp_avg = x[RT_SLOT], &exp_avg_sq = x[RT_SLOT + 1],
                    &max_exp_avg_sq = x[RT_SLOT + 2];
        const T gradient = effective_gradient(k, x);
        const T mean = advance_first_moment(k, exp_avg, gradient) * k.first_correction;
        T square = advance_second_moment(k, exp_avg_sq, gradient);
        if (uses & RT_USES_SLOT_2) {
            square = at_least(square, max_exp_avg_sq * k.headroom);
            max_exp_avg_sq = at_least(exp_avg_sq, max_exp_avg_sq);
        }
        descend(k, x[RT_VALUE], mean / denominator(k, square));
    }
};

} // namespace
