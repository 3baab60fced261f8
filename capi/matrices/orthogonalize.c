#include "capi/matrices/orthogonalize.h"

#include "capi/error.h"
#include "capi/matrices/iteration.h"

/* A batch is kept to a number of matrices that any library's batched product accepts. */
enum { ALIGNMENT = 256, MOST_PER_BATCH = 32768 };

/* Stacks that batch together, and the sizes of their batches. */
typedef struct family {
    const rt_stack *stacks, *end;
    rt_schedule schedule;
    rt_dtype dtype;
    uint64_t matrix_count, batch_size;
    uint64_t rectangle_bytes, square_bytes, sums_bytes; /* of each kind of array, for a batch */
    uint64_t square_count;
} family;

/* One of a family's matrices. */
typedef struct cursor {
    const rt_stack *stack;
    uint64_t matrix;
} cursor;

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static uint64_t aligned(uint64_t bytes) { return rt_divide_up(bytes, ALIGNMENT) * ALIGNMENT; }

static uint64_t workspace_bytes(const family *family) {
    return 2 * family->rectangle_bytes + family->square_count * family->square_bytes +
           family->sums_bytes;
}

static void plan_family(const rt_multiplier *multiplier, const rt_stack *first, const rt_stack *end,
                        family *family) {
    family->stacks = family->end = first;
    family->matrix_count = 0;
    for (; family->end < end && rt_batch_together(first, family->end); family->end++)
        family->matrix_count += family->end->count;
    const uint64_t size = first->rows * first->columns, side = least(first->rows, first->columns);
    family->dtype = rt_product_type(multiplier, first->array.dtype);
    rt_plan_schedule(first->options, family->dtype, side, size / side, &family->schedule);
    family->square_count = family->schedule.has_long_rounds ? 4 : 3;
    family->rectangle_bytes = size * rt_dtype_size(family->dtype);
    family->square_bytes = side * side * rt_dtype_size(family->dtype);
    family->sums_bytes = rt_matrix_part_count(size) * sizeof(rt_squares);

    /* A matrix that is cut into panels fills the machine alone, and libraries copy batches of
     * panels before they multiply them. */
    const uint64_t fitting = multiplier->products.batch_bytes / workspace_bytes(family);
    const bool goes_alone = fitting == 0 || rt_panel_width(multiplier, side) < side;
    const uint64_t most = goes_alone ? 1 : least(fitting, MOST_PER_BATCH);
    family->batch_size =
        rt_divide_up(family->matrix_count, rt_divide_up(family->matrix_count, most));
    family->rectangle_bytes = aligned(family->batch_size * family->rectangle_bytes);
    family->square_bytes = aligned(family->batch_size * family->square_bytes);
    family->sums_bytes = aligned(family->batch_size * family->sums_bytes);
}

/* Whether one job can run on from the end of a stack into the next. */
static bool runs_on(const rt_stack *stack) {
    const rt_stack *next = stack + 1;
    return rt_slice(&stack->array, stack->array.size, 0).data == next->array.data &&
           rt_is_plain(&stack->placement) && rt_is_plain(&next->placement) &&
           stack->rate_factor == next->rate_factor &&
           stack->options[RT_MUON_EPSILON] == next->options[RT_MUON_EPSILON];
}

/* Moves past as many matrices as one job can cover, up to `most`, and gives their number. */
static uint64_t advance(cursor *at, uint64_t most) {
    for (uint64_t passed = 0;;) {
        const uint64_t taken = least(most - passed, at->stack->count - at->matrix);
        passed += taken;
        at->matrix += taken;
        if (at->matrix < at->stack->count)
            return passed;
        *at = (cursor){at->stack + 1, 0};
        if (passed == most || !runs_on(at->stack - 1))
            return passed;
    }
}

/* Runs a pass between the iteration's matrices and those from `at` on, which it moves past. */
static rt_status exchange(const family *family, const rt_iteration *iteration, rt_squares *sums,
                          rt_matrix_pass pass, cursor *at) {
    const uint64_t size = iteration->rows * iteration->columns;
    for (uint64_t done = 0; done < iteration->count;) {
        const rt_stack *stack = at->stack;
        rt_matrix_job job = {
            .pass = pass,
            .size = size,
            .work = iteration->x + done * size * rt_dtype_size(iteration->dtype),
            .work_type = iteration->dtype,
            .held = stack->array.data,
            .held_type = stack->array.dtype,
            .first = at->matrix,
            .placement = stack->placement,
            .squares = sums + done * rt_matrix_part_count(size),
            .factor = pass == RT_PASS_RETURN ? stack->rate_factor : family->schedule.first_factor,
            .epsilon = stack->options[RT_MUON_EPSILON],
        };
        job.count = advance(at, iteration->count - done);
        done += job.count;
        RT_TRY(rt_queue_run_matrices(iteration->queue, &job));
    }
    return RT_OK;
}

static rt_status orthogonalize_family(const rt_multiplier *multiplier, rt_queue *queue,
                                      const family *family, char *workspace) {
    char *const rectangles = workspace + family->sums_bytes;
    char *const squares = rectangles + 2 * family->rectangle_bytes;
    rt_squares *const sums = (rt_squares *)workspace;
    cursor at = {family->stacks, 0};
    for (uint64_t done = 0; done < family->matrix_count; done += family->batch_size) {
        rt_iteration iteration = {
            .multiplier = multiplier,
            .queue = queue,
            .dtype = family->dtype,
            .count = least(family->batch_size, family->matrix_count - done),
            .rows = family->stacks->rows,
            .columns = family->stacks->columns,
            .x = rectangles,
            .next_x = rectangles + family->rectangle_bytes,
            .gram = squares,
            .spare = squares + family->square_bytes,
            .polynomial = squares + 2 * family->square_bytes,
            .accumulated = squares + 3 * family->square_bytes,
        };
        cursor measured = at, normalized = at;
        RT_TRY(exchange(family, &iteration, sums, RT_PASS_MEASURE, &measured));
        RT_TRY(exchange(family, &iteration, sums, RT_PASS_NORMALIZE, &normalized));
        RT_TRY(rt_iterate(&iteration, &family->schedule));
        RT_TRY(exchange(family, &iteration, sums, RT_PASS_RETURN, &at));
    }
    return RT_OK;
}

rt_status rt_orthogonalize(rt_multiplier *multiplier, rt_queue *queue, const rt_stack *stacks,
                           uint64_t count) {
    if (count == 0)
        return RT_OK;
    RT_TRY(rt_check_has_products(multiplier));
    family family;
    uint64_t bytes = 0;
    for (const rt_stack *first = stacks; first < stacks + count; first = family.end) {
        plan_family(multiplier, first, stacks + count, &family);
        bytes = workspace_bytes(&family) > bytes ? workspace_bytes(&family) : bytes;
    }
    char *workspace = NULL;
    RT_TRY(rt_reserve_workspace(multiplier, queue, bytes, &workspace));
    for (const rt_stack *first = stacks; first < stacks + count; first = family.end) {
        plan_family(multiplier, first, stacks + count, &family);
        RT_TRY(orthogonalize_family(multiplier, queue, &family, workspace));
    }
    return RT_OK;
}
