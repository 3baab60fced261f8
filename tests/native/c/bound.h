/* The test model with its state in the test's own arrays. */
#ifndef BOUND_H
#define BOUND_H

#include <stddef.h>

#include "model.h"

typedef struct bound_model {
    model model; /* first, so that a pointer to it leads back here */
    numbers exp_avg, exp_avg_sq;
} bound_model;

/* Adam with RT_STATE_BOUND, and nothing bound yet. */
static inline void bound_open(bound_model *made) {
    *made = (bound_model){0};
    model_init(&made->model, rt_adam_options_init);
    made->model.options.state_storage = RT_STATE_BOUND;
    OK(model_create(&made->model));
}

static inline rt_status bind_moments(model *m, numbers *exp_avg, numbers *exp_avg_sq) {
    const arrays first = arrays_of(exp_avg), second = arrays_of(exp_avg_sq);
    const char *keys[] = {"exp_avg.w", "exp_avg.b", "exp_avg_sq.w", "exp_avg_sq.b"};
    return rt_adam_bind_state(
        m->optimizer, keys, (rt_array[]){first.of[0], first.of[1], second.of[0], second.of[1]}, 4);
}

static inline rt_status bind_all(model *m) {
    bound_model *bound = (bound_model *)m;
    return bind_moments(m, &bound->exp_avg, &bound->exp_avg_sq);
}

/* A phased step with one participant. */
static inline rt_status step_in_phases(model *m) {
    rt_tally tally = {.struct_size = sizeof tally};
    rt_status status = rt_adam_measure(m->optimizer, NULL, 0, 1, &tally);
    if (status == RT_OK && tally.survey[RT_TALLY_UNPROVED] > 0)
        status = rt_adam_agree(m->optimizer, &tally);
    return status == RT_OK ? rt_adam_apply(m->optimizer, &tally, &m->stats) : status;
}

#endif
