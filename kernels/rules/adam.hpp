// Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad (Reddi et al., 2018).
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct Adam {
    enum { exp_avg, exp_avg_sq, max_exp_avg_sq };
    enum { first_keep, first_gain, first_correction };

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned uses, T gradient,
                             RT_THREAD T *state) {
        state[exp_avg] = blend(k.own[first_keep], state[exp_avg], k.own[first_gain], gradient);
        T square = advance_second_moment(k, state[exp_avg_sq], gradient);
        if (uses & RT_USES_SLOT_0 << max_exp_avg_sq) {
            square = at_least(square, state[max_exp_avg_sq] * k.headroom);
            state[max_exp_avg_sq] = at_least(state[exp_avg_sq], state[max_exp_avg_sq]);
        }
        return divide_by_root(k, state[exp_avg] * k.own[first_correction], square);
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {
        {.name = "Adam", .learning_rate = 1e-3, .maximum_gradient_norm = 1},
        {.name = "AdamW",
         .learning_rate = 1e-3,
         .weight_decay = 0.01,
         .decouples_decay = true,
         .maximum_gradient_norm = 1},
    };

    enum { beta1, beta2, epsilon, amsgrad };
    static constexpr Option options[] = {
        {"beta1", 0.9, fraction},
        {"beta2", 0.999, fraction},
        {"epsilon", 1e-8, positive},
        {"amsgrad", 0, flag},
    };

    static constexpr Slot slots[] = {
        {.name = "exp_avg", .has_ratio = true},
        {.name = "exp_avg_sq", .is_square = true},
        {.name = "max_exp_avg_sq", .enabled_by = amsgrad, .is_square = true},
    };

    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        k.own[first_keep] = step.options[beta1];
        k.own[first_gain] = 1 - step.options[beta1];
        k.own[first_correction] = 1 / one_minus_power(step.options[beta1], double(step.count));
        k.second_keep = step.options[beta2];
        k.second_gain = 1 - step.options[beta2];
        k.root_correction = 1 / sqrt(one_minus_power(step.options[beta2], double(step.count)));
        k.epsilon = step.options[epsilon];
    }

    // Both moments average the same gradients, so the first cannot outgrow the root of the second.
    static RT_INLINE double tighten(const rt_constants &k, unsigned, double &ratio) {
        ratio = advance_ratio(k, k.own[first_keep], k.own[first_gain], ratio);
        return ratio * k.own[first_correction];
    }
#endif
};

} // namespace
