// Schedule-Free AdamW (Defazio et al., 2024). A point z takes plain steps, x is a weighted average
// of all z so far, and gradients are taken at y = beta1 * x + (1 - beta1) * z.
//
// The values hold y. The state holds z - y and not z: it starts at zero, stays small enough for the
// compact formats, and follows when the caller edits a value.
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct ScheduleFree {
    // Loops read the precision from the first slot, so z_offset, which is never int8, comes second.
    enum { exp_avg_sq, z_offset };
    enum { offset_rate, value_rate, share_of_z };

    template <class T>
    static RT_INLINE T apply(const RT_THREAD Constants<T> &k, unsigned, T gradient,
                             RT_THREAD T *state, T decay) {
        const T square = advance_second_moment(k, state[exp_avg_sq], gradient);
        const T update = divide_by_root(k, gradient, square) + decay;
        // z moves by the whole rate, and takes y a part of the way with it.
        const T offset = multiply_add(-k.own[offset_rate], update, state[z_offset]);
        // Then x takes z into its average, which draws y towards z.
        const T drawn = k.own[share_of_z] * offset;
        state[z_offset] = offset - drawn;
        return multiply_add(k.own[value_rate], update, -drawn);
    }

#ifndef __METAL_VERSION__
    static constexpr Preset presets[] = {{.name = "AdamWScheduleFree", .learning_rate = 2.5e-3}};

    enum { beta1, beta2, epsilon, warmup_steps, r, weight_lr_power };
    static constexpr Option options[] = {
        {"beta1", 0.9, {1e-6, 1, "in [1e-6, 1]", false}},
        {"beta2", 0.999, fraction},
        {"epsilon", 1e-8, positive},
        {"warmup_steps", 0, nonnegative},
        {"r", 0, any_finite},
        {"weight_lr_power", 2, nonnegative},
    };

    static constexpr Slot slots[] = {
        {.name = "exp_avg_sq", .is_square = true},
        {.name = "z_offset"},
    };

    enum { weight_sum, lr_max, x_share };
    static constexpr const char *running_numbers[] = {"weight_sum", "lr_max", "x_share"};

    // x = y - x_share * (z - y)
    static constexpr Evaluation evaluation = {.slot = z_offset, .share = x_share};

    static RT_INLINE double finite(double x) { return x <= DBL_MAX ? x : DBL_MAX; }

    static RT_INLINE void prepare(const Occasion &step, rt_constants &k) {
        const double *options = step.options, count = double(step.count);
        const bool is_warming_up = count - 1 < options[warmup_steps];
        const double rate = k.learning_rate * (is_warming_up ? count / options[warmup_steps] : 1);

        double *running = step.running;
        running[lr_max] = finite(at_least(running[lr_max], rate));
        const double weight =
            power(count, options[r]) * power(running[lr_max], options[weight_lr_power]);
        const double sum = running[weight_sum] + weight;
        running[weight_sum] = finite(sum);
        running[x_share] = (1 - options[beta1]) / options[beta1];

        k.learning_rate = 1; // not all of the move is in proportion to the rate
        k.own[offset_rate] = rate * options[beta1];
        k.own[value_rate] = rate * (1 - options[beta1]);
        // If the weights have overflowed, a NaN gets the step refused.
        k.own[share_of_z] = sum == 0 ? 0 : sum <= DBL_MAX ? weight / sum : NAN;
        k.second_keep = options[beta2];
        k.second_gain = 1 - options[beta2];
        k.root_correction = 1 / sqrt(one_minus_power(options[beta2], count));
        k.epsilon = options[epsilon];
    }

    // The second moment includes this gradient's square.
    static RT_INLINE double tighten(const rt_constants &k, unsigned, double &) {
        return 1 / sqrt(k.second_gain);
    }
#endif
};

} // namespace
