/* What the host knows of each rule: its options, defaults, slots, constants and bounds. */
#ifndef RT_RULES_H
#define RT_RULES_H

#include <math.h>
#include <stdbool.h>

#include "kernels/batch.h"

typedef enum rt_option {
    RT_LEARNING_RATE,
    RT_LEARNING_RATE_SCALE,
    RT_WEIGHT_DECAY,
    RT_MAXIMIZE,
    RT_BETA1,
    RT_BETA2,
    RT_EPSILON,
    RT_AMSGRAD,
    RT_MOMENTUM,
    RT_DAMPENING,
    RT_NESTEROV,
    RT_ALPHA,
    RT_CENTERED,
    RT_MAXIMUM_GRADIENT_NORM,
    RT_OPTION_COUNT,
    RT_ALWAYS = RT_OPTION_COUNT
} rt_option;

typedef struct rt_slot_row {
    const char *name, *scale_name;
    rt_option needed_by; /* the option that needs the slot unless it is 0, or RT_ALWAYS */
    bool is_square;
} rt_slot_row;

#define RT_SLOT_ROW(name, needed_by, is_square) {#name, #name "_scale", needed_by, is_square}

/* Upper bounds on the magnitudes in each slot of a tensor; infinite if unknown. */
typedef struct rt_bounds {
    double of[RT_SLOT_LIMIT];
    double ratio; /* of a first moment to the root of its second; kept only for float16 values */
} rt_bounds;

#define RT_UNKNOWN_BOUNDS ((rt_bounds){{INFINITY, INFINITY, INFINITY}, INFINITY})

typedef struct rt_rule_row {
    const char *name;
    rt_formula formula;
    bool decouples_decay;
    int first_moment, second_moment; /* the slots of rt_bounds.ratio; equal if there are none */
    uint32_t options;                /* a bit per rt_option, beyond those of every rule */
    rt_slot_row slots[RT_SLOT_LIMIT];
    rt_adam_options defaults; /* of those options and of every rule's, where they are not 0 */
    /* Says what is wrong with a combination of options. May be NULL. */
    const char *(*find_conflict)(const double *options);
    /* Fills in the rule's own constants for a parameter's step number `count`. */
    void (*prepare)(const double *options, int64_t count, rt_constants *k);
    /* Advances the bounds by a step whose effective gradients are at most `gradient`. Returns a
     * bound on what the learning rate multiplies, or infinity if a slot may leave float32. */
    double (*bound)(const rt_constants *k, unsigned uses, double gradient, rt_bounds *bounds);
} rt_rule_row;

extern const rt_rule_row rt_adam_rule, rt_adamw_rule, rt_sgd_rule, rt_rmsprop_rule;

/* NULL if there is no such rule. */
const rt_rule_row *rt_find_rule(rt_rule rule);

/* The RT_USES_SLOT bits that these options need. */
unsigned rt_needed_slots(const rt_rule_row *rule, const double *options);
unsigned rt_all_slots(const rt_rule_row *rule);

rt_constants rt_rule_constants(const rt_rule_row *rule, const double *options, int64_t count,
                               double gradient_scale);

#endif
