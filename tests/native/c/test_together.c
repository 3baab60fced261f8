/* Several optimizers of one process as one step. */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "model.h"

/* One model with an optimizer for each of its two parameters. */
typedef struct split {
    model model;
    rt_adam *optimizers[2];
} split;

static void split_init(split *s, double maximum_norm, rt_on_nonfinite on_nonfinite) {
    model_init(&s->model, rt_adam_options_init);
    s->model.options.maximum_gradient_norm = maximum_norm;
    s->model.options.on_nonfinite = on_nonfinite;
}

static void split_create(split *s) {
    for (int i = 0; i < 2; i++)
        OK(create_optimizer(&s->model.parameters[i], 1, &s->model.options, &s->optimizers[i]));
}

static rt_status split_step(split *s) {
    return rt_adam_step_together(s->optimizers, 2, NULL, 0, 1, &s->model.stats);
}

static rt_guard split_guard(const split *s, int i) {
    return guard_of(&(model){.optimizer = s->optimizers[i]});
}

static void split_close(split *s) {
    OK(rt_adam_release(s->optimizers[0]));
    OK(rt_adam_release(s->optimizers[1]));
}

TEST(two_optimizers_step_as_one_would) {
    for (int kind = 0; kind < 4; kind++) {
        const bool clips = kind % 2, is_passed = kind / 2;
        split s;
        split_init(&s, clips ? 1 : INFINITY, RT_ON_NONFINITE_SKIP);
        split_create(&s);
        model whole, *m = &s.model;
        model_init(&whole, rt_adam_options_init);
        whole.options = m->options;
        OK(model_create(&whole));
        for (int step = 0; step < 30; step++) {
            numbers gradients = samples(step);
            gradients.w[0] *= step == 25 ? 1e30F : 1;
            gradients.b[0] *= step == 27 ? NAN : 1;
            m->gradients = whole.gradients = gradients;
            OK(rt_adam_step(whole.optimizer, 2, &whole.stats));
            const arrays passed = arrays_of(&gradients);
            OK(rt_adam_step_together(s.optimizers, 2, is_passed ? passed.of : NULL, 2, 2,
                                     &m->stats));
            CHECK(m->stats.is_spike == (step == 25 && !clips) && m->stats.skipped == (step == 27));
            CHECK(m->stats.step == whole.stats.step && all_zero(&m->gradients) == !is_passed);
            CHECK(is_near(m->stats.clip_scale / whole.stats.clip_scale, 1, 1e-12));
        }
        for (int i = 0; i < B_SIZE; i++)
            CHECK(is_near(m->values.w[i], whole.values.w[i], 1e-7) &&
                  is_near(m->values.b[i], whole.values.b[i], 1e-12));
        split_close(&s);
        model_close(&whole);
    }
}

TEST(a_fault_in_one_optimizer_stops_both_and_is_named) {
    const struct {
        float w;
        double b, value;
        rt_status status;
        const char *words;
    } faults[] = {
        {NAN, 1, 1, RT_ERROR_NONFINITE, "'w' is nan; 1 of 2 gradients"},
        {NAN, INFINITY, 1, RT_ERROR_NONFINITE, "'b' is inf; 2 of 2 gradients"},
        {1e21F, 1, 1, RT_ERROR_OVERFLOW, "exp_avg_sq of 'w' would overflow"},
        {1, 1e200, 1, RT_ERROR_OVERFLOW, "exp_avg_sq of 'b' would overflow"},
        {1, 1, NAN, RT_ERROR_NONFINITE, "value of 'b' is nan"},
    };
    for (size_t i = 0; i < LENGTH(faults); i++) {
        split s;
        split_init(&s, INFINITY, RT_ON_NONFINITE_RAISE);
        split_create(&s);
        model *m = &s.model;
        m->gradients.w[0] = faults[i].w, m->gradients.b[0] = faults[i].b;
        m->values.b[0] = faults[i].value;
        const model before = *m;
        FAILS(split_step(&s), faults[i].status, faults[i].words);
        CHECK(same_numbers(&m->values, &before.values));
        CHECK(same_numbers(&m->gradients, &before.gradients));
        const rt_tally tally = {.struct_size = sizeof tally};
        REFUSED(rt_adam_apply(s.optimizers[0], &tally, &m->stats), "no step is in hand");
        split_close(&s);
    }
}

