#include "capi/optimizer/options.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "capi/error.h"
#include "capi/optimizer/parameters.h"
#include "capi/structs.h"

typedef struct range {
    double least, most;
    const char *text;
} range;

static const range any = {-DBL_MAX, DBL_MAX, "finite"};
static const range nonnegative = {0, DBL_MAX, "finite and at least 0"};
static const range positive = {DBL_TRUE_MIN, DBL_MAX, "finite and above 0"};
static const range limit = {DBL_TRUE_MIN, INFINITY, "above 0"};
static const range fraction = {0, 1 - DBL_EPSILON / 2, "in [0, 1)"};
static const range flag = {0, 1, "0 or 1"};

#define FIELD(name, range) {#name, &(range), offsetof(rt_adam_options, name)}

static const struct {
    const char *name;
    const range *range;
    size_t offset; /* in rt_adam_options; 0 if it has no field there */
} option_rows[RT_OPTION_COUNT] = {
    [RT_LEARNING_RATE] = FIELD(learning_rate, nonnegative),
    [RT_LEARNING_RATE_SCALE] = {"learning_rate_scale", &nonnegative, 0},
    [RT_WEIGHT_DECAY] = FIELD(weight_decay, nonnegative),
    [RT_MAXIMIZE] = FIELD(maximize, flag),
    [RT_BETA1] = FIELD(beta1, fraction),
    [RT_BETA2] = FIELD(beta2, fraction),
    [RT_EPSILON] = FIELD(epsilon, positive),
    [RT_AMSGRAD] = FIELD(amsgrad, flag),
    [RT_MOMENTUM] = FIELD(momentum, nonnegative),
    [RT_DAMPENING] = FIELD(dampening, any),
    [RT_NESTEROV] = FIELD(nesterov, flag),
    [RT_ALPHA] = FIELD(alpha, fraction),
    [RT_CENTERED] = FIELD(centered, flag),
    [RT_MAXIMUM_GRADIENT_NORM] = FIELD(maximum_gradient_norm, limit),
};

static rt_status initialise(rt_adam_options *options, uint64_t size, rt_rule rule) {
    RT_REQUIRE(options);
    RT_TRY(
        rt_check_struct_size("rt_adam_options", size, RT_SIZE_THROUGH(rt_adam_options, reserved)));
    rt_adam_options defaults = rt_find_rule(rule)->defaults;
    defaults.rule = rule;
    defaults.page_size = 4096;
    defaults.group_count = 1;
    defaults.spike_factor = RT_DEFAULT_SPIKE_FACTOR;
    defaults.max_consecutive_skips = RT_DEFAULT_MAX_CONSECUTIVE_SKIPS;
    options->struct_size = size;
    rt_write_struct(options, &defaults, sizeof defaults);
    return RT_OK;
}

rt_status rt_adam_options_init(rt_adam_options *options, uint64_t struct_size) {
    return initialise(options, struct_size, RT_RULE_ADAM);
}

rt_status rt_adamw_options_init(rt_adam_options *options, uint64_t struct_size) {
    return initialise(options, struct_size, RT_RULE_ADAMW);
}

rt_status rt_sgd_options_init(rt_adam_options *options, uint64_t struct_size) {
    return initialise(options, struct_size, RT_RULE_SGD);
}

rt_status rt_rmsprop_options_init(rt_adam_options *options, uint64_t struct_size) {
    return initialise(options, struct_size, RT_RULE_RMSPROP);
}

static bool rule_has(const rt_rule_row *rule, rt_option option) {
    const uint32_t common = 1 << RT_LEARNING_RATE | 1 << RT_LEARNING_RATE_SCALE |
                            1 << RT_WEIGHT_DECAY | 1 << RT_MAXIMIZE | 1 << RT_MAXIMUM_GRADIENT_NORM;
    return (common | rule->options) >> option & 1;
}

static rt_status refuse_unknown(const rt_settings *settings, const char *name) {
    return RT_REFUSE("%s has no option '%.200s'", settings->rule->name, name);
}

static rt_status find_option(const rt_settings *settings, int64_t group, const char *name,
                             rt_option *option) {
    RT_REQUIRE(name);
    if (rt_is_guard_option(name)) /* the callers have dealt with RT_ALL_GROUPS */
        return RT_REFUSE("%s covers all groups together", name);
    if (group != RT_ALL_GROUPS && (uint64_t)group >= settings->group_count)
        return RT_REFUSE("there is no group %" PRId64, group);
    for (*option = 0; *option < RT_OPTION_COUNT; ++*option)
        if (rule_has(settings->rule, *option) && strcmp(name, option_rows[*option].name) == 0)
            return RT_OK;
    return refuse_unknown(settings, name);
}

