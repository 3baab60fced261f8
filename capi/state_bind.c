/* State in the caller's own arrays. */
#include <stdlib.h>
#include <string.h>

#include "capi/state_keys.h"

/* What the optimizer will have if every entry passes. */
typedef struct candidate {
    rt_adam *optimizer;
    const rt_array *arrays;
    uint64_t count;
    rt_state_key *keys;
    rt_extent *extents; /* 1 per entry */
    rt_piece *pieces;   /* 1 per tensor */
} candidate;

static rt_label label_of(const rt_adam *optimizer, rt_state_key key) {
    return rt_label_of(optimizer, rt_field_name(optimizer, key.field), key.tensor);
}

static rt_status take_entry(const candidate *candidate, const char *text, uint64_t entry) {
    rt_adam *optimizer = candidate->optimizer;
    const rt_array *array = &candidate->arrays[entry];
    rt_state_key *key = &candidate->keys[entry];
    RT_TRY(rt_parse_state_key(optimizer, text, true, key));
    int64_t count = 0;
    if (key->field == RT_STEP_FIELD)
        return rt_read_count(text, array, &count);
    const rt_array shape = rt_state_shape(optimizer, *key);
    if (array->data && array->dtype != shape.dtype)
        return RT_REFUSE("the state's '%.200s' has the wrong type", text);
    candidate->pieces[key->tensor].slots[key->field] = array->data;
    return rt_check_array(&optimizer->queue, array, shape.size, label_of(optimizer, *key));
}

static bool is_square(const candidate *candidate, uint64_t entry) {
    return candidate->optimizer->settings.rule->slots[candidate->keys[entry].field].is_square;
}

static rt_status check_numbers(const candidate *candidate) {
    rt_queue *queue = &candidate->optimizer->queue;
    for (uint64_t i = 0; i < candidate->count; i++)
        if (candidate->keys[i].field != RT_STEP_FIELD)
            rt_queue_push_measurement(
                queue, &candidate->arrays[i],
                is_square(candidate, i) ? RT_MEASURE_NONNEGATIVE : RT_MEASURE_LARGEST, i);
    RT_TRY(rt_queue_measure(queue, 1, candidate->extents, candidate->count));
    for (uint64_t i = 0; i < candidate->count; i++)
        if (!isfinite(candidate->extents[i].largest))
            return rt_fail_at_bad_element(
                queue, &candidate->arrays[i], candidate->arrays[i].dtype, is_square(candidate, i),
                label_of(candidate->optimizer, candidate->keys[i]), RT_ERROR_INVALID_ARGUMENT);
    return RT_OK;
}

static void commit(const candidate *candidate) {
    rt_adam *optimizer = candidate->optimizer;
    memcpy(optimizer->storage.pieces, candidate->pieces, optimizer->count * sizeof(rt_piece));
    for (uint64_t i = 0; i < candidate->count; i++) {
        const rt_state_key key = candidate->keys[i];
        if (key.field == RT_STEP_FIELD)
            memcpy(rt_count_of(optimizer, key.tensor), candidate->arrays[i].data, sizeof(int64_t));
        else
            optimizer->tensors[key.tensor].bounds = RT_UNKNOWN_BOUNDS;
    }
    rt_forget_listing(optimizer);
}

static rt_status check_and_bind(const candidate *candidate, const char *const *keys) {
    rt_adam *optimizer = candidate->optimizer;
    if (!candidate->keys || !candidate->extents || !candidate->pieces)
        return RT_OUT_OF_MEMORY();
    memcpy(candidate->pieces, optimizer->storage.pieces, optimizer->count * sizeof(rt_piece));
    for (uint64_t i = 0; i < candidate->count; i++)
        RT_TRY(take_entry(candidate, keys[i], i));
    if (rt_is_checked(optimizer))
        RT_TRY(check_numbers(candidate));
    RT_TRY(rt_hold_regions(optimizer, optimizer->values, optimizer->gradients, candidate->pieces));
    commit(candidate);
    return RT_OK;
}

static rt_status bind_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                            uint64_t count) {
    RT_REQUIRE(keys);
    RT_REQUIRE(arrays);
    if (optimizer->settings.state_storage != RT_STATE_BOUND)
        return RT_REFUSE("only an optimizer with RT_STATE_BOUND takes the caller's state");
    if (count > 1 + RT_FIELD_COUNT * optimizer->count)
        return RT_REFUSE("%" PRIu64 " entries are more than the state has", count);
    const candidate candidate = {optimizer,
                                 arrays,
                                 count,
                                 calloc(count + 1, sizeof(rt_state_key)),
                                 calloc(count + 1, sizeof(rt_extent)),
                                 calloc(optimizer->count, sizeof(rt_piece))};
    const rt_status status = check_and_bind(&candidate, keys);
    free(candidate.keys);
    free(candidate.extents);
    free(candidate.pieces);
    return status;
}

rt_status rt_adam_bind_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                             uint64_t count) {
    RT_RETURN_CHANGING(optimizer, bind_state(optimizer, keys, arrays, count));
}

rt_status rt_check_state_is_bound(const rt_adam *optimizer, uint64_t tensor) {
    const rt_settings *settings = &optimizer->settings;
    const double *options = settings->groups[optimizer->tensors[tensor].group].options;
    const unsigned needed =
        optimizer->values[tensor].size > 0 ? rt_needed_slots(settings->rule, options) : 0;
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        if (needed & RT_USES_SLOT_0 << slot && !rt_has_slot(optimizer, tensor, slot))
            return RT_REFUSE("%s is not bound",
                             rt_describe(label_of(optimizer, (rt_state_key){tensor, slot})).text);
    return RT_OK;
}
