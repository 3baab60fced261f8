/* Notices forks. A child has only the thread that forked, so it must not wait for anything that
 * another thread of its parent held or served: a lock, a pool of workers, a GPU driver. */
#ifndef RT_FORKS_H
#define RT_FORKS_H

#include <stdbool.h>
#include <stdint.h>

/* 0 in a process that was started by exec. In a forked child, one more than in its parent. */
uint32_t rt_fork_generation(void);

static inline bool rt_is_forked_child(void) { return rt_fork_generation() > 0; }

#endif
