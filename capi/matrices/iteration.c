#include "capi/matrices/iteration.h"

#include "capi/error.h"

enum { LEAST_PANELS = 3, MOST_PANELS = 8 };

uint64_t rt_panel_width(const rt_multiplier *multiplier, uint64_t side) {
    const uint64_t least = multiplier->products.least_panel;
    if (side / LEAST_PANELS < least)
        return side;
    const uint64_t width = side / MOST_PANELS > least ? side / MOST_PANELS : least;
    return (width + RT_MIRRORED_ROWS - 1) / RT_MIRRORED_ROWS * RT_MIRRORED_ROWS;
}

static uint64_t side_of(const rt_iteration *it) {
    return it->rows < it->columns ? it->rows : it->columns;
}

static rt_matrices squares_at(const rt_iteration *it, char *data) {
    return (rt_matrices){.data = data, .leading = side_of(it), .stride = side_of(it) * side_of(it)};
}

static rt_matrices rectangles_at(const rt_iteration *it, char *data, bool is_transposed) {
    return (rt_matrices){data, it->columns, it->rows * it->columns, is_transposed};
}

/* The same matrices from this row and column on. */
static rt_matrices from(const rt_iteration *it, rt_matrices whole, uint64_t row, uint64_t column) {
    const uint64_t offset =
        whole.is_transposed ? column * whole.leading + row : row * whole.leading + column;
    whole.data = (char *)whole.data + offset * rt_dtype_size(it->dtype);
    return whole;
}

static rt_matrix_job job_on_squares(const rt_iteration *it, rt_matrix_pass pass, char *work) {
    return (rt_matrix_job){.pass = pass,
                           .count = it->count,
                           .size = side_of(it) * side_of(it),
                           .work = work,
                           .work_type = it->dtype,
                           .side = side_of(it)};
}

/* A product that is known to be symmetric. Each panel of columns is computed only from the diagonal
 * down, which saves up to 7/16 of the work with any library's general product. */
static rt_status multiply_symmetric(const rt_iteration *it, rt_matrices a, rt_matrices b,
                                    uint64_t inner, char *result) {
    const uint64_t side = side_of(it), panel = rt_panel_width(it->multiplier, side);
    for (uint64_t begin = 0; begin < side; begin += panel)
        RT_TRY(rt_multiply(it->multiplier, it->queue,
                           (rt_product){.dtype = it->dtype,
                                        .count = it->count,
                                        .rows = side - begin,
                                        .columns = side - begin < panel ? side - begin : panel,
                                        .inner = inner,
                                        .a = from(it, a, begin, 0),
                                        .b = from(it, b, 0, begin),
                                        .c = from(it, squares_at(it, result), begin, begin)}));
    if (panel >= side)
        return RT_OK;
    rt_matrix_job job = job_on_squares(it, RT_PASS_MIRROR, result);
    job.panel = panel;
    return rt_queue_run_matrices(it->queue, &job);
}

/* All the squares are polynomials in one Gram matrix, so their products are symmetric too. */
static rt_status multiply_squares(const rt_iteration *it, char *a, char *b, char *result) {
    return multiply_symmetric(it, squares_at(it, a), squares_at(it, b), side_of(it), result);
}

static void swap(char **a, char **b) {
    char *const first = *a;
    *a = *b;
    *b = first;
}

static rt_status begin_round(const rt_iteration *it) {
    const bool is_tall = it->rows > it->columns;
    return multiply_symmetric(it, rectangles_at(it, it->x, is_tall),
                              rectangles_at(it, it->x, !is_tall), is_tall ? it->rows : it->columns,
                              it->gram);
}

static rt_status evaluate(const rt_iteration *it, rt_polynomial polynomial) {
    RT_TRY(multiply_squares(it, it->gram, it->gram, it->spare));
    rt_matrix_job job = job_on_squares(it, RT_PASS_POLYNOMIAL, it->polynomial);
    job.gram = it->gram;
    job.gram_squared = it->spare;
    job.polynomial = polynomial;
    return rt_queue_run_matrices(it->queue, &job);
}

/* Takes the step on the Gram matrix, and leaves X for the end of the round. */
static rt_status continue_round(rt_iteration *it, bool is_first) {
    RT_TRY(multiply_squares(it, it->polynomial, it->gram, it->spare));
    RT_TRY(multiply_squares(it, it->spare, it->polynomial, it->gram));
    if (!is_first)
        RT_TRY(multiply_squares(it, it->accumulated, it->polynomial, it->spare));
    swap(&it->accumulated, is_first ? &it->polynomial : &it->spare);
    return RT_OK;
}

static rt_status end_round(rt_iteration *it, bool is_first) {
    if (!is_first)
        RT_TRY(multiply_squares(it, it->accumulated, it->polynomial, it->spare));
    const bool is_tall = it->rows > it->columns;
    const rt_matrices x = rectangles_at(it, it->x, false);
    const rt_matrices factor = squares_at(it, is_first ? it->polynomial : it->spare);
    swap(&it->x, &it->next_x);
    return rt_multiply(it->multiplier, it->queue,
                       (rt_product){.dtype = it->dtype,
                                    .count = it->count,
                                    .rows = it->rows,
                                    .columns = it->columns,
                                    .inner = side_of(it),
                                    .a = is_tall ? x : factor,
                                    .b = is_tall ? factor : x,
                                    .c = rectangles_at(it, it->x, false)});
}

rt_status rt_iterate(rt_iteration *iteration, const rt_schedule *schedule) {
    bool is_first = true; /* in its round */
    for (int step = 0; step < schedule->step_count; step++) {
        const bool is_last = schedule->steps[step].ends_round;
        if (is_first)
            RT_TRY(begin_round(iteration));
        RT_TRY(evaluate(iteration, schedule->steps[step].polynomial));
        RT_TRY(is_last ? end_round(iteration, is_first) : continue_round(iteration, is_first));
        is_first = is_last;
    }
    return RT_OK;
}
