// What the rules' formulas are made of. Each maps one element of every operand, `x`, to its new
// contents. `uses` is the same for a whole span, so its tests cost nothing in a loop.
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

} // namespace
