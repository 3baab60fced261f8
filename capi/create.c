/* Making and releasing an optimizer. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "capi/matrices/directions.h"
#include "capi/optimizer/binding.h"
#include "capi/runtime.h"
#include "capi/state/average.h"
#include "capi/state/start.h"
#include "capi/state/storage.h"
#include "capi/step/ledger.h"
#include "capi/step/reductions.h"
#include "capi/step/sparse.h"
#include "capi/structs.h"

static rt_status allocate_tables(rt_adam *optimizer, uint64_t count) {
    optimizer->tensors = calloc(count, sizeof(rt_tensor));
    optimizer->names = (const char **)calloc(count, sizeof(const char *));
    optimizer->by_name = calloc(count, sizeof(rt_named_tensor));
    optimizer->values = calloc(3 * count, sizeof(rt_array));
    optimizer->gradient_norms = calloc(count, sizeof(double));
    optimizer->extents = calloc((RT_SLOT_LIMIT + 2) * count, sizeof(rt_extent));
    const uint64_t most_regions =
        rt_has_bound_state(optimizer) ? (1 + RT_ARRAY_FIELDS) * count : count;
    optimizer->held = calloc(most_regions, sizeof(rt_region));
    optimizer->regions = calloc(most_regions, sizeof(rt_region));
    optimizer->constants = calloc(count, sizeof(rt_constants));
    optimizer->rows = calloc(count, sizeof(rt_row));
    optimizer->group_plans = calloc(optimizer->settings.group_count, sizeof(rt_group_plan));
    if (!optimizer->tensors || !optimizer->names || !optimizer->by_name || !optimizer->values ||
        !optimizer->extents || !optimizer->held || !optimizer->regions || !optimizer->constants ||
        !optimizer->rows || !optimizer->group_plans || !optimizer->gradient_norms)
        return RT_OUT_OF_MEMORY();
    optimizer->gradients = optimizer->values + count;
    optimizer->checked_gradients = optimizer->gradients + count;
    return RT_OK;
}

static void destroy(rt_adam *optimizer) {
    if (optimizer->queue.context) {
        rt_queue_set_stream(&optimizer->queue, NULL); /* the caller may have destroyed its own */
        (void)optimizer->queue.backend->finish(optimizer->queue.context);
    }
    rt_release_stash(optimizer);
    rt_release_sparse(optimizer);
    rt_directions_release(optimizer);
    rt_ledger_close(optimizer);
    rt_reductions_release(optimizer);
    rt_storage_release(&optimizer->storage, &optimizer->queue);
    rt_queue_close(&optimizer->queue);
    rt_start_release(optimizer);
    rt_forget_listing(optimizer);
    for (uint64_t i = 0; i < optimizer->count; i++)
        rt_drop_parameter(optimizer->tensors[i].shared);
    free(optimizer->tensors);
    free((void *)optimizer->names);
    free(optimizer->by_name);
    free(optimizer->values);
    free(optimizer->gradient_norms);
    free(optimizer->extents);
    free(optimizer->held);
    free(optimizer->regions);
    free(optimizer->constants);
    free(optimizer->rows);
    free(optimizer->group_plans);
    free(optimizer->settings.groups);
    pthread_mutex_destroy(&optimizer->turn.mutex);
    free(optimizer);
}

/* FNV-1a. Checkpoints resume exactly only while this stays as it is. */
static uint32_t hash(const char *name) {
    uint32_t state = 0x811c9dc5;
    while (*name)
        state = (state ^ (uint8_t)*name++) * 0x01000193;
    return state;
}

static rt_status take_parameters(rt_adam *optimizer, const rt_parameter_list *list) {
    const rt_parameter *first = &list->items[0]->parameter;
    for (uint64_t i = 0; i < list->count; i++) {
        const rt_parameter *parameter = &list->items[i]->parameter;
        if (parameter->group >= optimizer->settings.group_count)
            return RT_REFUSE("'%.200s' is in group %" PRIu64 ", but group_count is %" PRIu64,
                             parameter->name, parameter->group, optimizer->settings.group_count);
        if (parameter->device.backend != first->device.backend ||
            parameter->device.index != first->device.index)
            return RT_REFUSE("'%.200s' and '%.200s' are on different devices", first->name,
                             parameter->name);
        optimizer->tensors[optimizer->count++] =
            (rt_tensor){.shared = rt_hold_parameter(list->items[i]),
                        .group = parameter->group,
                        .name_hash = hash(parameter->name)};
        optimizer->names[i] = parameter->name;
        optimizer->by_name[i] = (rt_named_tensor){parameter->name, i};
    }
    qsort(optimizer->by_name, optimizer->count, sizeof *optimizer->by_name, rt_compare_names);
    for (uint64_t i = 1; i < optimizer->count; i++)
        if (rt_compare_names(&optimizer->by_name[i - 1], &optimizer->by_name[i]) == 0)
            return RT_REFUSE("two parameters are named '%.200s'", optimizer->by_name[i].name);
    return RT_OK;
}

