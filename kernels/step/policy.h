/* What an optimizer's options say about each of its steps, for the host and a GPU alike. */
#ifndef RT_POLICY_H
#define RT_POLICY_H

#include "kernels/rules/table.h"

typedef struct rt_policy {
    double maximum_norm;
    double spike_factor; /* infinite if there is no guard */
    double most_skips;   /* in a row; 0 if a bad step always fails */
    uint64_t seed;
    rt_formula formula;
    rt_state_precision precision;
    int first_moment; /* as in rt_rule_definition */
    bool is_checked, decouples_decay;
} rt_policy;

/* Seeds a step's random rounding. Changing it would stop checkpoints from resuming exactly. */
RT_EVERYWHERE uint64_t rt_random_key(uint64_t seed, int64_t step_count) {
    uint64_t x = seed * 0xd1342543de82ef95 + (uint64_t)step_count * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 32) * 0xbf58476d1ce4e5b9;
    return x ^ x >> 32;
}

#endif
