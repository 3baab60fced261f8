/* The Newton-Schulz iteration on one batch of matrices, as the caller's products. */
#ifndef RT_ITERATION_H
#define RT_ITERATION_H

#include "capi/matrices/schedule.h"
#include "capi/multiplier.h"

/* The arrays lie in the workspace. Each has `count` matrices, one after another. The iteration
 * swaps them about, so `x` has the input before it and the result after. */
typedef struct rt_iteration {
    const rt_multiplier *multiplier;
    rt_queue *queue;
    rt_dtype dtype;
    uint64_t count, rows, columns;
    char *x, *next_x;
    /* Square matrices of the shorter side. Only a round of several steps needs `accumulated`. */
    char *gram, *spare, *polynomial, *accumulated;
} rt_iteration;

/* The width of the panels in which a symmetric product is taken; `side` if it is taken whole. */
uint64_t rt_panel_width(const rt_multiplier *multiplier, uint64_t side);

rt_status rt_iterate(rt_iteration *iteration, const rt_schedule *schedule);

#endif
