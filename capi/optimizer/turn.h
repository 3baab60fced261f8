/* A lock that is safe across fork. If another thread held it at the fork, the child gets an error
 * where a plain mutex would hang. The thread that holds it may take it again, from within one of
 * the caller's matrix products. */
#ifndef RT_TURN_H
#define RT_TURN_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "capi/rift.h"

typedef struct rt_turn {
    pthread_mutex_t mutex;
    _Atomic uint32_t callers;    /* the threads that hold the turn or wait for it */
    _Atomic uint32_t generation; /* rt_fork_generation() in those threads' process */
    uint32_t depth;              /* how many times its holder has taken it */
} rt_turn;

void rt_turn_init(rt_turn *turn);

/* Whether threads of a parent process held or awaited it at a fork. They do not exist here. */
bool rt_turn_is_abandoned(const rt_turn *turn);

/* Refuses an abandoned turn. */
rt_status rt_turn_take(rt_turn *turn);

/* Refuses if the calling thread, which holds the turn, has taken it more than once. */
rt_status rt_turn_check_outermost(const rt_turn *turn);

void rt_turn_give(rt_turn *turn);

#endif
