/* The guard against spikes, and the limit on skipped steps. */
#include <math.h>
#include <stddef.h>

#include "bound.h"

typedef rt_status stepper(model *);

static stepper *const steppers[] = {model_step, step_in_phases};

static void open_unclipped(model *m, options_init *init) {
    model_init(m, init);
    m->options.maximum_gradient_norm = INFINITY;
    OK(model_create(m));
}

static rt_status step_with_norm(stepper *step, model *m, double norm) {
    m->gradients = (numbers){.b = {norm}};
    return step(m);
}

static void take_steps(model *m, int count, double norm) {
    for (int i = 0; i < count; i++)
        OK(step_with_norm(model_step, m, norm));
}

static void set(model *m, const char *option, double value) {
    OK(rt_adam_set_option(m->optimizer, RT_ALL_GROUPS, option, value));
}

static double get(model *m, const char *option) {
    double value = 0;
    OK(rt_adam_get_option(m->optimizer, RT_ALL_GROUPS, option, &value));
    return value;
}

TEST(a_spike_is_scaled_to_the_reference) {
    for (size_t i = 0; i < LENGTH(steppers); i++) {
        model m;
        open_unclipped(&m, rt_sgd_options_init);
        set(&m, "learning_rate", 1);
        take_steps(&m, 19, 1);
        take_steps(&m, 1, 4);
        take_steps(&m, 1, 1);
        CHECK(guard_of(&m).reference == 4 * 0.999);
        const double before = m.values.b[0];
        OK(step_with_norm(steppers[i], &m, 80));
        CHECK(m.stats.is_spike && m.stats.gradient_norm == 80 && !m.stats.skipped);
        CHECK(m.stats.clip_scale == 4 * 0.999 / 80);
        CHECK(is_near(before - m.values.b[0], 4 * 0.999, 1e-12));
        CHECK(same_guards(guard_of(&m), (rt_guard){sizeof(rt_guard), 8 * 0.999, 22, 1, 0}));
        OK(step_with_norm(steppers[i], &m, 80));
        CHECK(!m.stats.is_spike && m.stats.clip_scale == 1 && guard_of(&m).reference == 80);
        OK(step_with_norm(steppers[i], &m, 20 * 80));
        CHECK(!m.stats.is_spike);
        model_close(&m);
    }
}

TEST(the_guard_first_sees_twenty_norms_above_zero) {
    for (int seen = 19; seen <= 20; seen++) {
        model m;
        open_unclipped(&m, rt_sgd_options_init);
        take_steps(&m, seen, 1);
        take_steps(&m, 30, 0);
        CHECK(guard_of(&m).reference == 1 && guard_of(&m).measured_steps == seen);
        take_steps(&m, 1, 100);
        CHECK(m.stats.is_spike == (seen == 20));
        model_close(&m);
    }
}

TEST(a_lasting_change_of_scale_is_followed) {
    model m;
    open_unclipped(&m, rt_sgd_options_init);
    take_steps(&m, 20, 1);
    take_steps(&m, 10, 1000);
    CHECK(guard_of(&m).spike_count == 6 && guard_of(&m).reference == 1000);
    set(&m, "spike_factor", 1.25);
    take_steps(&m, 1, 1500);
    CHECK(m.stats.is_spike && guard_of(&m).reference == 1500);
    model_close(&m);
}

TEST(a_spike_that_would_overflow_is_taken) {
    const float sizes[] = {1e21F, 1e30F, 3e38F};
    for (size_t i = 0; i < LENGTH(steppers) * LENGTH(sizes); i++) {
        model m, twin;
        open_unclipped(&m, rt_adam_options_init);
        open_unclipped(&twin, rt_adam_options_init);
        take_steps(&m, 20, 1);
        take_steps(&twin, 20, 1);
        m.gradients.w[3] = sizes[i / 2];
        twin.gradients.w[3] = 1;
        OK(steppers[i % 2](&m));
        OK(model_step(&twin));
        CHECK(m.stats.is_spike && m.stats.step == 21 && m.values.w[3] != samples(0).w[3]);
        CHECK(is_near(m.values.w[3], twin.values.w[3], 1e-7));
        model_close(&m);
        model_close(&twin);
    }
}

TEST(without_a_spike_the_guard_changes_no_bit) {
    model on, off;
    open_unclipped(&on, rt_adamw_options_init);
    open_unclipped(&off, rt_adamw_options_init);
    set(&off, "spike_factor", INFINITY);
    for (int step = 0; step < 60; step++) {
        on.gradients = samples(step);
        on.gradients.b[0] = step == 40 ? 60 : 0;
        off.gradients = on.gradients;
        OK(model_step(&on));
        OK(model_step(&off));
    }
    CHECK(same_models(&on, &off) && guard_of(&on).measured_steps == 60);
    model_close(&on);
    model_close(&off);
}