TEST(optimizers_with_different_pasts_decide_alike) {
    split s;
    split_init(&s, INFINITY, RT_ON_NONFINITE_SKIP);
    split_create(&s);
    OK(split_step(&s));
    OK(rt_adam_set_guard(s.optimizers[0], &(rt_guard){sizeof(rt_guard), 100, 20, 0, 0}));
    OK(rt_adam_set_guard(s.optimizers[1], &(rt_guard){sizeof(rt_guard), 1, 20, 0, 49}));
    s.model.gradients.w[0] = NAN;
    OK(split_step(&s));
    const char *text = NULL;
    OK(rt_adam_explain_skip(s.optimizers[1], &text));
    CHECK(strstr(text, "that of 'w'"));
    s.model.gradients.w[0] = NAN;
    FAILS(split_step(&s), RT_ERROR_NONFINITE, "max_consecutive_skips is 50");
    s.model.gradients.w[0] = 64;
    OK(split_step(&s));
    for (int i = 0; i < 2; i++)
        CHECK(same_guards(split_guard(&s, i), (rt_guard){sizeof(rt_guard), 64, 1, 0, 0}));
    split_close(&s);
}

TEST(optimizers_that_share_memory_are_refused) {
    for (int kind = 0; kind < 3; kind++) {
        split s;
        split_init(&s, 1, RT_ON_NONFINITE_RAISE);
        const rt_parameter *w = &s.model.parameters[0];
        rt_parameter *b = &s.model.parameters[1];
        if (kind == 0)
            b->value = (rt_array){w->value.data, B_SIZE, RT_FLOAT32};
        else
            b->gradient =
                (rt_array){kind == 1 ? w->value.data : w->gradient.data, B_SIZE, RT_FLOAT32};
        split_create(&s);
        REFUSED(split_step(&s), "share memory");
        split_close(&s);
    }
}

TEST(a_joint_step_refuses_misuse) {
    split s;
    split_init(&s, 1, RT_ON_NONFINITE_RAISE);
    split_create(&s);
    rt_adam *first = s.optimizers[0];
    rt_step_stats *stats = &s.model.stats;
    REFUSED(rt_adam_step_together(NULL, 2, NULL, 0, 1, stats), "null");
    REFUSED(rt_adam_step_together(s.optimizers, 2, NULL, 0, 1, NULL), "null");
    REFUSED(rt_adam_step_together(s.optimizers, 0, NULL, 0, 1, stats), "0 optimizers");
    REFUSED(rt_adam_step_together(s.optimizers, 2, NULL, 0, 0, stats), "gradient_scale");
    REFUSED(rt_adam_step_together((rt_adam *[]){first, NULL}, 2, NULL, 0, 1, stats), "1 is null");
    REFUSED(rt_adam_step_together((rt_adam *[]){first, first}, 2, NULL, 0, 1, stats), "twice");
    REFUSED(rt_adam_step_together(s.optimizers, 2, arrays_of(&s.model.gradients).of, 1, 1, stats),
            "1 gradients for 2 parameters");
    const char *const shared[] = {"maximum_gradient_norm", "spike_factor", "max_consecutive_skips"};
    for (size_t i = 0; i < LENGTH(shared); i++) {
        OK(rt_adam_set_option(first, RT_ALL_GROUPS, shared[i], 7));
        REFUSED(split_step(&s), shared[i]);
        OK(rt_adam_set_option(s.optimizers[1], RT_ALL_GROUPS, shared[i], 7));
    }
    OK(split_step(&s));
    split_close(&s);

    for (int skips = 0; skips < 2; skips++) {
        split_init(&s, 1, RT_ON_NONFINITE_RAISE);
        OK(create_optimizer(&s.model.parameters[0], 1, &s.model.options, &s.optimizers[0]));
        s.model.options.on_nonfinite = skips;
        s.model.options.validation = skips ? RT_VALIDATION_FULL : RT_VALIDATION_GRADIENTS;
        OK(create_optimizer(&s.model.parameters[1], 1, &s.model.options, &s.optimizers[1]));
        REFUSED(split_step(&s), skips ? "on_nonfinite" : "validation");
        split_close(&s);
    }
}

enum { STEPS_PER_THREAD = 500 };

static void *step_repeatedly(void *optimizers) {
    rt_step_stats stats = {.struct_size = sizeof stats};
    for (int i = 0; i < STEPS_PER_THREAD; i++)
        OK(rt_adam_step_together(optimizers, 2, NULL, 0, 1, &stats));
    return NULL;
}

TEST(threads_may_list_the_same_optimizers_in_any_order) {
    split s;
    split_init(&s, 1, RT_ON_NONFINITE_RAISE);
    split_create(&s);
    rt_adam *reversed[] = {s.optimizers[1], s.optimizers[0]};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, step_repeatedly, reversed) == 0);
    step_repeatedly(s.optimizers);
    CHECK(pthread_join(thread, NULL) == 0);
    OK(split_step(&s));
    CHECK(s.model.stats.step == 2 * STEPS_PER_THREAD + 1);
    split_close(&s);
}
