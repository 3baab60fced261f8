/* The work of a rule that looks at whole tensors: one that rescales each tensor's move by its root
 * mean squares, and may keep a matrix's second moment as the means of its rows and columns.
 *
 * A batch of such a rule has one span per tensor, and an rt_tensor_job beside each span. It runs in
 * stages, each cut into tiles. A tile reads only what earlier stages wrote, and the cuts depend on
 * shapes alone, so no result depends on the threads. Every sum is in double. */
#ifndef RT_REDUCTION_JOB_H
#define RT_REDUCTION_JOB_H

#include <stdbool.h>

#include "kernels/batch.h"

/* The first three have no tiles for a tensor that is not factored. */
typedef enum rt_reduction_stage {
    RT_SUM_LINES,    /* sums the gradient's squares along rows and columns; advances the factors */
    RT_JOIN_PARTS,   /* advances the factors of lines that were summed in several parts */
    RT_AVERAGE_ROWS, /* takes the mean of each matrix's row factor */
    RT_SUM_TENSOR,   /* runs the formula without writing, and sums squares over each tile */
    RT_RESCALE,      /* makes the tensor's own constants from those sums */
    RT_RUN_FORMULA,  /* applies or rehearses the formula with them, over the span's own tiles */
    RT_REDUCTION_STAGES
} rt_reduction_stage;

/* The lines along one axis of an array. Element k of line i is at
 *     (i / stride * length + k) * stride + i % stride
 * so lines are numbered in the order of memory, whatever the order of the axes. A tile takes
 * `tile_lines` lines, and one part of `part_length` elements of each. */
typedef struct rt_lines {
    uint64_t count, length, stride;
    uint64_t tile_lines, part_length, parts;
    double *partial_sums; /* if there are several parts: `count` for each */
    void *results;        /* one per line, in the type of the state */
} rt_lines;

/* The rows and columns are the gradient's. The matrices are lines of the row factor. */
enum { RT_ROWS, RT_COLUMNS, RT_MATRICES, RT_LINE_KINDS };

/* The slots of a factored rule. A tensor has either the first or the other two. */
enum { RT_UNFACTORED_SLOT, RT_FIRST_FACTOR_SLOT };

typedef struct rt_square_sums {
    double value, direction;
} rt_square_sums;

typedef struct rt_tensor_job {
    /* The count of each is 0 unless the tensor is factored. The old factors are the span's slots.
     * The new ones replace them, except in a rehearsal. */
    rt_lines lines[RT_LINE_KINDS];
    /* If set, a tile of RT_SUM_LINES is a block of one matrix: a part of its rows crossed with a
     * part of its columns. One read then sums both, and `tile_lines` means nothing. */
    bool has_blocks;
    uint64_t tile_size;   /* of RT_SUM_TENSOR */
    rt_square_sums *sums; /* one for each of its tiles */
    rt_constants *rescaled;
    uint64_t tile_count[RT_REDUCTION_STAGES];
    uint64_t first_tile[RT_REDUCTION_STAGES]; /* tiles are numbered through the whole batch */
} rt_tensor_job;

enum { RT_JOINED_LINES_PER_TILE = 256, RT_MOST_BLOCK_SIDE = 1024 };

RT_EVERYWHERE uint64_t rt_summing_tiles(const rt_lines *lines) {
    return rt_divide_up(lines->count, lines->tile_lines) * lines->parts;
}

RT_EVERYWHERE uint64_t rt_joining_tiles(const rt_lines *lines) {
    return lines->parts > 1 ? rt_divide_up(lines->count, RT_JOINED_LINES_PER_TILE) : 0;
}

#endif
