// The losses' kernels, for the host to launch.
#pragma once

#include <cuda_runtime.h>

#include "kernels/losses/job.h"

// The room that a job's `tallies` and `partials` must have.
constexpr uint64_t rt_cuda_most_loss_tiles = 2048, rt_cuda_most_loss_parts = 512;

// Device memory for them, which is the caller's or a context's.
struct rt_cuda_loss_scratch {
    rt_partial partials[rt_cuda_most_loss_parts];
    rt_loss_tally tallies[rt_cuda_most_loss_tiles];

    void lend_to(rt_loss_job &job) {
        job.partials = partials;
        job.tallies = job.total.data ? tallies : nullptr;
    }
};

static_assert(sizeof(rt_cuda_loss_scratch) <= RT_JOB_SCRATCH_BYTES);

inline bool rt_cuda_needs_scratch(const rt_loss_job &job) {
    return job.total.data || !rt_is_elementwise(job.formula);
}

// Plans the job's tiles, and queues its kernels.
cudaError_t rt_cuda_launch_loss(rt_loss_job &job, cudaStream_t stream);