static rt_status check_range(const rt_settings *settings, rt_option option, double value) {
    const range *range = option_rows[option].range;
    if (!(value >= range->least && value <= range->most) ||
        (range == &flag && value != 0 && value != 1))
        return RT_REFUSE("%s is %.15g; it must be %s", option_rows[option].name, value,
                         range->text);
    if (option == RT_MAXIMUM_GRADIENT_NORM && isfinite(value) &&
        settings->validation == RT_VALIDATION_NONE)
        return RT_REFUSE("validation \"none\" measures no norm to clip by; "
                         "turn maximum_gradient_norm off");
    return RT_OK;
}

static rt_status check_change(const rt_settings *settings, int64_t group, const char *name,
                              double value, rt_option *option) {
    RT_TRY(find_option(settings, group, name, option));
    if (group == RT_ALL_GROUPS && *option == RT_LEARNING_RATE_SCALE)
        return RT_REFUSE("learning_rate_scale belongs to a group");
    if (group != RT_ALL_GROUPS && *option == RT_LEARNING_RATE)
        return RT_REFUSE("a group has no learning_rate of its own: set its learning_rate_scale, "
                         "which multiplies the optimizer's");
    if (group != RT_ALL_GROUPS && *option == RT_MAXIMUM_GRADIENT_NORM)
        return RT_REFUSE("maximum_gradient_norm covers all groups together");
    return check_range(settings, *option, value);
}

static rt_status check_group(const rt_rule_row *rule, const rt_group *group) {
    const char *conflict = rule->find_conflict ? rule->find_conflict(group->options) : NULL;
    if (conflict)
        return RT_REFUSE("%s", conflict);
    const unsigned missing = rt_needed_slots(rule, group->options) & ~group->slots;
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        if (missing & RT_USES_SLOT_0 << slot)
            return RT_REFUSE("%s needs the state slot %s, which the optimizer was made without",
                             option_rows[rule->slots[slot].needed_by].name, rule->slots[slot].name);
    return RT_OK;
}

static rt_status read_kinds(const rt_adam_options *options, rt_settings *settings) {
    *settings = (rt_settings){.rule = rt_find_rule(options->rule),
                              .on_nonfinite = options->on_nonfinite,
                              .validation = options->validation,
                              .state_storage = options->state_storage,
                              .state_precision = options->state_precision,
                              .page_size = options->page_size,
                              .seed = options->seed};
    if (!settings->rule)
        return RT_REFUSE("%" PRId32 " is not a rule", options->rule);
    if ((uint32_t)options->on_nonfinite > RT_ON_NONFINITE_SKIP)
        return RT_REFUSE("%" PRId32 " is not a choice of on_nonfinite", options->on_nonfinite);
    if ((uint32_t)options->validation > RT_VALIDATION_NONE)
        return RT_REFUSE("%" PRId32 " is not a choice of validation", options->validation);
    if (options->validation == RT_VALIDATION_NONE && options->on_nonfinite == RT_ON_NONFINITE_SKIP)
        return RT_REFUSE("validation \"none\" finds nothing to skip for; "
                         "on_nonfinite cannot be \"skip\" with it");
    if ((uint32_t)options->state_storage > RT_STATE_BOUND)
        return RT_REFUSE("%" PRId32 " is not a choice of state_storage", options->state_storage);
    if (options->page_size == 0)
        return RT_REFUSE("page_size is 0; it must be at least 1");
    if ((uint32_t)options->state_precision > RT_PRECISION_INT8)
        return RT_REFUSE("%" PRId32 " is not a choice of state_precision",
                         options->state_precision);
    if (options->state_precision == RT_PRECISION_INT8 && options->state_storage == RT_STATE_PAGED &&
        options->page_size % RT_BLOCK_SIZE != 0)
        return RT_REFUSE("page_size is %" PRIu64 "; for int8 state it must be a multiple of %d",
                         options->page_size, RT_BLOCK_SIZE);
    if (options->reserved != 0)
        return RT_REFUSE("rt_adam_options sets fields that librift %s does not have", rt_version());
    return RT_OK;
}

