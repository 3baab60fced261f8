/* The descriptions of the rules, and rules and options by name. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model.h"

#define FOR_EACH_RULE(rule, info)                                                                  \
    rt_rule_info info = {.struct_size = sizeof(rt_rule_info)};                                     \
    for (rt_rule rule = 0; rt_describe_rule(rule, &(info)) == RT_OK; (rule)++)

static rt_override for_optimizer(const char *option, double value) {
    return (rt_override){(uint64_t)RT_ALL_GROUPS, option, value};
}

static double option_of(model *m, int64_t group, const char *name) {
    double value = NAN;
    OK(rt_adam_get_option(m->optimizer, group, name, &value));
    return value;
}

TEST(rules_are_found_by_name) {
    const char *names[] = {"Adam", "AdamW", "SGD", "RMSProp", "Lion", "Adagrad"};
    int32_t count = 0, described = 0;
    OK(rt_rule_count(&count));
    FOR_EACH_RULE(rule, info) {
        rt_rule found = -1;
        OK(rt_find_rule(info.name, &found));
        CHECK(found == rule && (rule >= (int)LENGTH(names) || !strcmp(info.name, names[rule])));
        described++;
    }
    CHECK(described == count && count >= (int)LENGTH(names));
    REFUSED(rt_find_rule("adam", &(rt_rule){0}), "no rule 'adam'");
    REFUSED(rt_describe_rule(-1, &info), "-1 is not a rule");
    REFUSED(rt_describe_rule(0, &(rt_rule_info){0}), "struct_size");
    REFUSED(rt_describe_option(0, 99, &(rt_option_info){.struct_size = sizeof(rt_option_info)}),
            "Adam has no option 99");
    REFUSED(rt_describe_slot(RT_RULE_SGD, 2, &(rt_slot_info){.struct_size = sizeof(rt_slot_info)}),
            "SGD has no slot 2");
    REFUSED(rt_describe_running_number(RT_RULE_SGD, 1, &(const char *){0}),
            "SGD has no running number 1");
}

TEST(described_options_are_those_that_an_optimizer_has) {
    FOR_EACH_RULE(rule, info)
    for (uint64_t i = 0; i < info.option_count; i++) {
        rt_option_info option = {.struct_size = sizeof option};
        OK(rt_describe_option(rule, i, &option));
        model m;
        model_init_named(&m, info.name);
        OK(model_create(&m));
        CHECK(option_of(&m, 0, option.name) == option.default_value);
        const double usual = option.default_value;
        CHECK(option.is_for_groups ==
              (rt_adam_set_option(m.optimizer, 0, option.name, usual) == RT_OK));
        CHECK(option.is_for_optimizer ==
              (rt_adam_set_option(m.optimizer, RT_ALL_GROUPS, option.name, usual) == RT_OK));
        const int64_t group = option.is_for_groups ? 0 : RT_ALL_GROUPS;
        const double below = nextafter(option.least, -INFINITY);
        const double above = isinf(option.most) ? NAN : nextafter(option.most, INFINITY);
        REFUSED(rt_adam_set_option(m.optimizer, group, option.name, below), option.range);
        REFUSED(rt_adam_set_option(m.optimizer, group, option.name, above), option.range);
        if (option.is_flag)
            REFUSED(rt_adam_set_option(m.optimizer, group, option.name, 0.5), "0 or 1");
        model_close(&m);
    }
}

static void check_fields_of(const char *name, rt_rule rule, rt_dtype type,
                            rt_state_precision precision) {
    enum { SIZE = 3 * RT_BLOCK_SIZE + 1 };
    rt_override enabled[8];
    rt_adam_options options;
    OK(rt_rule_options_init(&options, sizeof options, name));
    options.state_precision = precision;
    options.overrides = enabled;
    rt_slot_info slot = {.struct_size = sizeof slot};
    for (uint64_t i = 0; rt_describe_slot(rule, i, &slot) == RT_OK; i++)
        if (slot.enabled_by)
            enabled[options.override_count++] =
                for_optimizer(slot.enabled_by, strcmp(slot.name, "ema") ? 1 : 0.5);
    double value[SIZE] = {0};
    rt_rule_info info = {.struct_size = sizeof info};
    OK(rt_describe_rule(rule, &info));
    /* The description is that of a vector, which keeps no factors. Muon takes only matrices. */
    const rt_parameter parameter = {sizeof parameter, "w", .value = {value, SIZE, type},
                                    .rank = info.needs_products ? 2 : 0,
                                    .shape = (uint64_t[]){1, SIZE}};
    rt_adam *optimizer = NULL;
    OK(create_optimizer(&parameter, 1, &options, &optimizer));

    uint64_t field_count = 0, entry_count = 0;
    OK(rt_state_field_count(rule, type, precision, &field_count));
    OK(rt_adam_state_entry_count(optimizer, &entry_count));
    const uint64_t first = 1 + (uint64_t)info.has_modes;
    CHECK(entry_count == first + field_count + info.running_count);
    rt_field_info field = {.struct_size = sizeof field};
    for (uint64_t i = 0; i < field_count; i++) {
        rt_state_entry entry = {.struct_size = sizeof entry};
        char key[64];
        OK(rt_describe_state_field(rule, type, precision, SIZE, i, &field));
        OK(rt_adam_state_entry(optimizer, first + i, &entry));
        snprintf(key, sizeof key, "%s.w", field.name);
        CHECK(strcmp(key, entry.key) == 0 && field.dtype == entry.array.dtype);
        CHECK(field.size == entry.array.size && field.size == (SIZE - 1) / field.block_size + 1);
        CHECK(field.slot ? strstr(key, field.slot) == key : strcmp(key, "remainder.w") == 0);
    }
    REFUSED(rt_describe_state_field(rule, type, precision, SIZE, field_count, &field), "no field");
    OK(rt_adam_release(optimizer));
}

