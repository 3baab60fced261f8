#include "capi/step/reductions.h"

#include "capi/arena.h"
#include "capi/optimizer/fields.h"
#include "capi/runtime.h"

typedef struct rt_reductions {
    void *sums, *rehearsed_factors; /* on the device */
    rt_tensor_job *listed;          /* those of the batch in hand */
    rt_tensor_job of[];             /* one per tensor */
} rt_reductions;

/* A longer line is summed in parts, so that a few long lines still make many tiles. */
enum { LONGEST_PART = 8192, LONGEST_STRIDED_PART = 2048, LEAST_TILE_LINES = 8 };

static rt_lines cut_lines(const rt_backend_table *backend, uint64_t size, rt_axis axis,
                          bool may_have_parts) {
    /* Lines of one element may be given any stride. This one makes the longest loops. */
    rt_lines lines = {.count = size / axis.length,
                      .length = axis.length,
                      .stride = axis.length > 1 ? axis.stride : size};
    const uint64_t longest = lines.stride == 1 ? LONGEST_PART : LONGEST_STRIDED_PART;
    lines.parts = may_have_parts ? rt_divide_up(lines.length, longest) : 1;
    lines.part_length = rt_divide_up(lines.length, lines.parts);
    const uint64_t unit = lines.stride == 1 ? LEAST_TILE_LINES : backend->lines_side_by_side;
    lines.tile_lines =
        unit * rt_divide_up(backend->least_finding_tile_size, unit * lines.part_length);
    return lines;
}

/* Tall enough that a column has few partial sums. */
enum { LEAST_BLOCK_WIDTH = 16, LEAST_BLOCK_AREA = 1024, BLOCK_HEIGHT = 128, BLOCK_AREA = 1 << 16 };

/* Cuts matrices into blocks, if each is in one piece with its `inner` lines one after another. */
static bool cut_blocks(rt_lines *inner, rt_lines *outer) {
    if (inner->stride != 1 || outer->stride != inner->length || inner->length < LEAST_BLOCK_WIDTH ||
        inner->length * outer->length < LEAST_BLOCK_AREA)
        return false;
    inner->parts = rt_divide_up(inner->length, RT_MOST_BLOCK_SIDE);
    const uint64_t width = rt_divide_up(inner->length, inner->parts);
    inner->part_length = width + -width % LEAST_BLOCK_WIDTH;
    const uint64_t height = BLOCK_AREA / inner->part_length;
    outer->part_length = height < BLOCK_HEIGHT         ? BLOCK_HEIGHT
                         : height < RT_MOST_BLOCK_SIDE ? height
                                                       : RT_MOST_BLOCK_SIDE;
    outer->parts = rt_divide_up(outer->length, outer->part_length);
    return true;
}

static void cut_factors(const rt_backend_table *backend, rt_shape shape, uint64_t size,
                        rt_tensor_job *plan) {
    const rt_axis along_row = shape.axes[shape.rank - 1], along_column = shape.axes[shape.rank - 2];
    rt_axis in_row_factor = along_column; /* which lacks the last axis */
    if (along_column.stride > along_row.stride)
        in_row_factor.stride /= along_row.length;
    rt_lines *lines = plan->lines;
    lines[RT_ROWS] = cut_lines(backend, size, along_row, true);
    lines[RT_COLUMNS] = cut_lines(backend, size, along_column, true);
    lines[RT_MATRICES] = cut_lines(backend, lines[RT_ROWS].count, in_row_factor, false);
    rt_lines *rows = &lines[RT_ROWS], *columns = &lines[RT_COLUMNS];
    plan->has_blocks =
        backend->least_size_in_turn > 0 && (cut_blocks(rows, columns) || cut_blocks(columns, rows));
    plan->tile_count[RT_SUM_LINES] = plan->has_blocks
                                         ? lines[RT_MATRICES].count * rows->parts * columns->parts
                                         : rt_summing_tiles(rows) + rt_summing_tiles(columns);
    plan->tile_count[RT_JOIN_PARTS] = rt_joining_tiles(rows) + rt_joining_tiles(columns);
    /* With one row to a matrix, the row factor is its own mean. */
    if (along_column.length > 1)
        plan->tile_count[RT_AVERAGE_ROWS] = rt_summing_tiles(&lines[RT_MATRICES]);
}

static rt_tensor_job cut_tensor(const rt_adam *optimizer, uint64_t tensor) {
    const rt_backend_table *backend = optimizer->queue.backend;
    const uint64_t size = optimizer->values[tensor].size;
    rt_tensor_job plan = {.tile_size = backend->least_finding_tile_size};
    plan.tile_count[RT_SUM_TENSOR] = rt_divide_up(size, plan.tile_size);
    plan.tile_count[RT_RESCALE] = 1;
    plan.tile_count[RT_RUN_FORMULA] = rt_divide_up(size, backend->apply_tile_size);
    if (size > 0 && rt_layout_of(optimizer, tensor).is_factored)
        cut_factors(backend, optimizer->tensors[tensor].shared->shape, size, &plan);
    return plan;
}

/* Parts are whole cache lines long. */
static void *take(rt_arena *arena, uint64_t bytes) { return rt_arena_take(arena, bytes, 64); }

static rt_status allocate(rt_queue *queue, rt_arena *arena, void **memory) {
    RT_TRY(rt_queue_allocate(queue, RT_ON_DEVICE, arena->used + 1, memory));
    *arena = (rt_arena){*memory, 0};
    return RT_OK;
}

