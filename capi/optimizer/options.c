#include "capi/optimizer/options.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "capi/error.h"
#include "capi/structs.h"

/* The options that have a field in rt_adam_options. A rule's option of the same name uses it. */
typedef struct option_field {
    const char *name;
    size_t offset;
    bool is_flag;
} option_field;

#define NUMBER(name) {#name, offsetof(rt_adam_options, name), false}
#define FLAG(name) {#name, offsetof(rt_adam_options, name), true}

static const option_field option_fields[] = {
    NUMBER(learning_rate),
    NUMBER(weight_decay),
    FLAG(maximize),
    NUMBER(beta1),
    NUMBER(beta2),
    NUMBER(epsilon),
    FLAG(amsgrad),
    NUMBER(momentum),
    NUMBER(dampening),
    FLAG(nesterov),
    NUMBER(alpha),
    FLAG(centered),
    NUMBER(maximum_gradient_norm),
};

enum { OPTION_FIELD_COUNT = sizeof option_fields / sizeof *option_fields };

static double read_field(const rt_adam_options *options, const option_field *field) {
    const void *place = (const char *)options + field->offset;
    return field->is_flag ? *(const int32_t *)place : *(const double *)place;
}

static void write_field(rt_adam_options *options, const option_field *field, double value) {
    void *place = (char *)options + field->offset;
    if (field->is_flag)
        *(int32_t *)place = (int32_t)value;
    else
        *(double *)place = value;
}

rt_status rt_rule_options_init(rt_adam_options *options, uint64_t struct_size, const char *name) {
    RT_REQUIRE(options);
    RT_TRY(rt_check_struct_size("rt_adam_options", struct_size,
                                RT_SIZE_THROUGH(rt_adam_options, reserved)));
    rt_adam_options defaults = {.page_size = 4096,
                                .group_count = 1,
                                .spike_factor = RT_DEFAULT_SPIKE_FACTOR,
                                .max_consecutive_skips = RT_DEFAULT_MAX_CONSECUTIVE_SKIPS};
    RT_TRY(rt_find_rule(name, &defaults.rule));
    const rt_rule_definition *rule = &rt_rules.of[defaults.rule];
    for (int i = 0; i < OPTION_FIELD_COUNT; i++) {
        const int option = rt_option_named(rule, option_fields[i].name);
        if (option != RT_NO_OPTION)
            write_field(&defaults, &option_fields[i], rule->options[option].default_value);
    }
    options->struct_size = struct_size;
    rt_write_struct(options, &defaults, sizeof defaults);
    return RT_OK;
}

rt_status rt_adam_options_init(rt_adam_options *options, uint64_t struct_size) {
    return rt_rule_options_init(options, struct_size, "Adam");
}

rt_status rt_adamw_options_init(rt_adam_options *options, uint64_t struct_size) {
    return rt_rule_options_init(options, struct_size, "AdamW");
}

rt_status rt_sgd_options_init(rt_adam_options *options, uint64_t struct_size) {
    return rt_rule_options_init(options, struct_size, "SGD");
}

rt_status rt_rmsprop_options_init(rt_adam_options *options, uint64_t struct_size) {
    return rt_rule_options_init(options, struct_size, "RMSProp");
}

static rt_status refuse_unknown(const rt_settings *settings, const char *name) {
    return RT_REFUSE("%s has no option '%.200s'", settings->rule->name, name);
}

static rt_status find_option(const rt_settings *settings, int64_t group, const char *name,
                             int *option) {
    RT_REQUIRE(name);
    if (rt_is_guard_option(name)) /* the callers have dealt with RT_ALL_GROUPS */
        return RT_REFUSE("%s covers all groups together", name);
    if (group != RT_ALL_GROUPS && (uint64_t)group >= settings->group_count)
        return RT_REFUSE("there is no group %" PRId64, group);
    *option = rt_option_named(settings->rule, name);
    return *option == RT_NO_OPTION ? refuse_unknown(settings, name) : RT_OK;
}

