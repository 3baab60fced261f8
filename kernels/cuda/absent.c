/* Stands in for the CUDA backend in a build without it. */
#include "kernels/backend.h"

const rt_backend_table rt_cuda_backend = {0};
