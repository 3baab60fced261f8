/* State in the caller's own arrays. */
#ifndef RT_STATE_BIND_H
#define RT_STATE_BIND_H

#include "capi/rift.h"

/* Refuses unless every field that a step of the tensor needs is bound. */
rt_status rt_check_state_is_bound(const rt_adam *optimizer, uint64_t tensor);

#endif
