/* A step that the GPU decides, as the launches that the host queues. */
#ifndef RT_QUEUED_H
#define RT_QUEUED_H

#include "capi/optimizer/optimizer.h"

/* `request` has been through rt_read_struct, so it has every field of this version. */
rt_status rt_queue_step(rt_adam *optimizer, const rt_queued_step *request);

/* Has the device forget its bounds on the state. */
rt_status rt_queue_forgetting(rt_adam *optimizer);

#endif
