#include "kernels/cpu/isa.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static rt_isa chosen;

#define ISA(name)                                                                                  \
    ((rt_isa){#name, rt_run_tiles_##name, rt_run_loss_tiles_##name, rt_run_matrix_parts_##name,    \
              rt_run_reduction_tiles_##name})

static void offer(rt_isa isa, bool supported) {
    const char *forced = getenv("RIFT_ISA");
    if (supported && (!forced || !*forced || strcmp(forced, isa.name) == 0))
        chosen = isa;
}

static void choose(void) {
    offer(ISA(baseline), true);
#ifdef __x86_64__
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    offer(ISA(avx2), avx2);
    offer(ISA(avx512),
          avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"));
#endif
}

const rt_isa *rt_chosen_isa(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return chosen.name ? &chosen : NULL;
}
