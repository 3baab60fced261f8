/* The global L2 norm, for the step and the helpers alike. */
#ifndef RT_NORM_H
#define RT_NORM_H

#include "capi/queue.h"

/* Measures the gradients into rows [0, count), along with whatever else has been pushed for the
 * rows up to `row_count`, in one pass. `*norm` is that of the gradients times `scale`. */
rt_status rt_measure_norm(rt_queue *queue, const rt_array *gradients, uint64_t count, double scale,
                          rt_extent *rows, uint64_t row_count, double *norm);

/* Says why a norm is not finite: which element is bad, or that the sum is too large. */
rt_status rt_fail_at_norm(rt_queue *queue, const rt_array *gradients, const char *const *names,
                          uint64_t count, const rt_extent *rows);

static inline double rt_clip_scale(double norm, double maximum) {
    return norm > maximum ? maximum / norm : 1;
}

#endif
