// The kernels, for the host to launch.
#pragma once

#include <cuda_runtime.h>

#include "kernels/step/ledger.h"

constexpr unsigned rt_cuda_block_threads = 256;

// Takes one block per tile.
using rt_cuda_kernel = void (*)(rt_batch);

rt_cuda_kernel rt_cuda_measure_kernel();
rt_cuda_kernel rt_cuda_formula_kernel(rt_task task, rt_formula formula);

// Runs one rt_reduction_stage of a rule that reduces.
using rt_cuda_staged_kernel = void (*)(rt_batch, int stage);

rt_cuda_staged_kernel rt_cuda_reduction_kernel(rt_task task, rt_formula formula);

cudaError_t rt_cuda_deliver(rt_parcel *parcel, cudaStream_t stream);
cudaError_t rt_cuda_post(rt_posting *posting, cudaStream_t stream);
cudaError_t rt_cuda_send_clerk(rt_errand *errand, cudaStream_t stream);
