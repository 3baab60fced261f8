/* Takes in the caller's values and gradients. Only what has moved is checked again. */
#ifndef RT_BINDING_H
#define RT_BINDING_H

#include "capi/optimizer/optimizer.h"

/* Checks gradients that a step is only to read, and copies the table to `checked_gradients`. */
rt_status rt_take_passed_gradients(rt_adam *optimizer, const rt_array *gradients, uint64_t count);

/* Checks and takes these values and gradients. */
rt_status rt_bind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                  uint64_t count);

/* Refuses pieces of bound state that overlap each other, a value or a gradient, or else records
 * them in `held`. The caller then has to make them the optimizer's. */
rt_status rt_hold_state(rt_adam *optimizer, const rt_piece *pieces);

#endif