static rt_status bind_as_added(rt_adam *optimizer) {
    const uint64_t count = optimizer->count;
    rt_array *arrays = malloc(2 * count * sizeof *arrays);
    if (!arrays)
        return RT_OUT_OF_MEMORY();
    for (uint64_t i = 0; i < count; i++) {
        arrays[i] = optimizer->tensors[i].shared->parameter.value;
        arrays[count + i] = optimizer->tensors[i].shared->parameter.gradient;
    }
    const rt_status status = rt_bind(optimizer, arrays, arrays + count, count);
    free(arrays);
    return status;
}

static rt_status check_finite(rt_adam *optimizer, const char *role, const rt_array *arrays) {
    rt_queue *queue = &optimizer->queue;
    for (uint64_t i = 0; i < optimizer->count; i++)
        rt_queue_push_measurement(queue, &arrays[i], RT_MEASURE_LARGEST, i);
    RT_TRY(rt_queue_measure(queue, optimizer->extents, optimizer->count));
    for (uint64_t i = 0; i < optimizer->count; i++)
        if (!isfinite(optimizer->extents[i].largest))
            return rt_fail_at_bad_element(queue, &arrays[i], arrays[i].dtype, false,
                                          rt_label_of(optimizer, role, i), RT_ERROR_NONFINITE);
    return RT_OK;
}

static rt_status build(rt_adam *optimizer, const rt_parameter_list *list,
                       const rt_adam_options *options) {
    RT_TRY(rt_read_settings(options, &optimizer->settings));
    RT_TRY(allocate_tables(optimizer, list->count));
    RT_TRY(take_parameters(optimizer, list));
    RT_TRY(rt_queue_open(&optimizer->queue, list->items[0]->parameter.device, options->stream));
    RT_TRY(bind_as_added(optimizer));
    RT_TRY(rt_directions_create(optimizer));
    if (!rt_has_bound_state(optimizer)) {
        if (optimizer->settings.validation == RT_VALIDATION_FULL)
            RT_TRY(check_finite(optimizer, "value", optimizer->values));
        RT_TRY(check_finite(optimizer, "gradient", optimizer->gradients));
    }
    RT_TRY(rt_reductions_create(optimizer));
    RT_TRY(rt_start_reserve(optimizer));
    RT_TRY(rt_storage_create(optimizer, options->state_spill));
    if (!rt_has_bound_state(optimizer))
        RT_TRY(rt_start_slots(optimizer));
    optimizer->last_stats = (rt_step_stats){.gradient_norm = NAN, .clip_scale = 1};
    const bool gpu_decides = optimizer->settings.is_capturable && optimizer->queue.backend->launch;
    return gpu_decides ? rt_ledger_open(optimizer) : RT_OK;
}

rt_status rt_adam_create(const rt_parameter_list *parameters, const rt_adam_options *options,
                         rt_adam **optimizer) {
    RT_REQUIRE(optimizer);
    *optimizer = NULL;
    RT_REQUIRE(parameters);
    RT_REQUIRE(options);
    if (parameters->count == 0)
        return RT_REFUSE("an optimizer needs at least one parameter");
    rt_adam_options known;
    RT_TRY(rt_read_struct("rt_adam_options", options, RT_SIZE_THROUGH(rt_adam_options, reserved),
                          &known, sizeof known));
    rt_adam *made = calloc(1, sizeof *made);
    if (!made)
        return RT_OUT_OF_MEMORY();
    rt_turn_init(&made->turn);

    const rt_float_mode callers = rt_float_mode_enter();
    const rt_status status = build(made, parameters, &known);
    rt_float_mode_leave(callers);
    if (status == RT_OK)
        *optimizer = made;
    else
        destroy(made);
    return status;
}

rt_status rt_adam_release(rt_adam *optimizer) {
    RT_REQUIRE(optimizer);
    if (!rt_turn_is_abandoned(&optimizer->turn)) /* a half-changed copy may point at freed memory */
        destroy(optimizer);
    return RT_OK;
}
