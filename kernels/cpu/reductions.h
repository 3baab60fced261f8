/* Runs a batch of a rule that looks at whole tensors on the CPU. */
#ifndef RT_CPU_REDUCTIONS_H
#define RT_CPU_REDUCTIONS_H

#include "kernels/reductions/job.h"

/* Threads share the tiles of a tensor of this size, and take smaller tensors whole. */
enum { RT_CPU_LEAST_SIZE_IN_TURN = 1 << 18 };

/* One stage of one tensor, whose tiles are numbered from 0. */
typedef struct rt_stage_job {
    const rt_batch *batch;
    uint64_t tensor;
    int stage;
} rt_stage_job;

void rt_cpu_run_reductions(const rt_batch *batch);

#endif
