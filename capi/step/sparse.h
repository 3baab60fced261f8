/* Gradients that are given as a list of rows. Each is gathered into an array of the optimizer's
 * own, with repeated rows summed, and from there on is a gradient like any other. If the step
 * leaves alone the elements that have no gradient, that array covers only stretches of the tensor,
 * and the functions below translate between the two. */
#ifndef RT_SPARSE_H
#define RT_SPARSE_H

#include "capi/optimizer/optimizer.h"

/* rt_take_passed_gradients, for gradients that may be sparse. */
rt_status rt_take_any_gradients(rt_step *step, const rt_array *gradients, uint64_t count);

/* Pushes a span over a piece with its gradient, or those parts of it that have one. */
void rt_push_with_gradient(const rt_step *step, uint64_t tensor, const rt_piece *piece,
                           rt_span *span);

/* Pushes a measurement of the largest of the tensor's values that have a gradient. */
void rt_push_stepped_values(const rt_step *step, uint64_t tensor, uint64_t row);

/* Where the step's gradient has one of the tensor's elements, and the reverse. */
uint64_t rt_place_in_gradient(const rt_step *step, uint64_t tensor, uint64_t element);
uint64_t rt_place_in_tensor(const rt_step *step, uint64_t tensor, uint64_t place);

void rt_release_sparse(rt_adam *optimizer);

#endif
