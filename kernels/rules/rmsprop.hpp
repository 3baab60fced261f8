// RMSProp (Tieleman and Hinton, 2012), and its centered form (Graves, 2013).
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct RmsProp {
    enum { square_avg, momentum_buffer, grad_avg };
    enum { mean_keep, mean_gain, buffer_keep, least_variance };

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned uses, T gradient,
                             RT_THREAD T *state) {
        T square = advance_second_moment(k, state[square_avg], gradient);
        if (uses & RT_USES_SLOT_0 << grad_avg) {
            const T mean = blend(k.own[mean_keep], state[grad_avg], k.own[mean_gain], gradient);
            state[grad_avg] = mean;
            const T variance = add_scaled_square(-k.headroom, mean, square);
            square = at_least(variance, k.own[least_variance] * square);
        }
        const T direction = divide_by_root(k, gradient, square);
        if (!(uses & RT_USES_SLOT_0 << momentum_buffer))
            return direction;
        return state[momentum_buffer] =
                   multiply_add(k.own[buffer_keep], state[momentum_buffer], direction);
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {{.name = "RMSProp", .learning_rate = 1e-2}};

    enum { alpha, epsilon, momentum, centered };
    static constexpr Option options[] = {
        {"alpha", 0.99, fraction},
        {"epsilon", 1e-8, positive},
        {"momentum", 0, nonnegative},
        {"centered", 0, flag},
    };

    static constexpr Slot slots[] = {
        {.name = "square_avg", .is_square = true},
        {.name = "momentum_buffer", .enabled_by = momentum},
        {.name = "grad_avg", .enabled_by = centered, .has_ratio = true},
    };

    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        k.own[mean_keep] = k.second_keep = step.options[alpha];
        k.own[mean_gain] = k.second_gain = 1 - step.options[alpha];
        k.own[buffer_keep] = step.options[momentum];
        k.root_correction = 1;
        k.epsilon = step.options[epsilon];
        // The variance is the difference of two slots. In compact state their rounding errors can
        // cancel it, and leave a gradient divided by epsilon alone. So it is kept at or above this
        // share of the second moment, which is about the size of those errors.
        k.own[least_variance] = step.precision == RT_PRECISION_INT8       ? 0x1p-4
                                : step.precision == RT_PRECISION_BFLOAT16 ? 0x1p-6
                                                                          : 0;
    }

    // The second moment holds at least `second_gain` of this gradient's square. Centering takes
    // away at most the square of the ratio, as a share of that moment.
    static RT_INLINE double tighten(const rt_constants &k, unsigned uses, double &ratio) {
        if (!(uses & RT_USES_SLOT_0 << grad_avg)) {
            ratio = INFINITY; // the second moment moves, and the mean does not
            return 1 / sqrt(k.second_gain);
        }
        ratio = advance_ratio(k, k.own[mean_keep], k.own[mean_gain], ratio);
        const double left = 1 - ratio * ratio * (1 + 0x1p-20), least = k.own[least_variance];
        // With a tiny gain, underflow could take more from the moment than epsilon makes up for.
        const bool is_reliable = left > least && k.second_gain >= 0x1p-30;
        return 1 / sqrt(k.second_gain * (is_reliable ? left : least));
    }
#endif
};

} // namespace
