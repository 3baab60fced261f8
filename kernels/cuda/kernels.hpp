// The kernels, for the host to launch with one block per tile.
#pragma once

#include "kernels/batch.h"

constexpr unsigned rt_cuda_block_threads = 256;

using rt_cuda_kernel = void (*)(rt_batch);

rt_cuda_kernel rt_cuda_measure_kernel();
rt_cuda_kernel rt_cuda_formula_kernel(rt_task task, rt_formula formula);
