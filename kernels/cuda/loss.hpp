// The losses' kernels, for the host to launch.
#pragma once

#include <cuda_runtime.h>

#include "kernels/losses/job.h"

// The room that a job's `tallies` and `partials` must have.
constexpr uint64_t rt_cuda_most_loss_tiles = 2048;

// A context's device memory for them.
struct rt_cuda_loss_scratch {
    rt_partial partials[rt_cuda_most_loss_tiles];
    rt_loss_tally tallies[rt_cuda_most_loss_tiles];
};

// Plans the job's tiles, and queues its kernels.
cudaError_t rt_cuda_launch_loss(rt_loss_job &job, cudaStream_t stream);
