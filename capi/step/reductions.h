/* The host's part in the step of a rule that looks at whole tensors. For other rules these do
 * nothing. */
#ifndef RT_STEP_REDUCTIONS_H
#define RT_STEP_REDUCTIONS_H

#include "capi/optimizer/optimizer.h"

/* Cuts each tensor into tiles, and allocates the memory for their sums. Refuses a backend that has
 * no reductions. */
rt_status rt_reductions_create(rt_adam *optimizer);
void rt_reductions_release(rt_adam *optimizer);

/* Gives the queue's next batch the reductions of all the step's tensors. */
void rt_push_reductions(const rt_step *step);

/* The same for the unproved ones, whose new factors go to memory that is allocated for them. */
rt_status rt_push_rehearsed_reductions(const rt_step *step);
void rt_release_rehearsed_factors(rt_adam *optimizer);

#endif
