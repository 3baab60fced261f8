/* The global gradient norm, for the step and the helpers alike. */
#ifndef RT_NORM_H
#define RT_NORM_H

#include "capi/queue.h"
#include "kernels/step/squares.h"

/* Measures the gradients into rows [0, count), along with whatever else has been pushed for the
 * rows up to `row_count`, in one pass. */
rt_status rt_measure_squares(rt_queue *queue, const rt_array *gradients, uint64_t count,
                             rt_extent *rows, uint64_t row_count);

/* Says why a norm is not finite: which element is bad, or that the sum is too large. */
rt_status rt_fail_at_norm(rt_queue *queue, const rt_array *gradients, const char *const *names,
                          uint64_t count, const rt_extent *rows);

#endif
