/* A small model for tests to train: "w" in float32 and "b" in float64. */
#ifndef MODEL_H
#define MODEL_H

#include "check.h"

enum { W_SIZE = 37, B_SIZE = 5, MOST_ENTRIES = 9 };

typedef struct numbers {
    double b[B_SIZE];
    float w[W_SIZE + 1]; /* the spare element leaves no padding for memcmp to trip on */
} numbers;

typedef struct model {
    numbers values, gradients;
    rt_parameter parameters[2];
    rt_adam_options options;
    rt_adam *optimizer;
    rt_step_stats stats;
} model;

typedef struct arrays {
    rt_array of[2];
} arrays;

typedef rt_status options_init(rt_adam_options *, uint64_t);

/* Numbers in (-1, 1) that are exact in float32 and never 0. */
double sample(int seed, uint64_t index);
numbers samples(int seed);
arrays arrays_of(numbers *numbers);
bool same_numbers(const numbers *a, const numbers *b);
bool all_zero(const numbers *numbers);
rt_gradients gradient_set(const rt_array *arrays, uint64_t count);

/* Fills in all but the optimizer, so that a test can change it before model_create. */
void model_init(model *model, options_init *init);
/* The same for a rule by name, with "w" as a column and "b" as a row. */
void model_init_named(model *model, const char *rule);
rt_status create_optimizer(const rt_parameter *parameters, uint64_t count,
                           const rt_adam_options *options, rt_adam **optimizer);
rt_status model_create(model *model);
void model_open(model *model, options_init *init);
rt_status model_step(model *model);
void model_close(model *model);

rt_guard guard_of(const model *model);
bool same_guards(rt_guard a, rt_guard b);

/* A copy of a model's state, as rt_adam_load_state takes it. */
typedef struct saved_state {
    uint64_t count;
    char texts[MOST_ENTRIES][32];
    double data[MOST_ENTRIES][W_SIZE];
    const char *keys[MOST_ENTRIES];
    rt_array arrays[MOST_ENTRIES];
} saved_state;

rt_status save_state(rt_adam *optimizer, saved_state *saved);
rt_status load_state(rt_adam *optimizer, const saved_state *saved);

/* Whether values, gradients, state and step counts agree in every bit. */
bool same_models(model *a, model *b);

#endif
