/* The names under which state is exported, loaded and bound, and the checks on what they name. */
#ifndef RT_STATE_KEYS_H
#define RT_STATE_KEYS_H

#include "capi/optimizer/fields.h"

typedef struct rt_state_key {
    uint64_t tensor; /* the optimizer's `count` stands for the optimizer itself */
    int field;
} rt_state_key;

/* Accepts any field of the rule for any of the optimizer's tensors, even one that the tensor lacks.
 * It is quickest for the tensor `likely` and the one after it. */
rt_status rt_parse_state_key(const rt_adam *optimizer, const char *text, uint64_t likely,
                             rt_state_key *key);
rt_status rt_refuse_state_key(const char *text);

/* Counts, the mode and running numbers are one int64 or float64 each. */
enum { RT_NUMBER_BYTES = 8 };

/* Where the optimizer keeps such a number. */
void *rt_number_of(rt_adam *optimizer, rt_state_key key);

/* Refuses a host array that is not one number of the field's type and range. */
rt_status rt_check_number(const char *text, rt_state_key key, const rt_array *array);

static inline rt_label rt_state_label(const rt_adam *optimizer, rt_state_key key) {
    return rt_label_of(optimizer, rt_field_name(optimizer->settings.rule, key.field), key.tensor);
}

/* The entry's size and type, with no data. */
rt_array rt_state_shape(const rt_adam *optimizer, rt_state_key key);

/* Refuses a slot with a number that the optimizer cannot store, or a negative second moment.
 * `slots` has RT_SLOT_LIMIT arrays per tensor, each absent or from rt_measurable. */
rt_status rt_check_slot_numbers(rt_adam *optimizer, rt_queue *queue, const rt_array *slots);

#endif
