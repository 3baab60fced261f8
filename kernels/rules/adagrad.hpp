// Adagrad (Duchi et al., 2011): each gradient is divided by the root of the sum of its squares so
// far.
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct Adagrad {
    enum { sum };

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned, T gradient,
                             RT_THREAD T *state) {
        return divide_by_root(k, gradient, advance_second_moment(k, state[sum], gradient));
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {{.name = "Adagrad", .learning_rate = 1e-2}};
    static constexpr bool can_rest = true;

    enum { learning_rate_decay, initial_accumulator_value, epsilon };
    static constexpr Option options[] = {
        {"learning_rate_decay", 0, nonnegative},
        {"initial_accumulator_value", 0, {0, 1e38, "in [0, 1e38]", false}},
        {"epsilon", 1e-10, positive},
    };

    static constexpr Slot slots[] = {
        {.name = "sum", .starts_at = initial_accumulator_value, .is_square = true},
    };

    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        k.learning_rate /= 1 + double(step.count - 1) * step.options[learning_rate_decay];
        k.second_keep = k.second_gain = k.root_correction = 1;
        k.epsilon = step.options[epsilon];
    }

    // The sum includes this gradient's square.
    static RT_INLINE double tighten(const rt_constants &, unsigned, double &) { return 1; }
#endif
};

} // namespace
