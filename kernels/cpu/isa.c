#include "kernels/cpu/isa.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static rt_isa chosen;

static void offer(const char *name, rt_range_function *run_tiles, bool supported) {
    const char *forced = getenv("RIFT_ISA");
    if (supported && (!forced || !*forced || strcmp(forced, name) == 0))
        chosen = (rt_isa){name, run_tiles};
}

static void choose(void) {
    offer("baseline", rt_run_tiles_baseline, true);
#ifdef __x86_64__
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    offer("avx2", rt_run_tiles_avx2, avx2);
    offer("avx512", rt_run_tiles_avx512,
          avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"));
#endif
}

const rt_isa *rt_chosen_isa(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return chosen.name ? &chosen : NULL;
}
