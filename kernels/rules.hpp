// The optimizers' formulas. Each maps one element of every operand, `x`, to its new contents.
// `uses` is the same for a whole span, so its tests cost nothing in a loop.
// capi/rules.c fills in their constants and bounds their intermediates: change the two together.
#pragma once

#include "kernels/scalar.hpp"

namespace {

// Without decay the value is not looked at: it may be infinite when only gradients are validated.
template <class T> RT_INLINE T decay_term(T decay, T value) {
    return decay != 0 ? decay * value : T(0);
}

template <class T>
RT_INLINE T effective_gradient(const RT_THREAD Constants<T> &k, const RT_THREAD T *x) {
    return multiply_add(k.gradient_scale, x[RT_GRADIENT], decay_term(k.coupled_decay, x[RT_VALUE]));
}

template <class T>
RT_INLINE T advance_first_moment(const RT_THREAD Constants<T> &k, RT_THREAD T &moment, T gradient) {
    return moment = multiply_add(k.first_keep, moment, k.first_gain * gradient);
}

// Returns the new moment times the headroom. A positive moment is never stored as zero, which would
// blow up the next update.
template <class T>
RT_INLINE T advance_second_moment(const RT_THREAD Constants<T> &k, RT_THREAD T &moment,
                                  T gradient) {
    const bool positive = multiply_add(k.keeps_second, moment, absolute(gradient)) > 0;
    const T floor = positive ? k.smallest_normal : T(0);
    const T raised = multiply_add(k.second_gain * gradient, gradient, k.second_keep * moment);
    moment = at_least(raised * k.inverse_headroom, floor);
    return raised;
}

template <class T> RT_INLINE T denominator(const RT_THREAD Constants<T> &k, T raised_square) {
    return multiply_add(square_root(raised_square), k.root_correction, k.epsilon);
}

// Decay joins the update before the value is rounded, so that a small one is not lost.
template <class T>
RT_INLINE void descend(const RT_THREAD Constants<T> &k, RT_THREAD T &value, T direction) {
    value -= multiply_add(k.learning_rate, direction, decay_term(k.decoupled_decay, value));
}

// A formula says what its spans always use and what they may, so that only those loops are built,
// and which slots are second moments.
#define RT_RULE(Always, Optional, Squares)                                                         \
    static RT_CONSTANT unsigned squares = (Squares);                                               \
    static RT_CONSTANT unsigned always = RT_READS_VALUE | RT_READS_GRADIENT | (Always);            \
    static RT_CONSTANT unsigned optional = RT_CLEARS_GRADIENT | (Optional);                        \
    static RT_CONSTANT bool may_flush_subnormals = true;                                           \
    static RT_CONSTANT bool is_rehearsed = true, is_applied_on_devices = true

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

struct Sgd {
    RT_RULE(0, RT_USES_SLOT_0, 0);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned uses, RT_THREAD T *x) {
        T direction = effective_gradient(k, x);
        if (uses & RT_USES_SLOT_0) {
            const T buffer = advance_first_moment(k, x[RT_SLOT], direction);
            const bool nesterov = k.momentum != 0;
            direction = nesterov ? multiply_add(k.momentum, buffer, direction) : buffer;
        }
        descend(k, x[RT_VALUE], direction);
    }
};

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
