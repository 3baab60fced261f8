/* What the host and the shaders agree on. A dispatch covers one span, or one part of a long one. */
#ifndef RT_METAL_ARGUMENTS_H
#define RT_METAL_ARGUMENTS_H

#include "kernels/batch.h"

enum {
    RT_SIMD_WIDTH = 32,
    RT_SIMD_GROUPS = 8, /* per threadgroup */
    /* A SIMD group applies a formula to RT_BLOCK_SIZE elements, and measures this many. */
    RT_PARTIAL_SIZE = 2048,
    RT_PARTIAL_LOW_BITS = 27
};

/* rt_constants, rounded. */
typedef struct rt_metal_constants {
#define RT_DECLARE(name) float name;
    RT_FOR_EACH_CONSTANT(RT_DECLARE)
#undef RT_DECLARE
    float own[RT_OWN_CONSTANT_LIMIT];
    float root_headroom;
} rt_metal_constants;

/* Buffer 0 of both kernels. The span's arrays follow it: the elements of each operand, and then the
 * extras of each. */
typedef struct rt_metal_arguments {
    rt_metal_constants constants;
    uint32_t size, formula, uses, measurement, random_key, random_offset;
    uint32_t formats[RT_OPERAND_COUNT];
} rt_metal_arguments;

/* What a SIMD group measured. The sum of squares is
 * (high * 2^RT_PARTIAL_LOW_BITS + low) * 2^exponent. */
typedef struct rt_metal_partial {
    int32_t largest; /* the bits of a float32 */
    int32_t exponent;
    uint32_t high, low;
} rt_metal_partial;

#endif
