// The terms in which a rule describes itself. Metal never compiles this part of a rule, so it may
// use doubles and text. Besides `apply`, a rule has:
//
//   presets[]      its names, each with defaults for the options that every rule has
//   options[]      its own options, in the order of an enum that names them
//   slots[]        its state: arrays with one number per element
//   running_numbers[]  optional: the names of a few numbers per parameter, which `prepare` advances
//   evaluation     optional: the point at which the model is evaluated, if it is not the values
//   can_rest       optional: without its optional slots, a gradient of 0 changes nothing, so a
//                  step may pass over the rows that a sparse gradient leaves out
//   takes_direction  optional: `apply` finds, after its slots, an input from capi/matrices
//   prepare        fills in its constants for one step
//   find_conflict  optional: says what is wrong with a combination of options, or gives nullptr
//   tighten        optional: bounds the quotient in divide_by_root better than intervals can
//
// A rule that looks at whole tensors, such as Adafactor or LAMB, also has:
//
//   rescale         the factor for a tensor's learning rate, from its RootMeanSquares
//   largest_move    for the proof: the most by which that rate can move an element
//   rescales_decay  optional: the "direction" that is measured, and rescaled, is the whole move,
//                   with the learning rate and decoupled decay in it
//   least_row_mean  if its one slot is factored: the floor under the mean of the row factor
#pragma once

#include "kernels/rules/powers.hpp"
#include "kernels/rules/table.h"
#include "kernels/scalar.hpp"

namespace {

struct Preset {
    const char *name;
    double learning_rate;
    double weight_decay = 0;
    bool decouples_decay = false; // decay joins the update, not the gradient
    double maximum_gradient_norm = INFINITY;
};

using Option = rt_option_definition;

constexpr rt_range any_finite = {-DBL_MAX, DBL_MAX, "finite", false};
constexpr rt_range nonnegative = {0, DBL_MAX, "finite and at least 0", false};
constexpr rt_range positive = {0x1p-1074, DBL_MAX, "finite and above 0", false};
constexpr rt_range fraction = {0, 1 - DBL_EPSILON / 2, "in [0, 1)", false};
constexpr rt_range flag = {0, 1, "0 or 1", true};

struct Slot {
    const char *name;
    int enabled_by = RT_NO_OPTION; // the slot exists only while this option is not 0
    int starts_at = RT_NO_OPTION;  // its initial value, if not 0
    bool is_square = false;        // a second moment: never negative
    bool has_ratio = false; // `tighten` follows its ratio to the root of the first second moment
    // For the two factors, which follow a second moment: the means of that slot along the last axis
    // and the last but one. A tensor of two axes or more keeps them in its place.
    int averaged_axis = 0;
};

// Eval mode subtracts `slot`, times the running number `share`, from the values.
struct Evaluation {
    int slot, share;
};

// What `prepare` is told of a step.
struct Occasion {
    const double *options; // the rule's own
    int64_t count;         // 1 in a parameter's first step
    rt_state_precision precision;
    // The rule's running numbers, to be advanced in place. They start at 0, and must stay finite
    // and at least 0. They are kept only if the step is taken.
    double *running;
    rt_dtype value_type; // only for a rule that has `rescale`
};

// Over a tensor: of its values before the step, and of what `apply` returns.
struct RootMeanSquares {
    double value, direction;
};

// Bounds on the magnitudes in a tensor.
struct Largest {
    double value, direction;
    double over_root_mean_square; // of any array of its size: the square root of that size
};

template <class Rule> constexpr bool reduces = requires { &Rule::rescale; };
template <class Rule> constexpr bool is_factored = requires { &Rule::least_row_mean; };
template <class Rule> constexpr bool rescales_decay = requires { requires Rule::rescales_decay; };

template <class Rule, class Test> constexpr unsigned slots_where(Test test) {
    unsigned uses = 0, bit = RT_USES_SLOT_0;
    for (const Slot &slot : Rule::slots)
        uses |= test(slot) ? bit : 0, bit *= 2;
    return uses;
}

constexpr bool is_optional(Slot slot) { return slot.enabled_by != RT_NO_OPTION; }
constexpr bool is_required(Slot slot) { return !is_optional(slot) && !slot.averaged_axis; }
constexpr bool is_square(Slot slot) { return slot.is_square; }

template <class Rule> constexpr bool has_direction = requires { Rule::takes_direction; };
template <class Rule> constexpr int slot_count_of = sizeof Rule::slots / sizeof(Slot);

// The slots that a rule's formula works on, as RT_USES_SLOT bits.
template <class Rule> struct SlotsOf {
    static constexpr unsigned always = slots_where<Rule>(is_required);
    static constexpr unsigned optional = slots_where<Rule>(is_optional);
    static constexpr unsigned squares = slots_where<Rule>(is_square);
    static constexpr unsigned input =
        has_direction<Rule> ? RT_USES_SLOT_0 << slot_count_of<Rule> | RT_ONLY_READS_LAST_SLOT : 0;
};

// For `tighten`: the most that |first moment| / sqrt(second moment) can be after a step, if it was
// at most `ratio` before. This is the Cauchy-Schwarz inequality applied to the two recurrences.
RT_INLINE double advance_ratio(const rt_constants &k, double keep, double gain, double ratio) {
    const double kept = keep * ratio, rounding = 1 + 0x1p-20;
    const double from_state = kept != 0 ? kept * kept / k.second_keep : 0;
    return sqrt(from_state + gain * gain / k.second_gain) * rounding + FLT_MIN;
}

} // namespace
