#include "kernels/backend.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernels/cpu/isa.h"
#include "kernels/cpu/loss.h"
#include "kernels/cpu/reductions.h"

/* Less work than this does not pay for waking a thread. */
enum { ELEMENTS_PER_THREAD = 1 << 16, COPIED_BYTES_PER_THREAD = 1 << 19 };

typedef struct scratch {
    rt_finding *findings;
    uint64_t capacity;
} scratch;

static const rt_outcome done = {RT_OK, NULL};
static const rt_outcome no_memory = {RT_ERROR_OUT_OF_MEMORY, "out of memory"};

static rt_outcome probe(void) {
    if (rt_chosen_isa())
        return done;
    return (rt_outcome){RT_ERROR_BACKEND_UNAVAILABLE,
                        "RIFT_ISA must be baseline, avx2 or avx512, and one that this CPU has"};
}

static rt_outcome open_context(int32_t device, void **context) {
    if (device != 0)
        return (rt_outcome){RT_ERROR_INVALID_ARGUMENT, "the device index must be 0"};
    *context = calloc(1, sizeof(scratch));
    return *context ? done : no_memory;
}

static void close_context(void *context) {
    free(((scratch *)context)->findings);
    free(context);
}

static void set_stream(void *context, void *stream) { (void)context, (void)stream; }

static rt_outcome stream_wait(void *context, void *other) {
    (void)context, (void)other;
    return done;
}

static rt_outcome finish(void *context) {
    (void)context;
    return done;
}

/* Fewer page faults in the first step, and fewer TLB misses in every one. */
void rt_cpu_advise_huge_pages(char *memory, uint64_t bytes) {
#ifdef MADV_HUGEPAGE
    const uint64_t huge = 2 << 20, head = -(uintptr_t)memory % huge;
    if (bytes >= head + huge)
        madvise(memory + head, (bytes - head) / huge * huge, MADV_HUGEPAGE);
#else
    (void)memory, (void)bytes;
#endif
}

static rt_outcome allocate(void *context, rt_residence where, uint64_t bytes, void **memory) {
    (void)context, (void)where;
    *memory = calloc(1, bytes);
    if (!*memory)
        return no_memory;
    rt_cpu_advise_huge_pages(*memory, bytes);
    return done;
}

static void release(void *context, rt_residence where, void *memory) {
    (void)context, (void)where;
    free(memory);
}

static rt_residence residence_of(void *context, const void *memory) {
    (void)context, (void)memory;
    return RT_ON_DEVICE;
}

typedef struct transfer {
    char *to;
    const char *from;
} transfer;

static void copy_range(const void *work, uint64_t begin, uint64_t end) {
    const transfer *ends = work;
    memmove(ends->to + begin, ends->from + begin, end - begin);
}

static rt_outcome copy(void *context, void *to, const void *from, uint64_t bytes) {
    (void)context;
    const uintptr_t a = (uintptr_t)to, b = (uintptr_t)from;
    const bool overlap = (a < b ? b - a : a - b) < bytes;
    rt_parallel_for(copy_range, &(transfer){to, from}, bytes,
                    overlap ? 1 : bytes / COPIED_BYTES_PER_THREAD);
    return done;
}

static rt_outcome run(void *context, rt_batch *batch) {
    scratch *held = context;
    if (batch->task != RT_TASK_APPLY && held->capacity < batch->tile_count) {
        rt_finding *larger = realloc(held->findings, batch->tile_count * sizeof *larger);
        if (!larger)
            return no_memory;
        *held = (scratch){larger, batch->tile_count};
    }
    batch->findings = held->findings;
    if (batch->reductions)
        rt_cpu_run_reductions(batch);
    else
        rt_parallel_for(rt_chosen_isa()->run_tiles, batch, batch->tile_count,
                        batch->element_count / ELEMENTS_PER_THREAD);
    return done;
}

static rt_outcome run_matrices(void *context, const rt_matrix_job *job) {
    (void)context;
    rt_parallel_for(rt_chosen_isa()->run_matrix_parts, job, job->count * rt_parts_per_matrix(job),
                    job->count * job->size / ELEMENTS_PER_THREAD);
    return done;
}

const rt_backend_table rt_cpu_backend = {
    .probe = probe,
    .apply_tile_size = 1 << 16,
    .least_finding_tile_size = 1 << 16,
    .lines_side_by_side = 256,
    .least_size_in_turn = RT_CPU_LEAST_SIZE_IN_TURN,
    .open = open_context,
    .close = close_context,
    .set_stream = set_stream,
    .stream_wait = stream_wait,
    .finish = finish,
    .allocate = allocate,
    .release = release,
    .residence_of = residence_of,
    .copy = copy,
    .run = run,
    .run_loss = rt_cpu_run_loss,
    .run_matrices = run_matrices,
};
