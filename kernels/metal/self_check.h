#ifndef RT_METAL_SELF_CHECK_H
#define RT_METAL_SELF_CHECK_H

#include "kernels/metal/batch.h"

/* Runs small steps of every rule and format on both the GPU and the CPU, and fails if they differ.
 * The shaders are compiled on the user's machine, by a compiler that no test may have met. */
rt_outcome rt_metal_self_check(rt_metal_context *context);

#endif
