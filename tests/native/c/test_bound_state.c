/* State in the caller's own arrays. */
#include <math.h>

#include "bound.h"

static rt_status bind_one(model *m, const char *key, rt_array array) {
    return rt_adam_bind_state(m->optimizer, &key, &array, 1);
}

static void step_both(model *a, model *b, int seed) {
    a->gradients = b->gradients = samples(seed);
    OK(model_step(a));
    OK(model_step(b));
    CHECK(same_models(a, b));
}

TEST(bound_state_steps_as_owned_state_does) {
    bound_model bound;
    model owner;
    bound_open(&bound);
    model_open(&owner, rt_adam_options_init);
    OK(bind_all(&bound.model));
    for (int step = 1; step <= 3; step++)
        step_both(&bound.model, &owner, step);
    numbers first = {0};
    OK(rt_adam_read_state(owner.optimizer, "exp_avg.w", &arrays_of(&first).of[0]));
    OK(rt_adam_read_state(owner.optimizer, "exp_avg.b", &arrays_of(&first).of[1]));
    CHECK(!all_zero(&first) && same_numbers(&first, &bound.exp_avg));

    /* Another optimizer takes over in mid-run. */
    model_close(&bound.model);
    OK(model_create(&bound.model));
    OK(bind_all(&bound.model));
    const rt_array three = {&(int64_t){3}, 1, RT_INT64};
    OK(rt_adam_bind_state(bound.model.optimizer, (const char *[]){"step", "step.w", "step.b"},
                          (rt_array[]){three, three, three}, 3));
    step_both(&bound.model, &owner, 4);
    model_close(&bound.model);
    model_close(&owner);
}

TEST(only_a_step_that_needs_a_slot_misses_it) {
    bound_model bound;
    bound_open(&bound);
    model *m = &bound.model;
    numbers passed = samples(2), maxima = {0};
    const rt_array only_w[2] = {arrays_of(&passed).of[0]};
    REFUSED(model_step(m), "exp_avg of 'w' is not bound");
    OK(bind_all(m));
    OK(bind_one(m, "exp_avg_sq.b", (rt_array){0}));
    REFUSED(model_step(m), "exp_avg_sq of 'b' is not bound");
    CHECK(all_zero(&bound.exp_avg));
    OK(rt_adam_step_with(m->optimizer, only_w, 2, 1, &m->stats));

    OK(rt_adam_set_option(m->optimizer, RT_ALL_GROUPS, "amsgrad", 1));
    REFUSED(rt_adam_step_with(m->optimizer, only_w, 2, 1, &m->stats), "max_exp_avg_sq of 'w'");
    OK(bind_one(m, "max_exp_avg_sq.w", arrays_of(&maxima).of[0]));
    OK(rt_adam_step_with(m->optimizer, only_w, 2, 1, &m->stats));
    CHECK(m->stats.step == 2 && same_numbers(&maxima, &bound.exp_avg_sq));
    model_close(m);
}

TEST(an_empty_parameter_needs_no_bound_state) {
    model m;
    model_init(&m, rt_adam_options_init);
    m.options.state_storage = RT_STATE_BOUND;
    m.parameters[0].value.size = m.parameters[0].gradient.size = 0;
    OK(create_optimizer(m.parameters, 1, &m.options, &m.optimizer));
    OK(bind_one(&m, "exp_avg.w", (rt_array){0})); /* as an empty array's address often is */
    OK(model_step(&m));
    model_close(&m);
}

TEST(edited_state_is_proved_afresh_once_bound_again) {
    bound_model bound;
    bound_open(&bound);
    model *m = &bound.model;
    OK(bind_all(m));
    OK(model_step(m));
    bound.exp_avg.w[3] = 3e38F;
    bound.exp_avg_sq.w[3] = 0;
    OK(bind_all(m));
    const numbers before = m->values;
    FAILS(model_step(m), RT_ERROR_OVERFLOW, "element 3 of the value of 'w'");
    CHECK(same_numbers(&m->values, &before));
    bound.exp_avg.w[3] = 0;
    OK(bind_all(m));
    OK(model_step(m));
    int64_t slow = -1;
    OK(rt_adam_slow_step_count(m->optimizer, &slow));
    CHECK(slow == 0);
    model_close(m);
}

