/* Gives a slot that starts at an option's value, such as Adagrad's sum, that value. */
#ifndef RT_STATE_START_H
#define RT_STATE_START_H

#include "kernels/rules/table.h"

/* Sets memory aside as the optimizer is made, so that a later fill can fail only with its device.
 * Release it after a failure too. */
rt_status rt_start_reserve(rt_adam *optimizer);
void rt_start_release(rt_adam *optimizer);

/* Fills the slot if it is all zeros and its tensor has taken no step. */
rt_status rt_start_slot(rt_adam *optimizer, uint64_t tensor, int slot);

/* The same for every slot of every tensor. */
rt_status rt_start_slots(rt_adam *optimizer);

bool rt_is_start_option(const rt_rule_definition *rule, const char *name);

#endif
