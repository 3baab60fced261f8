/* The work of a loss: one formula over the rows of a few arrays. A formula that treats every
 * element alone is given rows of one column. */
#ifndef RT_LOSS_JOB_H
#define RT_LOSS_JOB_H

#include <stdbool.h>
#include <stdint.h>

#include "kernels/batch.h"

typedef enum rt_loss_formula {
    RT_LOSS_MSE,
    RT_LOSS_MAE,
    RT_LOSS_HUBER,
    RT_LOSS_BINARY_CROSS_ENTROPY,
    RT_LOSS_SAMPLE,
    RT_LOSS_SAMPLE_BACKWARD,
    RT_LOSS_RESCALE,
    RT_LOSS_CROSS_ENTROPY,
    RT_LOSS_SMOOTHED_CROSS_ENTROPY,
    RT_LOSS_SOFT_CROSS_ENTROPY,
    RT_LOSS_ADJUSTED_CROSS_ENTROPY,
    RT_LOSS_ADJUSTED_SOFT_CROSS_ENTROPY,
    RT_LOSS_INFO_NCE,
    RT_LOSS_CONTRASTIVE,
    RT_LOSS_GAUSSIAN_KL,
    RT_LOSS_NORMALIZE,
    RT_LOSS_NORMALIZE_BACKWARD
} rt_loss_formula;

static inline bool rt_is_elementwise(rt_loss_formula formula) {
    return formula < RT_LOSS_CROSS_ENTROPY;
}

typedef enum rt_loss_stage {
    RT_STAGE_SURVEY,    /* check the labels and add up their weights; write only `total` */
    RT_STAGE_SUMMARIZE, /* only for rows cut into parts: leave each part's summary in `partials` */
    RT_STAGE_EVALUATE
} rt_loss_stage;

/* What one tile found. The host combines them in order, so no result depends on scheduling. */
typedef struct rt_loss_tally {
    double sum;
    uint64_t bad_row; /* the first whose label is out of range */
} rt_loss_tally;

#define RT_NO_ROW UINT64_MAX

enum { RT_INPUT_LIMIT = 3, RT_OUTPUT_LIMIT = 2, RT_JOB_SCRATCH_BYTES = 96 << 10 };

/* Room for what any formula knows about one part of a row. */
typedef struct rt_partial {
    double room[9];
} rt_partial;

typedef struct rt_loss_job {
    rt_loss_formula formula;
    rt_loss_stage stage;
    uint64_t rows, columns;
    uint64_t stride; /* from one row to the next in the inputs and outputs; at least `columns` */
    /* The float arrays are all float64, or none is: then the formula computes in float32. */
    rt_array inputs[RT_INPUT_LIMIT];
    rt_array outputs[RT_OUTPUT_LIMIT]; /* all or none; each may be one of the inputs */
    rt_array labels;                   /* per row: a class index, or whether a pair is similar */
    rt_array weights;                  /* repeat along the elements; absent for ones */
    rt_array upstreams;                /* per row; absent for ones */
    rt_array values;                   /* per row; may be absent */
    rt_array entropies;                /* per row; may be absent */
    rt_array entropy_upstreams;        /* per row; absent for zeros */
    rt_array total;                    /* one float32 or float64; may be absent */

    double scale;                /* of the outputs */
    double divisor;              /* of the sum of the values */
    const double *given_divisor; /* NULL, or on the device, to divide both in place of `divisor` */
    double threshold;            /* Huber's delta, or the contrastive margin */
    double sharpness;            /* 1 / temperature */
    double hard_share, soft_share;   /* after label smoothing: of the target, and of every class */
    double softcap, inverse_softcap; /* 0 for no cap */
    double positive_weight, z_loss;
    int64_t ignore_index;
    void *scratch; /* the caller's RT_JOB_SCRATCH_BYTES on the device, or NULL for the backend's */

    /* The backend's plan. A tile is either some whole rows or one part of one row. */
    uint64_t tile_count, rows_per_tile, parts, part_size;
    uint32_t team_size; /* the GPU threads that share a row */
    rt_partial *partials;
    rt_loss_tally *tallies; /* one per tile; NULL if nobody wants their sum */
} rt_loss_job;

/* The mean of nothing is 0. */
RT_EVERYWHERE double rt_share_of(const rt_loss_job *job, double sum) {
    const double divisor = job->given_divisor ? *job->given_divisor : job->divisor;
    return divisor == 0 ? 0 : sum / divisor;
}

/* What multiplies the outputs. Only the device can tell, since it may hold the divisor. */
RT_EVERYWHERE double rt_scale_of(const rt_loss_job *job) {
    return job->given_divisor ? rt_share_of(job, job->scale) : job->scale;
}

RT_EVERYWHERE void rt_store_total(const rt_loss_job *job, double sum) {
    if (!job->total.data)
        return;
    if (job->total.dtype == RT_FLOAT64)
        *(double *)job->total.data = rt_share_of(job, sum);
    else
        *(float *)job->total.data = (float)rt_share_of(job, sum);
}

/* Gives each tile a multiple of `least_rows` rows, or one of `parts` parts of a row. A job of no
 * rows has one empty tile. */
static inline void rt_plan_tiles(rt_loss_job *job, uint64_t least_rows, uint64_t most_tiles,
                                 uint64_t parts) {
    const uint64_t rows = job->rows ? job->rows : 1;
    job->parts = parts > 1 ? parts : 1;
    job->part_size = rt_divide_up(job->columns, job->parts);
    job->rows_per_tile = parts > 1 ? 1 : least_rows * rt_divide_up(rows, least_rows * most_tiles);
    job->tile_count = job->parts * rt_divide_up(rows, job->rows_per_tile);
}

static inline rt_loss_tally rt_combine_tallies(const rt_loss_job *job) {
    rt_loss_tally total = {0, RT_NO_ROW};
    for (const rt_loss_tally *tally = job->tallies; tally < job->tallies + job->tile_count;
         tally++) {
        total.sum += tally->sum;
        total.bad_row = tally->bad_row < total.bad_row ? tally->bad_row : total.bad_row;
    }
    return total;
}

#endif
