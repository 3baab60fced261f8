#include "kernels/cpu/isa.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static rt_isa chosen;

#define ISA(name)                                                                                  \
    ((rt_isa){#name, rt_run_tiles_##name, rt_run_loss_tiles_##name, rt_run_matrix_parts_##name,    \
              rt_run_reduction_tiles_##name})

#define SUPPORTS __builtin_cpu_supports

static void offer(rt_isa isa, bool supported) {
    const char *forced = getenv("RIFT_ISA");
    if (supported && (!forced || !*forced || strcmp(forced, isa.name) == 0))
        chosen = isa;
}

static void choose(void) {
    offer(ISA(baseline), true);
#ifdef RT_HAS_AVX2
    offer(ISA(avx2), SUPPORTS("avx2") && SUPPORTS("fma"));
#endif
#ifdef RT_HAS_AVX512
    offer(ISA(avx512), SUPPORTS("avx2") && SUPPORTS("fma") && SUPPORTS("avx512f") &&
                           SUPPORTS("avx512vl") && SUPPORTS("avx512dq") && SUPPORTS("avx512bw"));
#endif
}

const rt_isa *rt_chosen_isa(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return chosen.name ? &chosen : NULL;
}
