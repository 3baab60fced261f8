// Stochastic gradient descent, with classical or Nesterov momentum (Sutskever et al., 2013).
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct Sgd {
    enum { momentum_buffer };
    enum { keep, gain, lookahead };

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned uses, T gradient,
                             RT_THREAD T *state) {
        if (!(uses & RT_USES_SLOT_0 << momentum_buffer))
            return gradient;
        const T buffer = blend(k.own[keep], state[momentum_buffer], k.own[gain], gradient);
        state[momentum_buffer] = buffer;
        return select(k.own[lookahead] != T(0), multiply_add(k.own[lookahead], buffer, gradient),
                      buffer);
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {{.name = "SGD", .learning_rate = 1e-3}};
    static constexpr bool can_rest = true;

    enum { momentum, dampening, nesterov };
    static constexpr Option options[] = {
        {"momentum", 0, nonnegative},
        {"dampening", 0, any_finite},
        {"nesterov", 0, flag},
    };

    static constexpr Slot slots[] = {{.name = "momentum_buffer", .enabled_by = momentum}};

    static const char *find_conflict(const double *chosen) {
        if (chosen[nesterov] != 0 && (chosen[momentum] == 0 || chosen[dampening] != 0))
            return "nesterov needs a momentum above 0 and a dampening of 0";
        return nullptr;
    }

    // The buffer starts as the first gradient, undampened.
    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        k.own[keep] = step.count == 1 ? 0 : step.options[momentum];
        k.own[gain] = step.count == 1 ? 1 : 1 - step.options[dampening];
        k.own[lookahead] = step.options[nesterov] * step.options[momentum];
    }
#endif
};

} // namespace
