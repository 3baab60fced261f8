/* The one place that shares work among threads. team.h says where those come from. */
#ifndef RT_PARALLEL_H
#define RT_PARALLEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef void rt_range_function(const void *work, uint64_t begin, uint64_t end);

/* Covers [0, count) with calls of `run`, on up to `useful_threads` threads. */
void rt_parallel_for(rt_range_function *run, const void *work, uint64_t count,
                     uint64_t useful_threads);

void rt_parallel_set_threads(int32_t count);
int32_t rt_parallel_threads(void);

#ifdef __cplusplus
}
#endif
#endif
