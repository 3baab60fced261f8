/* Orthogonalises matrices in place, a batch of equal ones at a time, in a bounded workspace. */
#ifndef RT_ORTHOGONALIZE_H
#define RT_ORTHOGONALIZE_H

#include "capi/matrices/stack.h"
#include "capi/multiplier.h"

/* The stacks are as rt_sort_stacks leaves them. Each result is multiplied by its rate_factor.
 * Nothing here waits for the device. */
rt_status rt_orthogonalize(rt_multiplier *multiplier, rt_queue *queue, const rt_stack *stacks,
                           uint64_t count);

#endif
