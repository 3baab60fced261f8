/* Cuts a loss into tiles for the threads. The cuts depend on its shape alone. */
#include "kernels/cpu/loss.h"

#include "kernels/cpu/isa.h"

enum {
    TILE_SIZE = 1 << 14,
    ELEMENTS_PER_THREAD = 1 << 15,
    MOST_TILES = 512,
    MOST_PARTS = 64,
    FEW_ROWS = 8
};

/* Rows that are too few to share out among threads are cut into parts. */
static uint64_t part_count(uint64_t rows, uint64_t columns) {
    const uint64_t most = rows > 0 && rows <= FEW_ROWS ? MOST_PARTS / rows : 1;
    return columns / ELEMENTS_PER_THREAD < most ? columns / ELEMENTS_PER_THREAD : most;
}

rt_outcome rt_cpu_run_loss(void *context, rt_loss_job job, rt_loss_tally *total) {
    (void)context;
    rt_loss_tally tallies[MOST_TILES];
    rt_partial partials[MOST_PARTS];
    job.tallies = tallies;
    job.partials = partials;
    job.scale = rt_scale_of(&job);

    const uint64_t columns = job.stage == RT_STAGE_SURVEY || job.columns == 0 ? 1 : job.columns;
    uint64_t least_rows = 1; /* a power of two, to fill whole vectors of rows */
    while (least_rows * columns < TILE_SIZE)
        least_rows *= 2;
    rt_plan_tiles(&job, least_rows, MOST_TILES, part_count(job.rows, columns));

    rt_range_function *run = rt_chosen_isa()->run_loss_tiles;
    const uint64_t useful_threads = job.rows * columns / ELEMENTS_PER_THREAD;
    if (job.parts > 1) {
        job.stage = RT_STAGE_SUMMARIZE;
        rt_parallel_for(run, &job, job.tile_count, useful_threads);
        job.stage = RT_STAGE_EVALUATE;
    }
    rt_parallel_for(run, &job, job.tile_count, useful_threads);
    const rt_loss_tally combined = rt_combine_tallies(&job);
    if (total)
        *total = combined;
    rt_store_total(&job, combined.sum);
    return (rt_outcome){RT_OK, NULL};
}
