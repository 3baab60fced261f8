/* The work that a backend is given: one task over a list of spans. A span is a range of elements,
 * with one array for each operand. Spans are cut into tiles, and a CPU thread or a GPU block works
 * on one tile at a time. */
#ifndef RT_BATCH_H
#define RT_BATCH_H

#include <math.h>
#include <stdint.h>

#include "capi/rift.h"
#include "kernels/constants.h"

enum { RT_SLOT_LIMIT = 3 };

/* The arrays that a formula works on, element by element. */
enum { RT_VALUE, RT_GRADIENT, RT_SLOT, RT_OPERAND_COUNT = RT_SLOT + RT_SLOT_LIMIT };

/* The bits of a span's `uses`. The value is always written, and so is each slot that is used. */
enum {
    RT_READS_VALUE = 1 << RT_VALUE,
    RT_READS_GRADIENT = 1 << RT_GRADIENT,
    RT_USES_SLOT_0 = 1 << RT_SLOT,
    RT_USES_SLOT_1 = 2 << RT_SLOT,
    RT_USES_SLOT_2 = 4 << RT_SLOT,
    RT_CLEARS_GRADIENT = 1 << RT_OPERAND_COUNT,
    RT_KEEPS_AVERAGE = 2 << RT_OPERAND_COUNT, /* the new values advance the span's `average` */
    /* The last slot in use is an input, and its format need not be that of the others. */
    RT_ONLY_READS_LAST_SLOT = 4 << RT_OPERAND_COUNT
};

/* What a measurement of the value operand finds besides the largest magnitude. */
typedef enum rt_measurement {
    RT_MEASURE_LARGEST,
    RT_MEASURE_SQUARES,    /* also the sum of squares, shifted as kernels/step/squares.h says */
    RT_MEASURE_NONNEGATIVE /* a negative element counts as NaN */
} rt_measurement;

/* How an operand is stored: an rt_dtype, where the 8-bit ones mean blocks with scales, or one of
 * these. */
typedef uint8_t rt_format;
enum {
    RT_FORMAT_STOCHASTIC_BFLOAT16 = RT_INT16 + 1,
    RT_FORMAT_BFLOAT16_AND_INT16, /* with a remainder of that type */
    RT_FORMAT_BFLOAT16_AND_INT8,
    RT_FORMAT_FLOAT16_AND_INT16,
    RT_FORMAT_FLOAT16_AND_INT8
};

typedef struct rt_span {
    void *operands[RT_OPERAND_COUNT]; /* to measure blocks, give their scales here */
    void *extras[RT_OPERAND_COUNT];   /* remainders or scales */
    void *average;                    /* float64 for float64 values, and else float32 */
    uint64_t size;                    /* never 0 */
    uint64_t tile_size;
    uint64_t first_tile;    /* tiles are numbered through the whole batch */
    uint32_t row;           /* the index of its constants, and of the total for its findings */
    uint32_t random_offset; /* the first element's place in the sequence of random bits */
    rt_format formats[RT_OPERAND_COUNT];
    uint8_t uses;
    uint8_t measurement;
    uint8_t exact; /* compute in double and keep subnormals, whatever the formats */
    /* Set only by a GPU's clerk: do nothing, except to clear the gradient if `uses` says so. */
    uint8_t is_idle;
} rt_span;

typedef enum rt_task {
    RT_TASK_MEASURE,
    RT_TASK_REHEARSE, /* run the formula, write nothing, and look for results that do not fit */
    RT_TASK_APPLY,
    RT_TASK_COUNT
} rt_task;

/* One of these, or RT_FORMULA_FIRST_RULE plus a place in kernels/rules/registry.hpp. */
typedef uint32_t rt_formula;
enum {
    RT_FORMULA_BLEND,
    RT_FORMULA_CLAMP,
    RT_FORMULA_COPY_SQUARES,
    RT_FORMULA_MOMENT_RATIO,
    RT_FORMULA_LOOK_AHEAD,
    RT_FORMULA_FIRST_RULE
};

/* The own constants of the first two. */
enum { RT_BLEND_KEEP, RT_BLEND_GAIN };
enum { RT_CLAMP_LIMIT };

typedef struct rt_extent {
    double largest; /* NaN if any element is */
    double sum_of_squares;
} rt_extent;

#define RT_NO_MISFIT UINT64_MAX

/* What one tile found. The host combines them in order, so no result depends on scheduling.
 * Aligned so that a GPU sends one to the host in a single write. */
typedef union __attribute__((aligned(16))) rt_finding {
    rt_extent extent;
    struct {
        double largest_value;
        uint64_t misfit; /* the least of: element within the span * RT_OPERAND_COUNT + operand */
    } rehearsal;
} rt_finding;

typedef struct rt_batch {
    rt_task task;
    rt_formula formula;
    const rt_span *spans;
    uint64_t span_count;
    uint64_t tile_count;
    uint64_t element_count;
    const rt_constants *constants;
    uint64_t constants_count;
    const struct rt_tensor_job *reductions; /* NULL, or one per span: see reductions/job.h */
    rt_finding *findings; /* one per tile, in the backend's memory; not for RT_TASK_APPLY */
} rt_batch;

#ifdef __CUDACC__
#define RT_EVERYWHERE static inline __host__ __device__
#else
#define RT_EVERYWHERE static inline
#endif

RT_EVERYWHERE uint64_t rt_divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

RT_EVERYWHERE uint64_t rt_tile_count(const rt_span *span) {
    return span->size <= span->tile_size ? 1 : (span->size - 1) / span->tile_size + 1;
}

/* The bytes in one element of an rt_dtype or an rt_format. */
RT_EVERYWHERE uint64_t rt_dtype_size(int32_t format) {
    switch (format) {
    case RT_FLOAT32: return 4;
    case RT_FLOAT64:
    case RT_INT64: return 8;
    case RT_INT8:
    case RT_UINT8: return 1;
    default: return 2;
    }
}

/* The least magnitude that does not fit. Compact state saturates just short of float32's. */
RT_EVERYWHERE double rt_overflow_threshold(int32_t format) {
    switch (format) {
    case RT_FLOAT64: return INFINITY;
    case RT_FLOAT16:
    case RT_FORMAT_FLOAT16_AND_INT16:
    case RT_FORMAT_FLOAT16_AND_INT8: return 65520;
    case RT_BFLOAT16:
    case RT_FORMAT_BFLOAT16_AND_INT16:
    case RT_FORMAT_BFLOAT16_AND_INT8: return 0x1.ffp127;
    default: return 0x1.ffffffp127;
    }
}

#endif
