/* Takes in the caller's values and gradients. Only what has moved is checked again. */
#ifndef RT_BINDING_H
#define RT_BINDING_H

#include "capi/optimizer/optimizer.h"

/* Checks gradients that a step is only to read, and copies the table to `checked_gradients`. */
rt_status rt_take_passed_gradients(rt_adam *optimizer, const rt_array *gradients, uint64_t count);

/* Checks and takes these values and gradients. */
rt_status rt_bind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                  uint64_t count);

/* Refuses overlap among these values, gradients and pieces of bound state, or else records the
 * values and the state in `held`. */
rt_status rt_hold_regions(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                          const rt_piece *pieces);

#endif
