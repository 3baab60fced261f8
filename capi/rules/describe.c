/* Tells callers which rules there are, and what options and state each has. */
#include <string.h>

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/rules/layout.h"
#include "capi/rules/rules.h"
#include "capi/structs.h"

#define CHECK_INFO(type, info, last_field)                                                         \
    RT_REQUIRE(info);                                                                              \
    RT_TRY(rt_check_struct_size(#type, (info)->struct_size, RT_SIZE_THROUGH(type, last_field)))

rt_status rt_rule_count(int32_t *count) {
    RT_REQUIRE(count);
    *count = rt_rules.count;
    return RT_OK;
}

rt_status rt_find_rule(const char *name, rt_rule *rule) {
    RT_REQUIRE(name);
    RT_REQUIRE(rule);
    for (rt_rule candidate = 0; candidate < rt_rules.count; candidate++)
        if (strcmp(name, rt_rules.of[candidate].name) == 0) {
            *rule = candidate;
            return RT_OK;
        }
    return RT_REFUSE("there is no rule '%.200s'", name);
}

rt_status rt_describe_rule(rt_rule rule, rt_rule_info *info) {
    CHECK_INFO(rt_rule_info, info, decouples_decay);
    const rt_rule_definition *definition = NULL;
    RT_TRY(rt_definition_of(rule, &definition));
    const rt_rule_info found = {.name = definition->name,
                                .option_count = (uint64_t)definition->option_count,
                                .slot_count =
                                    (uint64_t)definition->slot_count + 1, /* the average */
                                .decouples_decay = definition->decouples_decay,
                                .has_modes = rt_has_modes(definition),
                                .needs_products = definition->takes_direction,
                                .running_count = (uint64_t)definition->running_count};
    rt_write_struct(info, &found, sizeof found);
    return RT_OK;
}

rt_status rt_describe_option(rt_rule rule, uint64_t index, rt_option_info *info) {
    CHECK_INFO(rt_option_info, info, is_for_groups);
    const rt_rule_definition *definition = NULL;
    RT_TRY(rt_definition_of(rule, &definition));
    if (index >= (uint64_t)definition->option_count)
        return RT_REFUSE("%s has no option %" PRIu64, definition->name, index);
    const rt_option_definition *option = &definition->options[index];
    const rt_option_info found = {.name = option->name,
                                  .default_value = option->default_value,
                                  .least = option->range.least,
                                  .most = option->range.most,
                                  .range = option->range.text,
                                  .is_flag = option->range.is_flag,
                                  .is_for_optimizer = rt_is_for_optimizer((int)index),
                                  .is_for_groups = rt_is_for_groups((int)index)};
    rt_write_struct(info, &found, sizeof found);
    return RT_OK;
}

static const char *option_name(const rt_rule_definition *rule, int option) {
    return option == RT_NO_OPTION ? NULL : rule->options[option].name;
}

rt_status rt_describe_slot(rt_rule rule, uint64_t index, rt_slot_info *info) {
    CHECK_INFO(rt_slot_info, info, is_second_moment);
    const rt_rule_definition *definition = NULL;
    RT_TRY(rt_definition_of(rule, &definition));
    const uint64_t own_count = (uint64_t)definition->slot_count;
    if (index > own_count)
        return RT_REFUSE("%s has no slot %" PRIu64, definition->name, index);
    const rt_slot_definition average = {.name = rt_field_name(definition, RT_AVERAGE_FIELD),
                                        .enabled_by = RT_EMA_DECAY,
                                        .starts_at = RT_NO_OPTION};
    const rt_slot_definition *slot = index < own_count ? &definition->slots[index] : &average;
    const rt_slot_info found = {.name = slot->name,
                                .enabled_by = option_name(definition, slot->enabled_by),
                                .starts_at = option_name(definition, slot->starts_at),
                                .is_second_moment = slot->is_square,
                                .averaged_axis = slot->averaged_axis};
    rt_write_struct(info, &found, sizeof found);
    return RT_OK;
}

rt_status rt_describe_running_number(rt_rule rule, uint64_t index, const char **name) {
    RT_REQUIRE(name);
    const rt_rule_definition *definition = NULL;
    RT_TRY(rt_definition_of(rule, &definition));
    if (index >= (uint64_t)definition->running_count)
        return RT_REFUSE("%s has no running number %" PRIu64, definition->name, index);
    *name = definition->running_names[index];
    return RT_OK;
}

/* Gives the layout, and a bit for each field that it can have. */
static rt_status find_layout(rt_rule rule, rt_dtype value_type, rt_state_precision precision,
                             rt_layout *layout, unsigned *fields) {
    *layout = (rt_layout){.value_type = value_type, .precision = precision};
    RT_TRY(rt_definition_of(rule, &layout->rule));
    if (!rt_is_float_type(value_type))
        return RT_REFUSE("%" PRId32 " is not one of the four float types", value_type);
    if ((uint32_t)precision > RT_PRECISION_INT8)
        return RT_REFUSE("%" PRId32 " is not a choice of state_precision", precision);
    *fields = rt_fields_for(*layout, rt_all_slots(layout->rule));
    return RT_OK;
}

rt_status rt_state_field_count(rt_rule rule, rt_dtype value_type, rt_state_precision precision,
                               uint64_t *count) {
    RT_REQUIRE(count);
    rt_layout layout;
    unsigned fields = 0;
    RT_TRY(find_layout(rule, value_type, precision, &layout, &fields));
    *count = (uint64_t)__builtin_popcount(fields);
    return RT_OK;
}

rt_status rt_describe_state_field(rt_rule rule, rt_dtype value_type, rt_state_precision precision,
                                  uint64_t size, uint64_t index, rt_field_info *info) {
    CHECK_INFO(rt_field_info, info, dtype);
    rt_layout layout;
    unsigned fields = 0;
    RT_TRY(find_layout(rule, value_type, precision, &layout, &fields));
    if (size > RT_MOST_ELEMENTS)
        return RT_REFUSE("size is %" PRIu64 "; an array has at most 2^48 elements", size);
    uint64_t passed = 0;
    for (int field = 0; field < RT_ARRAY_FIELDS; field++)
        if (fields >> field & 1 && passed++ == index) {
            const bool has_slot = field != RT_REMAINDER_FIELD;
            const int slot = rt_is_scale_field(field) ? field - RT_SCALE_FIELD : field;
            const rt_field_info found = {.name = rt_field_name(layout.rule, field),
                                         .slot = has_slot ? rt_field_name(layout.rule, slot) : NULL,
                                         .size = rt_field_size(field, size),
                                         .block_size = rt_is_scale_field(field) ? RT_BLOCK_SIZE : 1,
                                         .dtype = rt_field_type(layout, field)};
            rt_write_struct(info, &found, sizeof found);
            return RT_OK;
        }
    return RT_REFUSE("this state has no field %" PRIu64, index);
}
