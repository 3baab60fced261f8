/* Takes one tensor at a time through all its stages, so that the later ones find it in the cache.
 */
#include "kernels/cpu/reductions.h"

#include <stdbool.h>

#include "kernels/cpu/isa.h"

enum { ELEMENTS_PER_THREAD = 1 << 15 };

static bool is_shared(const rt_span *span) { return span->size >= RT_CPU_LEAST_SIZE_IN_TURN; }

static void run_stages(const rt_batch *batch, uint64_t tensor, uint64_t useful_threads) {
    for (int stage = 0; stage < RT_REDUCTION_STAGES; stage++) {
        const uint64_t tiles = batch->reductions[tensor].tile_count[stage];
        if (tiles > 0)
            rt_parallel_for(rt_chosen_isa()->run_reduction_tiles,
                            &(rt_stage_job){batch, tensor, stage}, tiles,
                            tiles < useful_threads ? tiles : useful_threads);
    }
}

static void run_small_tensors(const void *work, uint64_t begin, uint64_t end) {
    const rt_batch *batch = work;
    for (uint64_t tensor = begin; tensor < end; tensor++)
        if (!is_shared(&batch->spans[tensor]))
            run_stages(batch, tensor, 1);
}

void rt_cpu_run_reductions(const rt_batch *batch) {
    uint64_t small_elements = 0;
    for (uint64_t tensor = 0; tensor < batch->span_count; tensor++) {
        const rt_span *span = &batch->spans[tensor];
        if (is_shared(span))
            run_stages(batch, tensor, span->size / ELEMENTS_PER_THREAD);
        else
            small_elements += span->size;
    }
    rt_parallel_for(run_small_tensors, batch, batch->span_count,
                    small_elements / ELEMENTS_PER_THREAD);
}