/* A rule that keeps factors takes only float32 state. */
static rt_state_precision last_precision_of(rt_rule rule) {
    rt_slot_info slot = {.struct_size = sizeof slot};
    for (uint64_t i = 0; rt_describe_slot(rule, i, &slot) == RT_OK; i++)
        if (slot.averaged_axis)
            return RT_PRECISION_FLOAT32;
    return RT_PRECISION_INT8;
}

TEST(described_fields_are_the_entries_of_the_state) {
    const rt_dtype types[] = {RT_FLOAT32, RT_FLOAT64, RT_BFLOAT16, RT_FLOAT16};
    FOR_EACH_RULE(rule, info)
    for (uint64_t type = 0; type < LENGTH(types); type++)
        for (rt_state_precision precision = 0; precision <= last_precision_of(rule); precision++)
            check_fields_of(info.name, rule, types[type], precision);
    REFUSED(rt_state_field_count(0, RT_INT8, 0, &(uint64_t){0}), "float types");
    REFUSED(rt_state_field_count(0, RT_FLOAT32, 3, &(uint64_t){0}), "state_precision");
}

TEST(an_option_by_name_replaces_its_field_and_yields_to_a_group) {
    const rt_override overrides[] = {{1, "learning_rate_decay", 0.5},
                                     for_optimizer("learning_rate_decay", 0.25),
                                     for_optimizer("epsilon", 1e-3),
                                     for_optimizer("spike_factor", 7)};
    model m;
    model_init_named(&m, "Adagrad");
    m.options.epsilon = -1;
    m.options.group_count = 2;
    m.options.overrides = overrides;
    m.options.override_count = LENGTH(overrides);
    OK(model_create(&m));
    CHECK(option_of(&m, 0, "learning_rate_decay") == 0.25 && option_of(&m, 1, "epsilon") == 1e-3);
    CHECK(option_of(&m, 1, "learning_rate_decay") == 0.5);
    CHECK(option_of(&m, RT_ALL_GROUPS, "spike_factor") == 7);
    model_close(&m);

    m.options.override_count = 1;
    m.options.overrides = (rt_override[]){for_optimizer("beta1", 0.5)};
    REFUSED(model_create(&m), "Adagrad has no option 'beta1'");
    m.options.overrides = (rt_override[]){for_optimizer("epsilon", 0)};
    REFUSED(model_create(&m), "epsilon is 0");
    m.options.overrides = (rt_override[]){for_optimizer(NULL, 0)};
    REFUSED(model_create(&m), "null");
}

TEST(lion_decays_the_value_and_moves_it_by_the_rate) {
    model m;
    model_init_named(&m, "Lion");
    m.options.learning_rate = 0.1;
    m.options.weight_decay = 0.5;
    m.values.w[0] = m.values.w[1] = 1;
    m.gradients.w[0] = -0.1F, m.gradients.w[1] = 0;
    OK(model_create(&m));
    OK(model_step(&m));
    CHECK(is_near(m.values.w[0], 1.05, 1e-6) && is_near(m.values.w[1], 0.95, 1e-6));
    model_close(&m);
}

static void open_adagrad(model *m, rt_state_storage storage, rt_state_precision precision,
                         double initial) {
    model_init_named(m, "Adagrad");
    const rt_override override = for_optimizer("initial_accumulator_value", initial);
    m->options.overrides = &override;
    m->options.override_count = 1;
    m->options.state_storage = storage;
    m->options.state_precision = precision;
    OK(model_create(m));
}

TEST(a_bound_sum_starts_at_the_initial_value_as_an_owned_one_does) {
    for (rt_state_precision precision = 0; precision <= RT_PRECISION_INT8; precision++)
        for (int is_set_late = 0; is_set_late < 2; is_set_late++) {
            model owner, bound;
            saved_state lent;
            open_adagrad(&owner, RT_STATE_CONTIGUOUS, precision, 0.1);
            open_adagrad(&bound, RT_STATE_BOUND, precision, is_set_late ? 0 : 0.1);
            OK(save_state(owner.optimizer, &lent));
            CHECK(precision != RT_PRECISION_FLOAT32 || lent.data[2][B_SIZE - 1] == 0.1);
            memset(lent.data, 0, sizeof lent.data);
            for (uint64_t i = 0; i < lent.count; i++)
                OK(rt_adam_bind_state(bound.optimizer, &lent.keys[i], &lent.arrays[i], 1));
            if (is_set_late)
                OK(rt_adam_set_option(bound.optimizer, 0, "initial_accumulator_value", 0.1));
            CHECK(same_models(&owner, &bound));
            OK(model_step(&owner));
            OK(model_step(&bound));
            CHECK(same_models(&owner, &bound));
            model_close(&owner);
            model_close(&bound);
        }
}

TEST(a_sum_that_is_not_fresh_is_bound_as_it_is) {
    model m;
    open_adagrad(&m, RT_STATE_BOUND, RT_PRECISION_FLOAT32, 0.1);
    numbers sums = {.w[W_SIZE - 1] = 3};
    const numbers before = sums;
    const rt_array entries[] = {
        arrays_of(&sums).of[0], arrays_of(&sums).of[1], {&(int64_t){1}, 1, RT_INT64}};
    OK(rt_adam_bind_state(m.optimizer, (const char *[]){"sum.w", "sum.b", "step.b"}, entries, 3));
    CHECK(same_numbers(&sums, &before));
    model_close(&m);
}