TEST(the_guard_rests_when_off_or_clipping_or_unchecked) {
    for (int kind = 0; kind < 3; kind++) {
        model m;
        model_init(&m, rt_sgd_options_init);
        m.options.spike_factor = kind == 0 ? INFINITY : 20;
        m.options.maximum_gradient_norm = kind == 1 ? 1e9 : INFINITY;
        m.options.validation = kind == 2 ? RT_VALIDATION_NONE : RT_VALIDATION_FULL;
        OK(model_create(&m));
        take_steps(&m, 1, 1);
        const rt_guard taught = {sizeof taught, 1, 20, 0, 0};
        OK(rt_adam_set_guard(m.optimizer, &taught));
        take_steps(&m, 1, 1e6);
        CHECK(!m.stats.is_spike && m.stats.clip_scale == 1 && same_guards(guard_of(&m), taught));
        model_close(&m);
    }
}

TEST(a_first_gradient_starts_the_guard_afresh) {
    for (size_t i = 0; i < LENGTH(steppers); i++) {
        model m;
        model_init(&m, rt_sgd_options_init);
        m.parameters[0].gradient.data = NULL;
        OK(model_create(&m));
        take_steps(&m, 20, 1);
        take_steps(&m, 1, 100);
        OK(rt_adam_rebind(m.optimizer, arrays_of(&m.values).of, arrays_of(&m.gradients).of, 2));
        const rt_guard before = guard_of(&m);
        FAILS(step_with_norm(steppers[i], &m, NAN), RT_ERROR_NONFINITE, "nan");
        CHECK(same_guards(guard_of(&m), before));
        OK(step_with_norm(steppers[i], &m, 1e6));
        CHECK(m.stats.clip_scale == 1);
        CHECK(same_guards(guard_of(&m), (rt_guard){sizeof(rt_guard), 1e6, 1, 1, 0}));
        model_close(&m);
    }
}

TEST(the_guard_resumes_only_if_it_is_set) {
    model m, resumed;
    open_unclipped(&m, rt_adam_options_init);
    open_unclipped(&resumed, rt_adam_options_init);
    take_steps(&m, 25, 1);
    take_steps(&resumed, 25, 1000);
    saved_state saved;
    OK(save_state(m.optimizer, &saved));
    OK(load_state(resumed.optimizer, &saved));
    CHECK(guard_of(&resumed).reference == 0 && guard_of(&resumed).measured_steps == 0);
    const rt_guard guard = guard_of(&m);
    OK(rt_adam_set_guard(resumed.optimizer, &guard));
    resumed.values = m.values;
    take_steps(&m, 2, 1000);
    take_steps(&resumed, 2, 1000);
    CHECK(resumed.stats.is_spike && same_models(&m, &resumed));
    model_close(&m);
    model_close(&resumed);
}

TEST(binding_state_leaves_the_guard_alone) {
    bound_model bound;
    bound_open(&bound);
    const rt_guard guard = {sizeof guard, 3, 40, 2, 1};
    OK(rt_adam_set_guard(bound.model.optimizer, &guard));
    OK(bind_all(&bound.model));
    CHECK(same_guards(guard_of(&bound.model), guard));
    model_close(&bound.model);
}

TEST(skipping_ends_at_the_limit) {
    for (size_t i = 0; i < 2 * LENGTH(steppers); i++) {
        const float bad = i / 2 ? 1e21F : NAN; /* the finite one overflows the second moment */
        model m;
        model_init(&m, rt_adam_options_init);
        m.options.maximum_gradient_norm = INFINITY;
        m.options.on_nonfinite = RT_ON_NONFINITE_SKIP;
        m.options.max_consecutive_skips = 3;
        OK(model_create(&m));
        for (int step = 0; step < 7; step++) {
            m.gradients.w[5] = step == 3 ? 1 : bad;
            OK(steppers[i % 2](&m));
            CHECK(guard_of(&m).consecutive_skips == (step + 1) % 4);
        }
        const rt_guard before = guard_of(&m);
        m.gradients.w[5] = bad;
        FAILS(steppers[i % 2](&m), RT_ERROR_NONFINITE, "max_consecutive_skips is 3, and after 3");
        CHECK(last_error_has("step 2: element 5 of the") && !all_zero(&m.gradients));
        int64_t skipped = 0;
        OK(rt_adam_skipped_step_count(m.optimizer, &skipped));
        CHECK(skipped == 6 && same_guards(guard_of(&m), before));
        set(&m, "max_consecutive_skips", INFINITY);
        OK(steppers[i % 2](&m));
        CHECK(m.stats.skipped);
        model_close(&m);
    }
}