static rt_status read_numbers(const rt_adam_options *options, rt_settings *settings) {
    settings->options[RT_LEARNING_RATE_SCALE] = 1;
    for (rt_option option = 0; option < RT_OPTION_COUNT; option++) {
        if (option_rows[option].offset == 0)
            continue;
        const void *field = (const char *)options + option_rows[option].offset;
        const double value =
            option_rows[option].range == &flag ? *(const int32_t *)field : *(const double *)field;
        if (rule_has(settings->rule, option))
            RT_TRY(check_range(settings, option, value));
        else if (value != 0)
            return refuse_unknown(settings, option_rows[option].name);
        settings->options[option] = value;
    }
    return RT_OK;
}

static rt_status read_groups(const rt_adam_options *options, rt_settings *settings) {
    if (options->group_count == 0 || options->group_count > RT_MOST_PARAMETERS)
        return RT_REFUSE("group_count is %" PRIu64 "; it must be in [1, %d]", options->group_count,
                         RT_MOST_PARAMETERS);
    if (options->override_count > 0)
        RT_REQUIRE(options->overrides);
    rt_group *groups = settings->groups = calloc(options->group_count, sizeof *groups);
    if (!groups)
        return RT_OUT_OF_MEMORY();
    settings->group_count = options->group_count;
    for (uint64_t i = 0; i < settings->group_count; i++)
        memcpy(groups[i].options, settings->options, sizeof settings->options);

    for (uint64_t i = 0; i < options->override_count; i++) {
        const rt_override *override = &options->overrides[i];
        if (override->group >= settings->group_count)
            return RT_REFUSE("there is no group %" PRIu64, override->group);
        rt_option option = 0;
        RT_TRY(check_change(settings, (int64_t) override->group, override->option, override->value,
                            &option));
        groups[override->group].options[option] = override->value;
        groups[override->group].overridden |= 1U << option;
    }
    for (uint64_t i = 0; i < settings->group_count; i++) {
        groups[i].slots = settings->state_storage == RT_STATE_BOUND
                              ? rt_all_slots(settings->rule)
                              : rt_needed_slots(settings->rule, groups[i].options);
        RT_TRY(check_group(settings->rule, &groups[i]));
    }
    return RT_OK;
}

rt_status rt_read_settings(const rt_adam_options *options, rt_settings *settings) {
    RT_TRY(read_kinds(options, settings));
    RT_TRY(read_numbers(options, settings));
    RT_TRY(rt_read_guard_options(options, &settings->guard));
    return read_groups(options, settings);
}

rt_status rt_get_option(const rt_settings *settings, int64_t group, const char *name,
                        double *value) {
    RT_REQUIRE(value);
    if (group == RT_ALL_GROUPS && rt_is_guard_option(name)) {
        *value = rt_get_guard_option(&settings->guard, name);
        return RT_OK;
    }
    rt_option option = 0;
    RT_TRY(find_option(settings, group, name, &option));
    const double *options =
        group == RT_ALL_GROUPS ? settings->options : settings->groups[group].options;
    *value = options[option] * (option == RT_LEARNING_RATE ? options[RT_LEARNING_RATE_SCALE] : 1);
    return RT_OK;
}

static rt_status check_changed_group(const rt_rule_row *rule, rt_group group, rt_option option,
                                     double value) {
    group.options[option] = value;
    return check_group(rule, &group);
}

rt_status rt_set_option(rt_settings *settings, int64_t group, const char *name, double value) {
    if (group == RT_ALL_GROUPS && rt_is_guard_option(name))
        return rt_set_guard_option(&settings->guard, name, value);
    rt_option option = 0;
    RT_TRY(check_change(settings, group, name, value, &option));
    rt_group *groups = settings->groups;
    if (group != RT_ALL_GROUPS) {
        RT_TRY(check_changed_group(settings->rule, groups[group], option, value));
        groups[group].options[option] = value;
        groups[group].overridden |= 1U << option;
        return RT_OK;
    }
    for (uint64_t i = 0; i < settings->group_count; i++)
        if (!(groups[i].overridden >> option & 1))
            RT_TRY(check_changed_group(settings->rule, groups[i], option, value));
    for (uint64_t i = 0; i < settings->group_count; i++)
        if (!(groups[i].overridden >> option & 1))
            groups[i].options[option] = value;
    settings->options[option] = value;
    return RT_OK;
}
