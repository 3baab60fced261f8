/* The directions of a step, for a rule that takes them: Muon.
 *
 * A parameter's direction is an array of its size. It first receives the look-ahead, which is the
 * momentum that the step would leave, and is then orthogonalised in place. No state is written
 * meanwhile, so the step may still fail. The rule's formula takes it as one more input. */
#ifndef RT_DIRECTIONS_H
#define RT_DIRECTIONS_H

#include "capi/optimizer/optimizer.h"

/* Creating refuses a backend or a parameter that Muon cannot work on. For other rules, these two do
 * nothing. */
rt_status rt_directions_create(rt_adam *optimizer);
void rt_directions_release(rt_adam *optimizer);

/* Writes the look-aheads into the caller's arrays, which become the step's directions. This and the
 * next function need the step's constants, so they come after rt_step_clip. */
rt_status rt_look_ahead_into(rt_step *step, const rt_array *arrays, uint64_t count);

/* Finds the directions, unless they are the caller's. */
rt_status rt_find_directions(rt_step *step);

/* Sets the step's direction_extents, and its misfit if a direction is not finite. */
rt_status rt_measure_directions(rt_step *step);

/* Gives a tensor's direction to the span of one of its pieces, after the rule's slots. */
void rt_add_direction(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                      rt_span *span);

#endif
