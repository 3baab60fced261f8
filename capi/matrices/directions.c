#include "capi/matrices/directions.h"

#include "capi/matrices/orthogonalize.h"
#include "capi/optimizer/fields.h"
#include "capi/runtime.h"

/* A GPU's fastest loops need arrays that begin at a multiple of this. */
enum { ALIGNMENT = 16 };

static rt_dtype direction_type(const rt_array *value) {
    return value->dtype == RT_FLOAT64 ? RT_FLOAT64 : RT_BFLOAT16;
}

static uint64_t padded_bytes(const rt_array *value) {
    const uint64_t bytes = value->size * rt_dtype_size(direction_type(value));
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static rt_status check_has_matrices(const rt_adam *optimizer, uint64_t i) {
    return rt_check_has_matrices(optimizer->tensors[i].shared->shape,
                                 rt_label_of(optimizer, "value", i));
}

rt_status rt_directions_create(rt_adam *optimizer) {
    if (!rt_takes_directions(optimizer))
        return RT_OK;
    if (!optimizer->queue.backend->run_matrices)
        return RT_REFUSE("%s runs on the CPU and on CUDA, but not on %s",
                         optimizer->settings.rule->name,
                         rt_backend_name(optimizer->queue.device.backend));
    rt_directions *directions = &optimizer->directions;
    directions->arrays = calloc(optimizer->count, sizeof(rt_array));
    directions->extents = calloc(optimizer->count, sizeof(rt_extent));
    directions->stacks = calloc(optimizer->count, sizeof(rt_stack));
    if (!directions->arrays || !directions->extents || !directions->stacks)
        return RT_OUT_OF_MEMORY();
    /* A framework's optimizer may hold shards, or parameters that never get a gradient. */
    for (uint64_t i = 0; i < optimizer->count && !rt_has_bound_state(optimizer); i++)
        RT_TRY(check_has_matrices(optimizer, i));
    return RT_OK;
}

void rt_directions_release(rt_adam *optimizer) {
    rt_directions *directions = &optimizer->directions;
    rt_queue *queue = &optimizer->queue;
    rt_release_workspace(&directions->multiplier, queue);
    rt_queue_release(queue, RT_ON_DEVICE, directions->memory);
    free(directions->arrays);
    free(directions->extents);
    free(directions->stacks);
}

static bool needs_direction(const rt_step *step, uint64_t i) {
    return step->gradients[i].data && step->gradients[i].size > 0;
}

static rt_status look_ahead(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        RT_FOR_EACH_PIECE(piece, &optimizer->storage, i) {
            const rt_array *direction = &optimizer->directions.arrays[i];
            rt_span span;
            rt_span_of_piece(optimizer, i, piece, &span);
            span.operands[RT_VALUE] = rt_slice(direction, piece->begin, 0).data;
            span.extras[RT_VALUE] = NULL;
            span.formats[RT_VALUE] = (rt_format)direction->dtype;
            span.operands[RT_GRADIENT] = rt_slice(&step->gradients[i], piece->begin, 0).data;
            span.formats[RT_GRADIENT] = (rt_format)step->gradients[i].dtype;
            span.row = optimizer->tensors[i].row;
            span.uses = RT_READS_GRADIENT | RT_USES_SLOT_0 | RT_ONLY_READS_LAST_SLOT;
            span.exact = !optimizer->tensors[i].proved;
            rt_queue_push(&optimizer->queue, &span);
        }
    return rt_queue_apply_to_scratch(&optimizer->queue, RT_FORMULA_LOOK_AHEAD, optimizer->constants,
                                     step->row_count);
}

static rt_status check_callers(const rt_step *step, const rt_array *arrays, rt_region *regions) {
    rt_adam *optimizer = step->optimizer;
    uint64_t count = 0;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        if (!needs_direction(step, i))
            continue;
        const rt_array *value = &optimizer->values[i];
        const rt_label label = rt_label_of(optimizer, "direction", i);
        if (!arrays[i].data || arrays[i].dtype != direction_type(value))
            return RT_REFUSE("%s must be an array of %s", rt_describe(label).text,
                             value->dtype == RT_FLOAT64 ? "float64" : "bfloat16");
        RT_TRY(rt_check_array(&optimizer->queue, &arrays[i], value->size, label));
        regions[count] = rt_region_of(&arrays[i], true, label);
        RT_TRY(rt_check_clear_of(regions[count++], optimizer->held, optimizer->held_count));
        regions[count++] =
            rt_region_of(&step->gradients[i], false, rt_label_of(optimizer, "gradient", i));
    }
    return rt_check_overlap(regions, count);
}

