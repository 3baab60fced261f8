/* Swapping the average in and out, and Schedule-Free's modes. */
#include <math.h>
#include <stdio.h>

#include "model.h"

static void open_averaging(model *m, const char *rule, rt_state_storage storage,
                           const char *spill) {
    const rt_override decay = {(uint64_t)RT_ALL_GROUPS, "ema_decay", 0.5};
    model_init(m, rt_adam_options_init);
    OK(rt_rule_options_init(&m->options, sizeof m->options, rule));
    m->options.overrides = &decay;
    m->options.override_count = 1;
    m->options.state_storage = storage;
    m->options.state_spill = spill;
    OK(model_create(m));
}

static void step_on(model *m, int seed) {
    m->gradients = samples(seed);
    OK(model_step(m));
}

TEST(the_average_is_swapped_in_and_the_values_come_back) {
    for (int spills = 0; spills < 2; spills++) {
        model m;
        open_averaging(&m, "Adam", RT_STATE_PAGED, spills ? P_tmpdir : NULL);
        step_on(&m, 1);
        const numbers first = m.values;
        step_on(&m, 2);
        const numbers second = m.values;
        OK(rt_adam_swap_in_average(m.optimizer));
        for (int i = 0; i < W_SIZE; i++)
            CHECK(is_near(m.values.w[i], (first.w[i] + second.w[i]) / 2.0, 1e-6));
        CHECK(is_near(m.values.b[0], (first.b[0] + second.b[0]) / 2, 1e-15));
        REFUSED(model_step(&m), "swapped");
        REFUSED(rt_adam_swap_in_average(m.optimizer), "swapped");
        REFUSED(save_state(m.optimizer, &(saved_state){0}), "swapped");
        for (int again = 0; again < 2; again++) {
            OK(rt_adam_swap_out_average(m.optimizer));
            CHECK(same_numbers(&m.values, &second));
        }
        OK(rt_adam_swap_in_average(m.optimizer));
        model_close(&m); /* which has the copy to free */
        CHECK(!same_numbers(&m.values, &second));
    }
}

TEST(a_bound_average_is_needed_and_starts_from_zeros) {
    model m;
    open_averaging(&m, "SGD", RT_STATE_BOUND, NULL);
    REFUSED(model_step(&m), "ema of 'w' is not bound");
    numbers average = {0};
    OK(rt_adam_bind_state(m.optimizer, (const char *[]){"ema.w", "ema.b"}, arrays_of(&average).of,
                          2));
    step_on(&m, 1);
    CHECK(average.w[0] == m.values.w[0] && average.b[B_SIZE - 1] == m.values.b[B_SIZE - 1]);
    double counts[2] = {0};
    REFUSED(rt_adam_running_numbers(m.optimizer, counts, 1), "there are 2");
    OK(rt_adam_running_numbers(m.optimizer, counts, 2));
    CHECK(counts[0] == 1 && counts[1] == 1);
    REFUSED(rt_adam_bind_state(m.optimizer, (const char *[]){"ema_count.w"},
                               &(rt_array){&(double){NAN}, 1, RT_FLOAT64}, 1),
            "finite float64");
    model_close(&m);
}

TEST(only_a_rule_with_modes_leaves_train_mode) {
    const char *rules[] = {"Adam", "AdamWScheduleFree"};
    for (int has_modes = 0; has_modes < 2; has_modes++) {
        model m;
        rt_mode mode = -1;
        open_averaging(&m, rules[has_modes], RT_STATE_CONTIGUOUS, NULL);
        step_on(&m, 1);
        step_on(&m, 2);
        const numbers trained = m.values;
        REFUSED(rt_adam_set_mode(m.optimizer, 2), "2 is not a mode");
        OK(rt_adam_set_mode(m.optimizer, RT_MODE_EVAL));
        OK(rt_adam_mode(m.optimizer, &mode));
        CHECK(mode == (has_modes ? RT_MODE_EVAL : RT_MODE_TRAIN));
        CHECK(same_numbers(&m.values, &trained) == !has_modes);
        if (has_modes)
            REFUSED(model_step(&m), "eval mode");
        OK(rt_adam_set_mode(m.optimizer, RT_MODE_TRAIN));
        CHECK(is_near(m.values.b[0], trained.b[0], 1e-15));
        OK(model_step(&m));
        model_close(&m);
    }
}
