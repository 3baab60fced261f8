/* The registered rules as plain data, for the C code that runs a step. make_table.cpp makes it
 * from the rules' headers. */
#ifndef RT_RULE_TABLE_H
#define RT_RULE_TABLE_H

#include <stdbool.h>

#include "kernels/batch.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Options are numbered within a rule: first these, which every rule has, and then its own. */
enum {
    RT_LEARNING_RATE,
    RT_LEARNING_RATE_SCALE,
    RT_WEIGHT_DECAY,
    RT_MAXIMIZE,
    RT_MAXIMUM_GRADIENT_NORM,
    RT_EMA_DECAY,
    RT_FIRST_OWN_OPTION,
    RT_OPTION_LIMIT = RT_FIRST_OWN_OPTION + 11,
    RT_NO_OPTION = -1
};

typedef struct rt_range {
    double least, most; /* both allowed */
    const char *text;   /* completes "it must be" */
    bool is_flag;
} rt_range;

typedef struct rt_option_definition {
    const char *name;
    double default_value;
    rt_range range;
} rt_option_definition;

enum { RT_FIELD_NAME_BYTES = 32 };

typedef struct rt_slot_definition {
    const char *name;
    char scale_name[RT_FIELD_NAME_BYTES];
    int enabled_by, starts_at; /* options, or RT_NO_OPTION */
    bool is_square;
    int averaged_axis; /* -1 for a factor with a number per row, -2 per column, and else 0 */
} rt_slot_definition;

/* Running numbers are state with one number per tensor, which `prepare` advances at each step. They
 * too are numbered within a rule: first the steps that the average has taken in, then its own. */
enum { RT_EMA_COUNT, RT_FIRST_OWN_RUNNING, RT_RUNNING_LIMIT = RT_FIRST_OWN_RUNNING + 3 };

typedef struct rt_running {
    double of[RT_RUNNING_LIMIT];
} rt_running;

/* Eval mode subtracts `slot`, times the running number `share`, from the values. */
typedef struct rt_evaluation {
    int slot; /* -1 in a rule that evaluates the values as they are */
    int share;
} rt_evaluation;

/* Upper bounds on the magnitudes in each slot of a tensor; infinite if unknown. */
typedef struct rt_bounds {
    double of[RT_SLOT_LIMIT];
    double ratio; /* of a first moment to the root of its second; kept only for float16 values */
} rt_bounds;

RT_EVERYWHERE rt_bounds rt_unknown_bounds(void) {
    const rt_bounds unknown = {{INFINITY, INFINITY, INFINITY}, INFINITY};
    return unknown;
}

/* What the proof needs to know of a tensor, besides the bounds on its state. */
typedef struct rt_premises {
    unsigned uses;
    bool is_float16;
    rt_state_precision precision;
    double gradient, value; /* the largest magnitudes; the value's only where it matters */
    double direction;       /* the largest magnitude, for a rule that takes one */
    uint64_t size;          /* the most elements */
} rt_premises;

/* What a parameter's constants depend on. */
typedef struct rt_occasion {
    const double *options;
    int64_t count; /* 1 in the parameter's first step */
    double gradient_scale;
    rt_state_precision precision;
    bool decouples_decay;
    rt_running running;  /* before the step */
    rt_dtype value_type; /* only for a rule that reduces */
} rt_occasion;

typedef struct rt_rule_definition {
    const char *name;
    rt_formula formula;
    bool decouples_decay, takes_direction, can_rest;
    bool reduces;     /* it rescales each tensor's move by sums over the tensor */
    bool is_factored; /* a matrix keeps factors, the later slots, in place of the first */
    int option_count, slot_count, running_count;
    rt_option_definition options[RT_OPTION_LIMIT];
    rt_slot_definition slots[RT_SLOT_LIMIT];
    const char *running_names[RT_RUNNING_LIMIT];
    rt_evaluation evaluation;
    int first_moment, second_moment; /* the slots of rt_bounds.ratio; -1 if there is none */
    /* Says what is wrong with a combination of options, or gives NULL. */
    const char *(*find_conflict)(const double *options);
    /* Fills in the constants, and the running numbers as they will be after the step. Returns
     * whether float32 arithmetic can work with the constants. */
    bool (*prepare)(const rt_occasion *step, rt_constants *k, rt_running *next);
    /* Whether the step is safe in float32. If so, `bounds` now hold for the state after it. */
    bool (*prove)(const rt_constants *k, const rt_premises *known, rt_bounds *bounds);
} rt_rule_definition;

typedef struct rt_rule_table {
    const rt_rule_definition *of; /* by rt_rule */
    int32_t count;
} rt_rule_table;

extern const rt_rule_table rt_rules;

#ifdef __cplusplus
}
#endif
#endif
