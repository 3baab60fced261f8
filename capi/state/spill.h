#ifndef RT_SPILL_H
#define RT_SPILL_H

#include "capi/queue.h"

/* As rt_spill_allocate and rt_spill_release, on a queue that is already open. */
rt_status rt_spill_open(rt_queue *queue, const char *place, uint64_t bytes, void **memory);
void rt_spill_close(rt_queue *queue, void *memory, uint64_t bytes);

#endif
