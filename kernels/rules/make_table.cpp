// Turns the rules' headers into the table that C reads, at compile time.
#include "kernels/rules/table.h"

#include "kernels/rules/proof.hpp"
#include "kernels/rules/registry.hpp"

namespace {

template <class T, int Length> constexpr int length_of(const T (&)[Length]) { return Length; }

constexpr int option_number(int own) {
    return own == RT_NO_OPTION ? own : RT_FIRST_OWN_OPTION + own;
}

constexpr rt_slot_definition define_slot(const Slot &slot) {
    rt_slot_definition defined = {slot.name,
                                  {},
                                  option_number(slot.enabled_by),
                                  option_number(slot.starts_at),
                                  slot.is_square,
                                  slot.averaged_axis};
    int length = 0;
    for (const char *letter = slot.name; *letter; letter++)
        defined.scale_name[length++] = *letter;
    for (const char letter : "_scale")
        defined.scale_name[length++] = letter;
    return defined;
}

template <class Rule> const char *find_conflict([[maybe_unused]] const double *options) {
    if constexpr (requires { Rule::find_conflict(options); })
        return Rule::find_conflict(options + RT_FIRST_OWN_OPTION);
    return nullptr;
}

template <class Rule> constexpr rt_rule_definition define(const Preset &preset, int formula) {
    static_assert(RT_FIRST_OWN_OPTION + length_of(Rule::options) <= RT_OPTION_LIMIT);
    static_assert(length_of(Rule::slots) + has_direction<Rule> <= RT_SLOT_LIMIT);
    rt_rule_definition rule = {};
    rule.name = preset.name;
    rule.formula = rt_formula(formula);
    rule.decouples_decay = preset.decouples_decay;
    rule.takes_direction = has_direction<Rule>;
    rule.can_rest = requires { Rule::can_rest; };
    rule.reduces = reduces<Rule>;
    rule.is_factored = is_factored<Rule>;
    if constexpr (is_factored<Rule>)
        static_assert(reduces<Rule> && Rule::slots[0].is_square &&
                      Rule::slots[1].averaged_axis == -1 && Rule::slots[2].averaged_axis == -2);

    rule.options[RT_LEARNING_RATE] = {"learning_rate", preset.learning_rate, nonnegative};
    rule.options[RT_LEARNING_RATE_SCALE] = {"learning_rate_scale", 1, nonnegative};
    rule.options[RT_WEIGHT_DECAY] = {"weight_decay", preset.weight_decay, nonnegative};
    rule.options[RT_MAXIMIZE] = {"maximize", 0, flag};
    rule.options[RT_MAXIMUM_GRADIENT_NORM] = {"maximum_gradient_norm",
                                              preset.maximum_gradient_norm,
                                              {positive.least, INFINITY, "above 0", false}};
    rule.options[RT_EMA_DECAY] = {"ema_decay", 0, fraction};
    rule.option_count = RT_FIRST_OWN_OPTION;
    for (const Option &option : Rule::options)
        rule.options[rule.option_count++] = option;

    rule.first_moment = rule.second_moment = -1;
    for (const Slot &slot : Rule::slots) {
        if (slot.has_ratio)
            rule.first_moment = rule.slot_count;
        if (slot.is_square && rule.second_moment < 0)
            rule.second_moment = rule.slot_count;
        rule.slots[rule.slot_count++] = define_slot(slot);
    }

    rule.running_names[RT_EMA_COUNT] = "ema_count";
    rule.running_count = RT_FIRST_OWN_RUNNING;
    if constexpr (requires { Rule::running_numbers; }) {
        static_assert(RT_FIRST_OWN_RUNNING + length_of(Rule::running_numbers) <= RT_RUNNING_LIMIT);
        for (const char *name : Rule::running_numbers)
            rule.running_names[rule.running_count++] = name;
    }
    rule.evaluation.slot = -1;
    if constexpr (requires { Rule::evaluation; })
        rule.evaluation = {Rule::evaluation.slot, RT_FIRST_OWN_RUNNING + Rule::evaluation.share};

    rule.find_conflict = find_conflict<Rule>;
    rule.prepare = prepare<Rule>;
    rule.prove = prove<Rule>;
    return rule;
}

#define RT_COUNT(Rule) +length_of(Rule::presets) // NOLINT(bugprone-macro-parentheses): a term
constexpr int32_t rule_count = RT_FOR_EACH_RULE(RT_COUNT);

struct Definitions {
    rt_rule_definition of[rule_count] = {};

    constexpr Definitions() {
        int count = 0;
#define RT_DEFINE(Rule)                                                                            \
    for (const Preset &preset : Rule::presets)                                                     \
        of[count++] = define<Rule>(preset, formula_of_##Rule);
        RT_FOR_EACH_RULE(RT_DEFINE)
    }
};

constexpr Definitions definitions;

} // namespace

const rt_rule_table rt_rules = {definitions.of, rule_count};
