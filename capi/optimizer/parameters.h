#ifndef RT_PARAMETERS_H
#define RT_PARAMETERS_H

#include <stdatomic.h>

#include "capi/optimizer/shape.h"

/* A parameter as it was added, shared by its list and the optimizers made from that. */
typedef struct rt_shared_parameter {
    _Atomic uint64_t holders;
    rt_parameter parameter; /* without its shape and strides, which were the caller's memory */
    rt_shape shape;
    rt_axis axes[]; /* the shape's, followed by the name */
} rt_shared_parameter;

struct rt_parameter_list {
    rt_shared_parameter **items;
    uint64_t count, capacity;
};

rt_shared_parameter *rt_hold_parameter(rt_shared_parameter *shared);
void rt_drop_parameter(rt_shared_parameter *shared);

#endif
