#include "capi/optimizer/turn.h"

#include "capi/error.h"

/* The forks between the process that loaded the library and this one. */
static uint32_t generation;

static void count_fork(void) { generation++; }

__attribute__((constructor)) static void watch_for_fork(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

/* A caller writes the two fields in the opposite order, so one of this process never looks lost. */
bool rt_turn_is_abandoned(const rt_turn *turn) {
    return turn->callers > 0 && turn->generation != generation;
}

rt_status rt_turn_take(rt_turn *turn) {
    if (rt_turn_is_abandoned(turn))
        return RT_REFUSE("another thread was using the optimizer when this process was forked");
    atomic_store_explicit(&turn->generation, generation, memory_order_relaxed);
    turn->callers++;
    pthread_mutex_lock(&turn->mutex);
    return RT_OK;
}

void rt_turn_give(rt_turn *turn) {
    pthread_mutex_unlock(&turn->mutex);
    turn->callers--;
}
