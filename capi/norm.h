/* The global L2 norm, for the step and the helpers alike. */
#ifndef RT_NORM_H
#define RT_NORM_H

#include "capi/queue.h"

/* Measures the gradients into rows [0, count), along with whatever else has been pushed for the
 * rows up to `row_count`, in one pass. Their elements were multiplied by 2^`*shift` for squaring.
 */
rt_status rt_measure_squares(rt_queue *queue, const rt_array *gradients, uint64_t count,
                             rt_extent *rows, uint64_t row_count, int *shift);

/* The norm of these rows' gradients times `scale`. */
double rt_norm_of(const rt_extent *rows, uint64_t count, int shift, double scale);

/* The norm of each gradient times `scale`, from the rows and the shift of rt_measure_squares. A
 * gradient is read again, into `scratch`, only if float64 cannot hold its squares at that shift. */
rt_status rt_norm_of_each(rt_queue *queue, const rt_array *gradients, uint64_t count,
                          const rt_extent *rows, int shift, double scale, rt_extent *scratch,
                          double *norms);

/* A squared norm as three sums, in ranges of magnitude, which can be added up across participants
 * with no overflow or underflow. */
void rt_add_squared_norm(double norm, double *sums);
double rt_norm_of_sums(const double *sums);

/* The sums also carry one flag, which any participant can raise for all, and which leaves the norm
 * as it is. A norm above 2^400 hides it, from all participants alike. */
void rt_raise_flag_in_sums(double *sums);
bool rt_sums_have_flag(const double *sums);

/* Says why a norm is not finite: which element is bad, or that the sum is too large. */
rt_status rt_fail_at_norm(rt_queue *queue, const rt_array *gradients, const char *const *names,
                          uint64_t count, const rt_extent *rows);

static inline double rt_clip_scale(double norm, double maximum) {
    return norm > maximum ? maximum / norm : 1;
}

#endif