static void release(rt_queue *queue, void **memory) {
    rt_queue_release(queue, RT_ON_DEVICE, *memory);
    *memory = NULL;
}

static uint64_t factor_bytes(const rt_adam *optimizer, uint64_t tensor, const rt_lines *lines) {
    const rt_dtype type = rt_field_type(rt_layout_of(optimizer, tensor), RT_FIRST_FACTOR_SLOT);
    return lines->count * rt_dtype_size(type);
}

static void place_line_sums(const rt_adam *optimizer, uint64_t tensor, rt_arena *arena) {
    rt_tensor_job *plan = &optimizer->reductions->of[tensor];
    for (rt_lines *lines = plan->lines; lines <= &plan->lines[RT_COLUMNS]; lines++)
        if (lines->parts > 1)
            lines->partial_sums = take(arena, lines->parts * lines->count * sizeof(double));
    rt_lines *matrices = &plan->lines[RT_MATRICES];
    if (plan->tile_count[RT_AVERAGE_ROWS] > 0)
        matrices->results = take(arena, factor_bytes(optimizer, tensor, matrices));
}

static bool takes_turns(const rt_adam *optimizer, uint64_t tensor) {
    const uint64_t least = optimizer->queue.backend->least_size_in_turn;
    return least > 0 && optimizer->values[tensor].size >= least;
}

static void place_sums(const rt_adam *optimizer, rt_arena *arena) {
    for (uint64_t i = 0; i < optimizer->count; i++) {
        rt_tensor_job *plan = &optimizer->reductions->of[i];
        plan->rescaled = take(arena, sizeof *plan->rescaled);
        plan->sums = take(arena, plan->tile_count[RT_SUM_TENSOR] * sizeof *plan->sums);
        if (!takes_turns(optimizer, i))
            place_line_sums(optimizer, i, arena);
    }
    const rt_arena shared = *arena;
    for (uint64_t i = 0; i < optimizer->count; i++)
        if (takes_turns(optimizer, i)) {
            rt_arena own = shared;
            place_line_sums(optimizer, i, &own);
            arena->used = own.used > arena->used ? own.used : arena->used;
        }
}

rt_status rt_reductions_create(rt_adam *optimizer) {
    rt_queue *queue = &optimizer->queue;
    if (!optimizer->settings.rule->reduces)
        return RT_OK;
    if (queue->backend->lines_side_by_side == 0)
        return RT_REFUSE("%s does not run on the %s backend; keep its parameters on the cpu",
                         optimizer->settings.rule->name, rt_backend_name(queue->device.backend));
    rt_reductions *made = optimizer->reductions =
        calloc(1, sizeof *made + 2 * optimizer->count * sizeof(rt_tensor_job));
    if (!made)
        return RT_OUT_OF_MEMORY();
    made->listed = made->of + optimizer->count;
    for (uint64_t i = 0; i < optimizer->count; i++)
        made->of[i] = cut_tensor(optimizer, i);
    rt_arena arena = {0};
    place_sums(optimizer, &arena);
    RT_TRY(allocate(queue, &arena, &made->sums));
    place_sums(optimizer, &arena);
    return RT_OK;
}

void rt_reductions_release(rt_adam *optimizer) {
    if (optimizer->reductions)
        release(&optimizer->queue, &optimizer->reductions->sums);
    free(optimizer->reductions);
}

/* Lists a reduction for each span that the step pushes. `rehearsal` is NULL for the write. */
static void list_reductions(const rt_step *step, rt_arena *rehearsal) {
    const rt_adam *optimizer = step->optimizer;
    rt_tensor_job *next = optimizer->reductions->listed;
    uint64_t tiles[RT_REDUCTION_STAGES] = {0};
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const bool has_span = step->gradients[i].data && optimizer->values[i].size > 0;
        if (!has_span || (rehearsal && optimizer->tensors[i].proved))
            continue;
        *next = optimizer->reductions->of[i];
        const rt_piece *piece = &optimizer->storage.pieces[optimizer->storage.first_piece[i]];
        rt_lines *lines = next->lines;
        for (int kind = RT_ROWS; kind <= RT_COLUMNS; kind++)
            lines[kind].results = rehearsal
                                      ? take(rehearsal, factor_bytes(optimizer, i, &lines[kind]))
                                      : piece->fields[RT_FIRST_FACTOR_SLOT + kind];
        if (next->tile_count[RT_AVERAGE_ROWS] == 0)
            lines[RT_MATRICES].results = lines[RT_ROWS].results;
        for (int stage = 0; stage < RT_REDUCTION_STAGES; stage++) {
            next->first_tile[stage] = tiles[stage];
            tiles[stage] += next->tile_count[stage];
        }
        next++;
    }
}

void rt_push_reductions(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    if (!optimizer->reductions)
        return;
    list_reductions(step, NULL);
    optimizer->queue.reductions = optimizer->reductions->listed;
}

rt_status rt_push_rehearsed_reductions(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    if (!optimizer->reductions)
        return RT_OK;
    rt_arena arena = {0};
    list_reductions(step, &arena);
    RT_TRY(allocate(&optimizer->queue, &arena, &optimizer->reductions->rehearsed_factors));
    list_reductions(step, &arena);
    optimizer->queue.reductions = optimizer->reductions->listed;
    return RT_OK;
}

void rt_release_rehearsed_factors(rt_adam *optimizer) {
    if (optimizer->reductions)
        release(&optimizer->queue, &optimizer->reductions->rehearsed_factors);
}
