#include "capi/optimizer/turn.h"

#include "capi/error.h"
#include "kernels/forks.h"

void rt_turn_init(rt_turn *turn) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&turn->mutex, &kind);
    pthread_mutexattr_destroy(&kind);
}

/* rt_turn_take writes `generation` before `callers`, and this reads them the other way round. So a
 * turn that a thread of this process is just taking is never mistaken for an abandoned one. */
bool rt_turn_is_abandoned(const rt_turn *turn) {
    return turn->callers > 0 && turn->generation != rt_fork_generation();
}

rt_status rt_turn_take(rt_turn *turn) {
    if (rt_turn_is_abandoned(turn))
        return RT_REFUSE("another thread was using the optimizer when this process was forked");
    atomic_store_explicit(&turn->generation, rt_fork_generation(), memory_order_relaxed);
    turn->callers++;
    pthread_mutex_lock(&turn->mutex);
    turn->depth++;
    return RT_OK;
}

rt_status rt_turn_check_outermost(const rt_turn *turn) {
    if (turn->depth > 1)
        return RT_REFUSE("the optimizer is in the middle of a step, and can only be read");
    return RT_OK;
}

void rt_turn_give(rt_turn *turn) {
    turn->depth--;
    pthread_mutex_unlock(&turn->mutex);
    turn->callers--;
}
