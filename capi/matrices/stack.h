/* An array of any shape and memory order, seen as a stack of equal matrices.
 *
 * Orthogonalising commutes with transposing a matrix, and with reordering its rows or its columns.
 * So a matrix is multiplied as it lies in memory, whatever the order of the caller's axes. */
#ifndef RT_STACK_H
#define RT_STACK_H

#include "capi/arrays.h"
#include "capi/optimizer/shape.h"
#include "kernels/matrices/job.h"

typedef struct rt_stack {
    rt_array array;
    uint64_t index;        /* in the caller's list */
    const double *options; /* Muon's own, for its group */
    uint64_t count;
    uint64_t rows, columns; /* of each matrix as it is multiplied, row after row */
    rt_placement placement;
    double rate_factor; /* the adjustment of the learning rate for its shape */
} rt_stack;

/* Refuses a shape with fewer than two axes. */
rt_status rt_check_has_matrices(rt_shape shape, rt_label label);

/* For a shape that has matrices, and an array that is not empty. */
rt_stack rt_stack_of(rt_array array, rt_shape shape, const double *group_options, uint64_t index);

/* Whether their matrices can be multiplied in one batch. */
bool rt_batch_together(const rt_stack *a, const rt_stack *b);

/* Puts those that batch together next to each other. */
void rt_sort_stacks(rt_stack *stacks, uint64_t count);

#endif
