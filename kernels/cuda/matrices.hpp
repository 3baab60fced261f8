// The passes over matrices, for the host to launch.
#pragma once

#include <cuda_runtime.h>

#include "kernels/matrices/job.h"

cudaError_t rt_cuda_launch_matrix_job(rt_matrix_job job, cudaStream_t stream);