rt_status rt_look_ahead_into(rt_step *step, const rt_array *arrays, uint64_t count) {
    rt_adam *optimizer = step->optimizer;
    RT_REQUIRE(arrays);
    RT_TRY(rt_check_one_each(optimizer, count, "directions"));
    rt_region *regions = malloc(2 * count * sizeof *regions);
    if (!regions)
        return RT_OUT_OF_MEMORY();
    const rt_status status = check_callers(step, arrays, regions);
    free(regions);
    RT_TRY(status);
    memcpy(optimizer->directions.arrays, arrays, count * sizeof *arrays);
    step->has_callers_directions = true;
    return look_ahead(step);
}

static rt_status allocate_once(rt_adam *optimizer) {
    if (optimizer->directions.memory)
        return RT_OK;
    uint64_t bytes = 0;
    for (uint64_t i = 0; i < optimizer->count; i++)
        bytes += padded_bytes(&optimizer->values[i]);
    return rt_queue_allocate(&optimizer->queue, RT_ON_DEVICE, bytes, &optimizer->directions.memory);
}

rt_status rt_find_directions(rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    rt_directions *directions = &optimizer->directions;
    if (step->has_callers_directions)
        return RT_OK;
    rt_stack *const stacks = directions->stacks;
    uint64_t count = 0;
    for (uint64_t i = 0; i < optimizer->count; i++)
        if (needs_direction(step, i)) {
            RT_TRY(check_has_matrices(optimizer, i));
            const rt_array *value = &optimizer->values[i];
            stacks[count++] = rt_stack_of((rt_array){NULL, value->size, direction_type(value)},
                                          optimizer->tensors[i].shared->shape,
                                          rt_group_of(optimizer, i)->options, i);
        }
    if (count == 0)
        return RT_OK;
    RT_TRY(allocate_once(optimizer));
    /* Laid out in the order of their batches, so that one pass covers a whole batch. */
    rt_sort_stacks(stacks, count);
    char *next = directions->memory;
    for (rt_stack *stack = stacks; stack < stacks + count; stack++) {
        stack->array.data = next;
        next += padded_bytes(&stack->array);
        directions->arrays[stack->index] = stack->array;
    }
    RT_TRY(look_ahead(step));
    return rt_orthogonalize(&directions->multiplier, &optimizer->queue, stacks, count);
}

rt_status rt_measure_directions(rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    const rt_directions *directions = &optimizer->directions;
    for (uint64_t i = 0; i < optimizer->count; i++)
        if (needs_direction(step, i))
            rt_queue_push_measurement(&optimizer->queue, &directions->arrays[i], RT_MEASURE_LARGEST,
                                      i);
    RT_TRY(rt_queue_measure(&optimizer->queue, directions->extents, optimizer->count));
    step->direction_extents = directions->extents;
    for (uint64_t i = 0; i < optimizer->count && !step->misfit.value; i++)
        if (!isfinite(directions->extents[i].largest))
            step->misfit = (rt_misfit){optimizer->values[i].data, rt_direction_operand(optimizer)};
    return RT_OK;
}

void rt_add_direction(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                      rt_span *span) {
    const rt_array *direction = &optimizer->directions.arrays[tensor];
    const int operand = rt_direction_operand(optimizer);
    span->operands[operand] = rt_slice(direction, piece->begin, 0).data;
    span->formats[operand] = rt_slot_format(direction->dtype);
    span->uses |= (uint8_t)(1U << operand | RT_ONLY_READS_LAST_SLOT);
}
