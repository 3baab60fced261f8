#ifndef RT_PARAMETERS_H
#define RT_PARAMETERS_H

#include <stdatomic.h>

#include "capi/rift.h"

/* A parameter as it was added, shared by its list and the optimizers made from that. */
typedef struct rt_shared_parameter {
    _Atomic uint64_t holders;
    rt_parameter parameter;
    char name[];
} rt_shared_parameter;

struct rt_parameter_list {
    rt_shared_parameter **items;
    uint64_t count, capacity;
};

rt_shared_parameter *rt_hold_parameter(rt_shared_parameter *shared);
void rt_drop_parameter(rt_shared_parameter *shared);

#endif
