// Prepares a step's constants, and proves that it can be written in place in float32: nothing
// overflows, and what underflows is harmless. The bounds come from running the rule's own formula
// on intervals. docs/guarantee.md has the argument. A GPU can run all of this too.
#pragma once

#include "kernels/rules/interval.hpp"
#include "kernels/rules/rule.hpp"

namespace {

// A float32 square loses up to 2^-126 to underflow, which moves its root by 2^-63. That is within
// the promised accuracy if epsilon is 2^19 times larger. Headroom lets epsilon be smaller still.
constexpr double least_epsilon_without_headroom = 0x1p-44, most_root_headroom = 0x1p24;

// The upper limit keeps a flushed subnormal, times any constant, negligible.
RT_INLINE bool is_moderate(double constant) {
    return constant == 0 || (fabs(constant) >= FLT_MIN && fabs(constant) <= 0x1p20);
}

// The part of the proof that needs only the constants.
RT_INLINE bool suits_float(const rt_constants &k) {
    bool all_moderate = true;
#define RT_CHECK(name) all_moderate &= is_moderate(k.name);
    RT_FOR_EACH_CONSTANT(RT_CHECK)
#undef RT_CHECK
    double magnification = 1; // of what a numerator loses to underflow
    for (const double constant : k.own) {
        all_moderate &= is_moderate(constant);
        magnification = at_least(magnification, constant);
    }
    const double least_epsilon = least_epsilon_without_headroom / most_root_headroom;
    // Decay of more than the whole value could overflow it, and so could that of a negative rate.
    return all_moderate && k.decoupled_decay >= 0 && k.decoupled_decay <= 1 &&
           k.epsilon >= least_epsilon * k.root_correction * magnification;
}

// The average starts as the values after its first step, and afresh once it has been turned off.
RT_INLINE void prepare_average(double decay, rt_constants &k, double &count) {
    k.average_keep = count == 0 ? 0 : decay;
    k.average_gain = 1 - k.average_keep;
    count = decay != 0 ? count + 1 : 0;
}

template <class Rule>
RT_INLINE bool prepare(const rt_occasion *step, rt_constants *k, rt_running *next) {
    const double *options = step->options;
    const double rate = options[RT_LEARNING_RATE] * options[RT_LEARNING_RATE_SCALE];
    const double decay = options[RT_WEIGHT_DECAY];
    *k = {};
    k->gradient_scale = options[RT_MAXIMIZE] != 0 ? -step->gradient_scale : step->gradient_scale;
    k->coupled_decay = step->decouples_decay ? 0 : decay;
    k->decoupled_decay = step->decouples_decay ? rate * decay : 0;
    k->learning_rate = rate;
    *next = step->running;
    prepare_average(options[RT_EMA_DECAY], *k, next->of[RT_EMA_COUNT]);
    Rule::prepare({options + RT_FIRST_OWN_OPTION, step->count, step->precision,
                   next->of + RT_FIRST_OWN_RUNNING, step->value_type},
                  *k);
    const bool needs_headroom = k->epsilon < least_epsilon_without_headroom * k->root_correction;
    k->root_headroom = needs_headroom ? most_root_headroom : 1;
    return suits_float(*k);
}

// Intervals treat a numerator and the root under it as unrelated, and so bound their quotient by
// the largest numerator over epsilon. That is true, but too loose for float16. A rule's `tighten`
// returns a bound on |numerator| / sqrt(square), and advances `ratio` if it keeps one.
template <class Rule>
RT_INLINE double quotient_limit([[maybe_unused]] const rt_constants &k,
                                [[maybe_unused]] unsigned uses, [[maybe_unused]] double &ratio) {
    if constexpr (requires { Rule::tighten(k, uses, ratio); }) {
        // Underflow can only shrink the square root, and by less than epsilon adds. The factor
        // of 2 covers that, and rounding.
        const double limit = 2 * Rule::tighten(k, uses, ratio) / k.root_correction;
        return limit <= DBL_MAX ? limit : INFINITY;
    } else {
        return INFINITY;
    }
}

// The most by which storing a slot can raise a magnitude.
RT_INLINE double growth_in_storage(rt_state_precision precision) {
    return precision == RT_PRECISION_INT8       ? 1.25
           : precision == RT_PRECISION_BFLOAT16 ? 1 + 0x1p-7
                                                : 1;
}

// Float32 multiplies out a factored moment as row / mean * column. Beneath this limit the product
// cannot overflow, and is less than 2^-62 wherever the quotient underflows.
constexpr double largest_factor_in_float = 0x1p64;

// The formula sees factors as its first slot, so one bound there stands for all of them.
RT_INLINE void merge_factor_bounds(rt_bounds &bounds) {
    for (int slot = 1; slot < RT_SLOT_LIMIT; slot++) {
        bounds.of[0] = at_least(bounds.of[0], bounds.of[slot]);
        bounds.of[slot] = 0;
    }
}

template <class Rule>
RT_INLINE bool prove(const rt_constants *exact, const rt_premises *known, rt_bounds *bounds) {
    // A remainder adds up to half a step of a 16-bit value.
    const double value = known->value * (1 + 0x1p-8) + (known->is_float16 ? 0x1p-25 : FLT_MIN);
    if constexpr (is_factored<Rule>)
        merge_factor_bounds(*bounds);
    Interval state[RT_SLOT_LIMIT];
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        state[slot] =
            Interval::within(bounds->of[slot], !(SlotsOf<Rule>::squares & RT_USES_SLOT_0 << slot));
    if constexpr (has_direction<Rule>)
        state[slot_count_of<Rule>] = Interval::within(known->direction, true);
    if (!known->is_float16)
        bounds->ratio = INFINITY;
    Constants<Interval> k(*exact, Interval(FLT_MIN));
    k.quotient_limit = Interval(quotient_limit<Rule>(*exact, known->uses, bounds->ratio));

    const Interval direction =
        direction_of<Rule>(k, known->uses, Interval::within(known->gradient, true),
                           Interval::within(value, true), state);
    const Interval update = k.learning_rate * direction;
    double move = update.magnitude();
    if constexpr (reduces<Rule>) {
        // The factor of 2 covers the rounding of the sums and of the rescaled rate.
        const Largest largest = {value, direction.magnitude(), sqrt(double(known->size))};
        move = 2 * Rule::largest_move(*exact, largest);
    }

    const double growth = growth_in_storage(known->precision);
    double peak = update.peak;
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        if (known->uses & RT_USES_SLOT_0 << slot) {
            peak = at_least(peak, state[slot].peak);
            bounds->of[slot] = state[slot].magnitude() * growth;
        }
    bounds->ratio *= growth * growth;
    if (is_factored<Rule> && !(bounds->of[0] < largest_factor_in_float))
        return false;

    // Decoupled decay only shrinks a value, so it is the update that has to fit. One below half the
    // spacing of the largest floats, 2^103, cannot overflow any type but float16.
    const double room = known->is_float16 ? 65504 - value : 0x1p102;
    return known->gradient <= FLT_MAX && peak < 0x1p126 && move < room;
}

} // namespace
