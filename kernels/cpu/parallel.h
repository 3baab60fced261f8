/* The one place that uses threads. They are OpenMP's, so that they are shared with a framework in
 * the same process: a pool of our own would compete with its spinning workers. */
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
