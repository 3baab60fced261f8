// Muon (Jordan et al., 2024), which moves each matrix along its orthogonalised momentum. Here are
// the two ends of its step, which go element by element. capi/matrices does what lies between.
#pragma once

#include "kernels/rules/rule.hpp"

#ifndef __METAL_VERSION__
#include "kernels/rules/muon_options.h"
#endif

namespace {

struct Muon {
    enum { momentum_buffer, direction };
    enum { keep, gain, ahead_keep, ahead_gain };

    template <class T>
    static RT_INLINE T advance(const RT_THREAD Constants<T> &k, T buffer, T gradient) {
        return blend(k.own[keep], buffer, k.own[gain], gradient);
    }

    // What is orthogonalised: the new momentum, with more of the gradient if `nesterov` is set.
    template <class T>
    static RT_INLINE T look_ahead(const RT_THREAD Constants<T> &k, T buffer, T gradient) {
        return blend(k.own[ahead_keep], advance(k, buffer, gradient), k.own[ahead_gain], gradient);
    }

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned, T gradient,
                             RT_THREAD T *state) {
        state[momentum_buffer] = advance(k, state[momentum_buffer], gradient);
        return state[direction];
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {
        {.name = "Muon", .learning_rate = 1e-3, .weight_decay = 0.1, .decouples_decay = true},
    };

    // In the order of muon_options.h.
    static constexpr Option options[] = {
        {"momentum", 0.95, nonnegative},
        {"nesterov", 1, flag},
        {"epsilon", 1e-7, positive},
        {"match_rms_adamw", 0, flag},
        {"stacked", 0, flag},
        {"outputs_last", 0, flag},
        {"iterations", 5, {0, RT_MUON_MOST_ITERATIONS, "a whole number in [0, 99]", false}},
        {"polar_express", 0, flag},
        {"coefficient_a", 3.4445, any_finite},
        {"coefficient_b", -4.775, any_finite},
        {"coefficient_c", 2.0315, any_finite},
    };

    static constexpr Slot slots[] = {{.name = "momentum_buffer"}};
    static constexpr bool takes_direction = true;

    static const char *find_conflict(const double *chosen) {
        const double count = chosen[RT_MUON_ITERATIONS];
        return count == int(count) ? nullptr : "iterations must be a whole number in [0, 99]";
    }

    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        const double momentum = step.options[RT_MUON_MOMENTUM];
        k.own[keep] = momentum;
        k.own[gain] = 1 - momentum;
        k.own[ahead_keep] = step.options[RT_MUON_NESTEROV] != 0 ? momentum : 1;
        k.own[ahead_gain] = 1 - k.own[ahead_keep];
    }
#endif
};

} // namespace
