/* Looks things up in the table of rules. */
#ifndef RT_RULES_H
#define RT_RULES_H

#include <math.h>

#include "kernels/rules/table.h"

/* Refuses a number that is no rule's. */
rt_status rt_definition_of(rt_rule rule, const rt_rule_definition **definition);

/* RT_NO_OPTION if the rule has none of this name. */
int rt_option_named(const rt_rule_definition *rule, const char *name);

/* Whether an option may be set for the optimizer as a whole, and for one group. */
static inline bool rt_is_for_optimizer(int option) { return option != RT_LEARNING_RATE_SCALE; }
static inline bool rt_is_for_groups(int option) {
    return option != RT_LEARNING_RATE && option != RT_MAXIMUM_GRADIENT_NORM;
}

/* The RT_USES_SLOT and RT_KEEPS_AVERAGE bits that these options need. Factors have no bits of
 * their own: they go by that of the slot which they replace. */
unsigned rt_needed_slots(const rt_rule_definition *rule, const double *options);

static inline unsigned rt_all_slots(const rt_rule_definition *rule) {
    return ((RT_USES_SLOT_0 << rule->slot_count) - RT_USES_SLOT_0) | RT_KEEPS_AVERAGE;
}

/* Whether the values differ between train mode and eval mode. */
static inline bool rt_has_modes(const rt_rule_definition *rule) {
    return rule->evaluation.slot >= 0;
}

/* Refuses a rule whose step a GPU cannot decide by itself. */
rt_status rt_check_can_be_captured(const rt_rule_definition *rule);

#endif
