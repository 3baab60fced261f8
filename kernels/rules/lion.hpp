// Lion (Chen et al., 2023): each element moves by the learning rate, against the sign of a blend of
// its momentum and its gradient.
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct Lion {
    enum { exp_avg };
    enum { sign_keep, sign_gain, keep, gain };

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned, T gradient,
                             RT_THREAD T *state) {
        const T trend = blend(k.own[sign_keep], state[exp_avg], k.own[sign_gain], gradient);
        state[exp_avg] = blend(k.own[keep], state[exp_avg], k.own[gain], gradient);
        return select(trend > T(0), T(1), select(trend < T(0), T(-1), T(0)));
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {
        {.name = "Lion", .learning_rate = 1e-4, .decouples_decay = true},
    };

    enum { beta1, beta2 };
    static constexpr Option options[] = {{"beta1", 0.9, fraction}, {"beta2", 0.99, fraction}};

    static constexpr Slot slots[] = {{.name = "exp_avg"}};

    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        k.own[sign_keep] = step.options[beta1];
        k.own[sign_gain] = 1 - step.options[beta1];
        k.own[keep] = step.options[beta2];
        k.own[gain] = 1 - step.options[beta2];
    }
#endif
};

} // namespace