static rt_status check_range(const rt_settings *settings, int option, double value) {
    const rt_option_definition *definition = &settings->rule->options[option];
    const rt_range *range = &definition->range;
    /* torch's schedulers can take a rate below 0, and its optimizers then step by that. */
    const bool is_signed =
        option == RT_LEARNING_RATE_SCALE && settings->state_storage == RT_STATE_BOUND;
    if (!(value >= (is_signed ? -range->most : range->least) && value <= range->most) ||
        (range->is_flag && value != 0 && value != 1))
        return RT_REFUSE("%s is %.15g; it must be %s", definition->name, value, range->text);
    if (option == RT_MAXIMUM_GRADIENT_NORM && isfinite(value) &&
        settings->validation == RT_VALIDATION_NONE)
        return RT_REFUSE("validation \"none\" measures no norm to clip by; "
                         "turn maximum_gradient_norm off");
    return RT_OK;
}

static rt_status find_changeable(const rt_settings *settings, int64_t group, const char *name,
                                 int *option) {
    RT_TRY(find_option(settings, group, name, option));
    if (group == RT_ALL_GROUPS)
        return rt_is_for_optimizer(*option) ? RT_OK : RT_REFUSE("%s belongs to a group", name);
    if (*option == RT_LEARNING_RATE)
        return RT_REFUSE("a group has no learning_rate of its own: set its learning_rate_scale, "
                         "which multiplies the optimizer's");
    return rt_is_for_groups(*option) ? RT_OK : RT_REFUSE("%s covers all groups together", name);
}

static rt_status check_change(const rt_settings *settings, int64_t group, const char *name,
                              double value, int *option) {
    RT_TRY(find_changeable(settings, group, name, option));
    return check_range(settings, *option, value);
}

static rt_status check_group(const rt_rule_definition *rule, const rt_group *group) {
    const char *conflict = rule->find_conflict(group->options);
    if (conflict)
        return RT_REFUSE("%s", conflict);
    const unsigned missing = rt_needed_slots(rule, group->options) & ~group->slots;
    if (missing & RT_KEEPS_AVERAGE)
        return RT_REFUSE(
            "ema_decay needs the state slot ema, which the optimizer was made without");
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        if (missing & RT_USES_SLOT_0 << slot)
            return RT_REFUSE("%s needs the state slot %s, which the optimizer was made without",
                             rule->options[rule->slots[slot].enabled_by].name,
                             rule->slots[slot].name);
    return RT_OK;
}

static rt_status read_kinds(const rt_adam_options *options, rt_settings *settings) {
    *settings = (rt_settings){.on_nonfinite = options->on_nonfinite,
                              .validation = options->validation,
                              .state_storage = options->state_storage,
                              .state_precision = options->state_precision,
                              .page_size = options->page_size,
                              .seed = options->seed,
                              .is_capturable = options->capturable != 0};
    RT_TRY(rt_definition_of(options->rule, &settings->rule));
    if ((uint32_t)options->on_nonfinite > RT_ON_NONFINITE_SKIP)
        return RT_REFUSE("%" PRId32 " is not a choice of on_nonfinite", options->on_nonfinite);
    if ((uint32_t)options->validation > RT_VALIDATION_NONE)
        return RT_REFUSE("%" PRId32 " is not a choice of validation", options->validation);
    if (options->validation == RT_VALIDATION_NONE && options->on_nonfinite == RT_ON_NONFINITE_SKIP)
        return RT_REFUSE("validation \"none\" finds nothing to skip for; "
                         "on_nonfinite cannot be \"skip\" with it");
    if (options->capturable && options->validation != RT_VALIDATION_NONE &&
        options->on_nonfinite == RT_ON_NONFINITE_RAISE)
        return RT_REFUSE("a capturable step returns before it knows of a bad gradient; "
                         "on_nonfinite cannot be \"raise\" with it");
    if (options->capturable)
        RT_TRY(rt_check_can_be_captured(settings->rule));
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
    if (settings->rule->reduces && options->state_storage == RT_STATE_PAGED)
        return RT_REFUSE("%s works on whole tensors, so its state_storage cannot be \"paged\"",
                         settings->rule->name);
    if (settings->rule->is_factored && options->state_precision != RT_PRECISION_FLOAT32)
        return RT_REFUSE("%s keeps only a number per row and column, so its state_precision must "
                         "be \"float32\"",
                         settings->rule->name);
    if (options->reserved != 0)
        return RT_REFUSE("rt_adam_options sets fields that librift %s does not have", rt_version());
    return RT_OK;
}

