/* The passes that a backend makes over matrices, between the caller's products. A job covers
 * `count` matrices of one size. Each is cut into parts, and a CPU thread or a GPU block takes one
 * part at a time. No job waits for the device. */
#ifndef RT_MATRIX_JOB_H
#define RT_MATRIX_JOB_H

#include <stdbool.h>

#include "kernels/batch.h"

typedef enum rt_matrix_pass {
    RT_PASS_MEASURE,    /* squares = the sums of squares of each part of `held` */
    RT_PASS_NORMALIZE,  /* work = factor * held / max(its norm, epsilon) */
    RT_PASS_RETURN,     /* held = factor * work */
    RT_PASS_POLYNOMIAL, /* work = a * identity + b * gram + c * gram_squared */
    RT_PASS_MIRROR      /* fills the top right of `work` from its bottom left */
} rt_matrix_pass;

/* Turns an index into an offset, as if it counted through an array of this shape. The innermost
 * axis comes last. */
enum { RT_WALK_AXES = 3 };
typedef struct rt_walk {
    uint64_t rank, lengths[RT_WALK_AXES], strides[RT_WALK_AXES];
} rt_walk;

/* Where matrices lie in an array: element e of matrix i is at matrices(i) + elements(e). */
typedef struct rt_placement {
    rt_walk matrices, elements;
} rt_placement;

/* A sum of squares. `small` and `large` are for float64, whose squares may be out of range: they
 * are the same sum, of the elements scaled up and scaled down. */
typedef struct rt_squares {
    double small, plain, large;
} rt_squares;

typedef struct rt_polynomial {
    double a, b, c;
} rt_polynomial;

typedef struct rt_matrix_job {
    rt_matrix_pass pass;
    uint64_t count, size;
    void *work; /* the matrices, one after another, in the type that they are multiplied in */
    rt_dtype work_type;

    /* For the first three passes. The job's matrices begin at number `first` of those in `held`. */
    void *held;
    rt_dtype held_type; /* bfloat16 or float64 */
    uint64_t first;
    rt_placement placement;
    rt_squares *squares; /* one per part */
    double factor, epsilon;

    /* For the last two, whose matrices are square. */
    uint64_t side;
    const void *gram, *gram_squared;
    rt_polynomial polynomial;
    uint64_t panel; /* each run of so many columns has been computed from its diagonal block down */
} rt_matrix_job;

/* A part of RT_PASS_MIRROR is this many rows. Panels are a multiple of it. */
enum { RT_MIRRORED_ROWS = 32 };

/* The parts fix the order in which a norm is summed, so they depend only on the size. */
RT_EVERYWHERE uint64_t rt_matrix_part_size(uint64_t size) {
    const uint64_t unit = 16384, most_parts = 1024;
    return ((size - 1) / (unit * most_parts) + 1) * unit;
}

RT_EVERYWHERE uint64_t rt_matrix_part_count(uint64_t size) {
    return (size - 1) / rt_matrix_part_size(size) + 1;
}

RT_EVERYWHERE uint64_t rt_parts_per_matrix(const rt_matrix_job *job) {
    return job->pass == RT_PASS_MIRROR ? (job->side - 1) / RT_MIRRORED_ROWS + 1
                                       : rt_matrix_part_count(job->size);
}

/* Whether each matrix lies whole in memory, in the order in which it is multiplied. */
RT_EVERYWHERE bool rt_is_plain(const rt_placement *placement) {
    const rt_walk *walk = &placement->elements;
    return walk->rank == 0 || (walk->rank == 1 && walk->strides[0] == 1);
}

#endif
