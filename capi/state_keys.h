/* The names under which state is exported and loaded. */
#ifndef RT_STATE_KEYS_H
#define RT_STATE_KEYS_H

#include "capi/optimizer.h"

/* Besides its slots, a tensor has a step count. */
enum { RT_STEP_FIELD = RT_SLOT_LIMIT, RT_FIELD_COUNT };

typedef struct rt_state_key {
    uint64_t tensor; /* the optimizer's `count` stands for the optimizer itself */
    int field;
} rt_state_key;

bool rt_has_slot(const rt_adam *optimizer, uint64_t tensor, int slot);
const char *rt_field_name(const rt_adam *optimizer, int field);

/* A slot that is not bound yet can be named only when `binding`. */
rt_status rt_parse_state_key(const rt_adam *optimizer, const char *text, bool binding,
                             rt_state_key *key);

rt_status rt_read_count(const char *text, const rt_array *array, int64_t *count);

static inline int64_t *rt_count_of(rt_adam *optimizer, uint64_t tensor) {
    return tensor == optimizer->count ? &optimizer->step_count
                                      : &optimizer->tensors[tensor].step_count;
}

/* The entry's size and type, with no data. */
rt_array rt_state_shape(const rt_adam *optimizer, rt_state_key key);

#endif
