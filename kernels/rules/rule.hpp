// What a rule's formula is made of. docs/architecture.md walks through writing one.
//
// A rule's `apply` takes one element's gradient and slots, updates the slots, and returns the
// direction that the learning rate multiplies. `Stepping` adds what every rule has: scaling,
// clipping, weight decay and the move itself. T is float, double or an Interval.
#pragma once

#include "kernels/scalar.hpp"

#ifndef __METAL_VERSION__
#include "kernels/rules/description.hpp"
#endif

namespace {

// A rule's formula also runs on intervals, for which interval.hpp has its own version of these
// three.
// `?:` cannot be overloaded, so `select` takes its place.
template <class T> RT_INLINE T select(bool condition, T yes, T no) { return condition ? yes : no; }

// gain * x * x + sum
template <class T> RT_INLINE T add_scaled_square(T gain, T x, T sum) {
    return multiply_add(gain * x, x, sum);
}

// a / b, whose magnitude is known not to exceed the third argument.
template <class T> RT_INLINE T quotient_within(T a, T b, T) { return a / b; }

template <class T> RT_INLINE T blend(T keep, T old, T gain, T fresh) {
    return multiply_add(keep, old, gain * fresh);
}

// Returns the new moment times the headroom. A positive moment is never stored as zero, which would
// blow up the next update.
template <class T>
RT_INLINE T advance_second_moment(const RT_THREAD Constants<T> &k, RT_THREAD T &moment,
                                  T gradient) {
    const auto is_positive = multiply_add(k.keeps_second, moment, absolute(gradient)) > T(0);
    const T raised = add_scaled_square(k.second_gain, gradient, k.second_keep * moment);
    moment = at_least(raised * k.inverse_headroom, select(is_positive, k.smallest_normal, T(0)));
    return raised;
}

// `raised_square` is a second moment times the headroom.
template <class T>
RT_INLINE T divide_by_root(const RT_THREAD Constants<T> &k, T numerator, T raised_square) {
    const T denominator = multiply_add(square_root(raised_square), k.root_correction, k.epsilon);
    return quotient_within(numerator, denominator, k.quotient_limit);
}

// Without coupled decay the value is left out, since it may be infinite.
template <class T> RT_INLINE T coupled_decay_of(const RT_THREAD Constants<T> &k, T value) {
    return select(k.coupled_decay != T(0), k.coupled_decay * value, T(0));
}

template <class T>
RT_INLINE T effective_gradient(const RT_THREAD Constants<T> &k, T gradient, T value) {
    return multiply_add(k.gradient_scale, gradient, coupled_decay_of(k, value));
}

// Runs a rule's `apply`. Coupled decay joins the gradient, unless `apply` takes it as a fifth
// argument, to add where it likes. Only one of these two compiles for any rule.
template <class Rule, class T>
RT_INLINE auto direction_of(const RT_THREAD Constants<T> &k, unsigned uses, T gradient, T value,
                            RT_THREAD T *state) -> decltype(Rule::apply(k, uses, gradient, state)) {
    return Rule::apply(k, uses, effective_gradient(k, gradient, value), state);
}

template <class Rule, class T>
RT_INLINE auto direction_of(const RT_THREAD Constants<T> &k, unsigned uses, T gradient, T value,
                            RT_THREAD T *state)
    -> decltype(Rule::apply(k, uses, gradient, state, value)) {
    return Rule::apply(k, uses, k.gradient_scale * gradient, state, coupled_decay_of(k, value));
}

// Decay joins the update before the value is rounded, so that a small one is not lost. An infinite
// value, such as a masked bias, is not decayed: subtracting a share of it would give NaN.
template <class T> RT_INLINE T descend(const RT_THREAD Constants<T> &k, T value, T direction) {
    // Infinity, or without decay NaN, which nothing is below. gcc makes slow code of a second test.
    const T decays_below = absolute(k.decoupled_decay) * T(INFINITY);
    const T decay = absolute(value) < decays_below ? k.decoupled_decay * value : T(0);
    return value - multiply_add(k.learning_rate, direction, decay);
}

// A rule as a formula that a backend can run. `uses` is the same for a whole span, so its tests
// cost nothing in a loop.
template <class Rule> struct Stepping {
#ifndef __METAL_VERSION__
    // Loops are built only for the combinations of operands that the rule's slots allow.
    static constexpr unsigned always =
        RT_READS_VALUE | RT_READS_GRADIENT | SlotsOf<Rule>::always | SlotsOf<Rule>::input;
    static constexpr unsigned optional = RT_CLEARS_GRADIENT | SlotsOf<Rule>::optional;
    static constexpr unsigned squares = SlotsOf<Rule>::squares;
    static constexpr bool may_flush_subnormals = true;
    static constexpr bool is_rehearsed = true, is_applied_on_devices = true;
#endif

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned uses, RT_THREAD T *x) {
        const T direction = direction_of<Rule>(k, uses, x[RT_GRADIENT], x[RT_VALUE], x + RT_SLOT);
        x[RT_VALUE] = descend(k, x[RT_VALUE], direction);
    }
};

} // namespace
