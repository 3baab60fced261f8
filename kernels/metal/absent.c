/* Stands in for the Metal backend in a build without it. */
#include "kernels/backend.h"

const rt_backend_table rt_metal_backend = {0};
