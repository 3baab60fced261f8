/* A lock that a forked child never waits for in vain. */
#ifndef RT_TURN_H
#define RT_TURN_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "capi/rift.h"

typedef struct rt_turn {
    pthread_mutex_t mutex;
    _Atomic uint32_t callers;    /* the threads that hold the turn or wait for it */
    _Atomic uint32_t generation; /* of their process */
} rt_turn;

/* Whether its callers are threads of an ancestor, which will never give it back here. */
bool rt_turn_is_abandoned(const rt_turn *turn);

/* Refuses an abandoned turn. */
rt_status rt_turn_take(rt_turn *turn);
void rt_turn_give(rt_turn *turn);

#endif