static bool is_for_all_groups(const rt_override *override) {
    return override->group == (uint64_t)RT_ALL_GROUPS;
}

static rt_status read_by_name(const rt_override *override, rt_settings *settings) {
    if (rt_is_guard_option(override->option))
        return rt_set_guard_option(&settings->guard, override->option, override->value);
    int option = 0;
    RT_TRY(find_changeable(settings, RT_ALL_GROUPS, override->option, &option));
    settings->options[option] = override->value;
    return RT_OK;
}

/* The optimizer's own values: the defaults, then the struct's fields, then those given by name. */
static rt_status read_numbers(const rt_adam_options *options, rt_settings *settings) {
    const rt_rule_definition *rule = settings->rule;
    for (int option = 0; option < rule->option_count; option++)
        settings->options[option] = rule->options[option].default_value;
    for (int i = 0; i < OPTION_FIELD_COUNT; i++) {
        const int option = rt_option_named(rule, option_fields[i].name);
        const double value = read_field(options, &option_fields[i]);
        if (option != RT_NO_OPTION)
            settings->options[option] = value;
        else if (value != 0)
            return refuse_unknown(settings, option_fields[i].name);
    }
    RT_TRY(rt_read_guard_options(options, &settings->guard));
    if (options->override_count > 0)
        RT_REQUIRE(options->overrides);
    for (uint64_t i = 0; i < options->override_count; i++)
        if (is_for_all_groups(&options->overrides[i]))
            RT_TRY(read_by_name(&options->overrides[i], settings));
    for (int option = 0; option < rule->option_count; option++)
        RT_TRY(check_range(settings, option, settings->options[option]));
    return RT_OK;
}

static rt_status read_groups(const rt_adam_options *options, rt_settings *settings) {
    if (options->group_count == 0 || options->group_count > RT_MOST_PARAMETERS)
        return RT_REFUSE("group_count is %" PRIu64 "; it must be in [1, %d]", options->group_count,
                         RT_MOST_PARAMETERS);
    rt_group *groups = settings->groups = calloc(options->group_count, sizeof *groups);
    if (!groups)
        return RT_OUT_OF_MEMORY();
    settings->group_count = options->group_count;
    for (uint64_t i = 0; i < settings->group_count; i++)
        memcpy(groups[i].options, settings->options, sizeof settings->options);

    for (uint64_t i = 0; i < options->override_count; i++) {
        const rt_override *override = &options->overrides[i];
        if (is_for_all_groups(override))
            continue;
        if (override->group >= settings->group_count)
            return RT_REFUSE("there is no group %" PRIu64, override->group);
        int option = 0;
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
    return read_groups(options, settings);
}

rt_status rt_get_option(const rt_settings *settings, int64_t group, const char *name,
                        double *value) {
    RT_REQUIRE(value);
    if (group == RT_ALL_GROUPS && rt_is_guard_option(name)) {
        *value = rt_get_guard_option(&settings->guard, name);
        return RT_OK;
    }
    int option = 0;
    RT_TRY(find_option(settings, group, name, &option));
    const double *options =
        group == RT_ALL_GROUPS ? settings->options : settings->groups[group].options;
    *value = options[option] * (option == RT_LEARNING_RATE ? options[RT_LEARNING_RATE_SCALE] : 1);
    return RT_OK;
}

static rt_status check_changed_group(const rt_rule_definition *rule, rt_group group, int option,
                                     double value) {
    group.options[option] = value;
    return check_group(rule, &group);
}

rt_status rt_set_option(rt_settings *settings, int64_t group, const char *name, double value) {
    if (group == RT_ALL_GROUPS && rt_is_guard_option(name))
        return rt_set_guard_option(&settings->guard, name, value);
    int option = 0;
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
