/* The parts of a step, which the single call and the phases both put together:
 * begin, survey, decide, and then refuse or write. */
#ifndef RT_STEP_H
#define RT_STEP_H

#include "capi/optimizer/optimizer.h"

/* `gradients` is NULL for the bound ones. */
rt_status rt_step_begin(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                        double gradient_scale);

/* Measures gradients and values, and sets the norm in the stats. If the norm `is_shared` with other
 * participants, replicas are left out of it. */
rt_status rt_step_survey(rt_step *step, bool is_shared);

/* Works out the constants under the present clip scale, and which tensors are proved safe. */
rt_status rt_step_prove(rt_step *step);

/* Whether the step's norm says nothing against the guard's reference, which must start afresh: a
 * parameter has its first gradient, or there is no reference yet. */
bool rt_step_restarts_guard(const rt_step *step);

/* Takes the clip scale from the norm, which must be finite, and from the guard, and proves the step
 * under it. */
rt_status rt_step_clip(rt_step *step);

/* Finds the directions, if the rule takes any. Then runs the unproved tensors in double without
 * writing, and notes the first misfit. */
rt_status rt_step_rehearse(rt_step *step);

/* Skips or fails the step that these optimizers have in hand, because of a norm that is not finite
 * or a misfit, here or elsewhere. */
rt_status rt_step_refuse(rt_adam *const *optimizers, uint64_t count);

rt_status rt_step_write(rt_step *step);

/* All the parts, for one optimizer. Leaves the stats in its `last_stats`. */
rt_status rt_step_on_host(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                          double gradient_scale);

/* A span on which RT_FORMULA_MOMENT_RATIO finds the ratio of a piece's two moments. */
rt_span rt_span_of_ratio(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece);

rt_status rt_check_stats(const rt_step_stats *stats);

#endif
