/* The polynomials of an iteration, and the rounds that they are taken in.
 *
 * Each step replaces X by P X, where P = a I + b R + c R R and R = X X'. A round of several steps
 * never forms the X's in between: it keeps R as P R P and multiplies the P's together, all of which
 * are small squares, and applies their product to X at its end. */
#ifndef RT_SCHEDULE_H
#define RT_SCHEDULE_H

#include "kernels/matrices/job.h"
#include "kernels/rules/muon_options.h"

typedef struct rt_scheduled_step {
    rt_polynomial polynomial;
    bool ends_round;
} rt_scheduled_step;

typedef struct rt_schedule {
    double first_factor; /* multiplies the normalised matrix */
    int step_count;
    bool has_long_rounds; /* of more than one step */
    rt_scheduled_step steps[RT_MUON_MOST_ITERATIONS];
} rt_schedule;

/* `options` are Muon's own, and `dtype` is that of the products. */
void rt_plan_schedule(const double *options, rt_dtype dtype, uint64_t short_side,
                      uint64_t long_side, rt_schedule *schedule);

#endif
