/* The shapes of parameters, for the rules that work on rows, columns or whole matrices. */
#ifndef RT_SHAPE_H
#define RT_SHAPE_H

#include "capi/rift.h"

/* The stride is in elements, and is 0 where it does not matter: along an axis of length 1, and in
 * an empty array. */
typedef struct rt_axis {
    uint64_t length, stride;
} rt_axis;

/* The axes are in the caller's order, whatever their order in memory. There is at least one: a
 * parameter that was added without a shape is a vector. */
typedef struct rt_shape {
    uint64_t rank;
    const rt_axis *axes;
} rt_shape;

/* Checks the shape of a parameter that is being added, and gives its rank and its axes. */
rt_status rt_read_shape(const rt_parameter *parameter, rt_axis axes[RT_MOST_AXES], uint64_t *rank);

#endif