TEST(older_options_and_zeros_get_the_default_guard) {
    for (int is_older = 0; is_older < 2; is_older++) {
        model m;
        model_init(&m, rt_sgd_options_init);
        CHECK(m.options.spike_factor == 20 && m.options.max_consecutive_skips == 50);
        m.options.spike_factor = m.options.max_consecutive_skips = is_older ? -1 : 0;
        if (is_older)
            m.options.struct_size = offsetof(rt_adam_options, spike_factor);
        OK(model_create(&m));
        CHECK(get(&m, "spike_factor") == 20 && get(&m, "max_consecutive_skips") == 50);
        model_close(&m);
    }
}

TEST(the_guard_refuses_misuse) {
    model m;
    model_init(&m, rt_sgd_options_init);
    m.options.spike_factor = 1;
    REFUSED(model_create(&m), "spike_factor is 1; it must be above 1");
    model_open(&m, rt_sgd_options_init);
    const double wrong[] = {0, 0.5, -1, NAN, -INFINITY};
    const char *const options[] = {"spike_factor", "max_consecutive_skips"};
    for (size_t i = 0; i < 2 * LENGTH(wrong); i++) {
        const char *option = options[i % 2];
        REFUSED(rt_adam_set_option(m.optimizer, RT_ALL_GROUPS, option, wrong[i / 2]), option);
        REFUSED(rt_adam_set_option(m.optimizer, 0, option, 2), "covers all groups");
    }
    REFUSED(rt_adam_set_option(m.optimizer, RT_ALL_GROUPS, options[1], 1.5), "whole number");

    const uint64_t size = sizeof(rt_guard);
    const rt_guard guards[] = {
        {size, NAN, 1, 0, 0}, {size, INFINITY, 1, 0, 0}, {size, -1, 0, 0, 0}, {size, 0, 1, 0, 0},
        {size, 1, -1, 0, 0},  {size, 1, 1, -1, 0},       {size, 1, 1, 0, -1}, {8, 1, 1, 0, 0}};
    for (size_t i = 0; i < LENGTH(guards); i++)
        REFUSED(rt_adam_set_guard(m.optimizer, &guards[i]), "guard");
    CHECK(same_guards(guard_of(&m), (rt_guard){.struct_size = size}));
    REFUSED(rt_adam_get_guard(m.optimizer, &(rt_guard){.struct_size = 8}), "struct_size");
    REFUSED(rt_adam_get_guard(m.optimizer, NULL), "null");
    REFUSED(rt_adam_set_guard(m.optimizer, NULL), "null");
    model_close(&m);
}

/* One rank's "w" is frozen at first, and the other has no gradients at all. */
TEST(ranks_keep_one_guard_in_one_round) {
    model ranks[2];
    for (int i = 0; i < 2; i++) {
        model_init(&ranks[i], rt_sgd_options_init);
        ranks[i].parameters[0].gradient.data = NULL;
        if (i == 1)
            ranks[i].parameters[1].gradient.data = NULL;
        OK(model_create(&ranks[i]));
    }
    for (int step = 0; step < 40; step++) {
        model *m = &ranks[0];
        const double norm = step == 25 || step == 30 ? 0x1p-990 : 0x1p-1000;
        m->gradients = (numbers){.b = {norm}};
        if (step == 30)
            OK(rt_adam_rebind(m->optimizer, arrays_of(&m->values).of, arrays_of(&m->gradients).of,
                              2));
        rt_tally tally = {.struct_size = sizeof tally};
        for (int i = 0; i < 2; i++)
            OK(rt_adam_measure(ranks[i].optimizer, NULL, 0, 1, &tally));
        CHECK(tally.survey[RT_TALLY_UNPROVED] == 0);
        for (int i = 0; i < 2; i++) {
            OK(rt_adam_apply(ranks[i].optimizer, &tally, &ranks[i].stats));
            CHECK(ranks[i].stats.is_spike == (step == 25) && ranks[i].stats.gradient_norm == norm);
        }
        CHECK(same_guards(guard_of(&ranks[0]), guard_of(&ranks[1])));
    }
    CHECK(guard_of(&ranks[1]).measured_steps == 10);
    model_close(&ranks[0]);
    model_close(&ranks[1]);
}
