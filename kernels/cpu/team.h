/* Where threads come from. OpenMP's are preferred, since a framework in the same process shares
 * them: a pool of our own would compete with its spinning workers. */
#ifndef RT_TEAM_H
#define RT_TEAM_H

#include <stdint.h>

typedef void rt_team_function(void *shared);

/* Calls `run` on up to `size` threads at once, and returns when all have finished. The team may be
 * as small as the calling thread alone, so the calls have to share out the work themselves. */
void rt_team_run(rt_team_function *run, void *shared, int32_t size);

int32_t rt_team_default_size(void);

/* "openmp", "libdispatch" or "pthreads". */
const char *rt_team_source(void);

#endif