TEST(a_refused_binding_changes_nothing) {
    bound_model bound;
    model owner;
    bound_open(&bound);
    model_open(&owner, rt_adam_options_init);
    model *m = &bound.model;
    OK(bind_all(m));
    numbers spare = {0}, bad = {.w[4] = NAN, .b[2] = -1};
    const rt_array good = arrays_of(&spare).of[0];
#define SPOILED(key, array, words)                                                                 \
    REFUSED(rt_adam_bind_state(m->optimizer, (const char *[]){"step", "exp_avg.w", key},           \
                               (rt_array[]){{&(int64_t){9}, 1, RT_INT64}, good, array}, 3),        \
            words);                                                                                \
    step_both(m, &owner, __LINE__)
    SPOILED(NULL, good, "null");
    SPOILED("exp_avg.c", good, "no state 'exp_avg.c'");
    SPOILED("momentum_buffer.w", good, "no state");
    SPOILED("step.w", good, "int64");
    SPOILED("step.w", ((rt_array){&(int64_t){-1}, 1, RT_INT64}), "at least 0");
    SPOILED("exp_avg.b", good, "wrong type");
    SPOILED("exp_avg.b", ((rt_array){spare.b, B_SIZE - 1, RT_FLOAT64}), "elements");
    SPOILED("exp_avg.b", ((rt_array){(char *)spare.b + 4, B_SIZE, RT_FLOAT64}), "aligned");
    SPOILED("exp_avg_sq.w", arrays_of(&bad).of[0], "element 4");
    SPOILED("exp_avg_sq.b", arrays_of(&bad).of[1], "negative");
    SPOILED("exp_avg_sq.w", good, "share memory");
    SPOILED("exp_avg.b", arrays_of(&m->values).of[1], "share memory");
    SPOILED("exp_avg.b", arrays_of(&m->gradients).of[1], "share memory");
    CHECK(all_zero(&spare));

    const char *key = "exp_avg.w";
    REFUSED(rt_adam_bind_state(NULL, &key, &good, 1), "null");
    REFUSED(rt_adam_bind_state(m->optimizer, NULL, &good, 1), "null");
    REFUSED(rt_adam_bind_state(m->optimizer, &key, NULL, 1), "null");
    REFUSED(rt_adam_bind_state(m->optimizer, &key, &good, UINT64_MAX), "more than");
    REFUSED(bind_one(&owner, key, good), "RT_STATE_BOUND");
    model_close(m);
    model_close(&owner);
}

TEST(nothing_may_move_onto_bound_state) {
    bound_model bound;
    bound_open(&bound);
    model *m = &bound.model;
    OK(bind_all(m));
    const arrays state = arrays_of(&bound.exp_avg), values = arrays_of(&m->values);
    const arrays gradients = arrays_of(&m->gradients);
    REFUSED(rt_adam_rebind(m->optimizer, state.of, gradients.of, 2), "share memory");
    REFUSED(rt_adam_rebind(m->optimizer, values.of, state.of, 2), "share memory");
    REFUSED(rt_adam_step_with(m->optimizer, state.of, 2, 1, &m->stats), "share memory");

    /* Nor may state move under gradients that an earlier step accepted. */
    numbers passed = samples(2);
    OK(rt_adam_step_with(m->optimizer, arrays_of(&passed).of, 2, 1, &m->stats));
    OK(bind_one(m, "exp_avg.w", arrays_of(&passed).of[0]));
    REFUSED(rt_adam_step_with(m->optimizer, arrays_of(&passed).of, 2, 1, &m->stats), "share");
    model_close(m);
}

TEST(bound_state_leaves_bad_numbers_to_the_step) {
    bound_model bound;
    bound_open(&bound);
    model *m = &bound.model;
    model_close(m);
    m->gradients.b[1] = INFINITY;
    OK(model_create(m));
    OK(bind_all(m));
    FAILS(model_step(m), RT_ERROR_NONFINITE, "element 1 of the gradient of 'b'");
    model_close(m);
}
