// Adafactor (Shazeer and Stern, 2018), as torch.optim.Adafactor has it. A matrix keeps the means of
// its second moment along rows and columns, and each tensor moves by a share of its own size.
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct Adafactor {
    enum { variance };
    enum { least_root, least_mean, least_size, inverse_threshold };

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned, T gradient,
                             RT_THREAD T *state) {
        const T moment = advance_second_moment(k, state[variance], gradient);
        return gradient / at_least(square_root(moment), k.own[least_root]);
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {
        {.name = "Adafactor", .learning_rate = 1e-2, .decouples_decay = true},
    };

    enum { beta2_decay, epsilon1, epsilon2, update_threshold };
    static constexpr Option options[] = {
        {"beta2_decay", -0.8, {-DBL_MAX, 0, "finite and at most 0", false}},
        {"epsilon1", INFINITY, {0, INFINITY, "at least 0", false}}, // infinity: the value type's
        {"epsilon2", 1e-3, nonnegative},
        {"update_threshold", 1, {1, DBL_MAX, "finite and at least 1", false}},
    };

    static constexpr Slot slots[] = {
        {.name = "variance", .is_square = true},
        {.name = "row_var", .is_square = true, .averaged_axis = -1},
        {.name = "col_var", .is_square = true, .averaged_axis = -2},
    };

    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        const double count = double(step.count), epsilon = step.options[epsilon1];
        k.second_gain = power(count, step.options[beta2_decay]);
        k.second_keep = 1 - k.second_gain;
        k.learning_rate = at_most(k.learning_rate, 1 / sqrt(count));
        k.own[least_mean] = epsilon <= DBL_MAX ? epsilon : epsilon_of(step.value_type);
        // A moment that underflows counts as the least normal number, even if epsilon1 is 0.
        const double root_of_least_normal = step.value_type == RT_FLOAT64 ? 0x1p-511 : 0x1p-63;
        k.own[least_root] = at_least(k.own[least_mean], root_of_least_normal);
        k.own[least_size] = step.options[epsilon2];
        k.own[inverse_threshold] = 1 / step.options[update_threshold];
    }

    static RT_INLINE double least_row_mean(const rt_constants &k) { return k.own[least_mean]; }

    static RT_INLINE double rescale(const rt_constants &k, RootMeanSquares of) {
        return at_least(of.value, k.own[least_size]) /
               at_least(of.direction * k.own[inverse_threshold], 1.0);
    }

    static RT_INLINE double largest_move(const rt_constants &k, Largest of) {
        const double direction =
            at_most(of.direction, of.over_root_mean_square / k.own[inverse_threshold]);
        return absolute(k.learning_rate) * at_least(of.value, k.own[least_size]) * direction;
    }

    static RT_INLINE double epsilon_of(rt_dtype type) {
        switch (type) {
        case RT_FLOAT64: return DBL_EPSILON;
        case RT_FLOAT16: return 0x1p-10;
        case RT_BFLOAT16: return 0x1p-7;
        default: return FLT_EPSILON;
        }
    }
#endif
};

} // namespace
