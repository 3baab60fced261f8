/* Runs a batch. The GPU has no double, so spans that need it go to the CPU, in the same memory. */
#ifndef RT_METAL_BATCH_H
#define RT_METAL_BATCH_H

#include "kernels/metal/apple.h"

typedef struct rt_scratch {
    void *memory;
    uint64_t bytes;
} rt_scratch;

typedef struct rt_metal_context {
    void *cpu;
    rt_scratch cpu_spans, dispatches, findings;
    rt_buffer partials; /* also bound for each array that a span lacks */
} rt_metal_context;

rt_outcome rt_metal_run(rt_metal_context *context, rt_batch *batch);

#endif
