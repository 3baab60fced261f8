#include "capi/state/bind.h"

#include <stdlib.h>
#include <string.h>

#include "capi/optimizer/binding.h"
#include "capi/state/keys.h"
#include "capi/state/start.h"

/* What the optimizer will have if every entry passes. */
typedef struct candidate {
    rt_adam *optimizer;
    const rt_array *arrays;
    uint64_t count;
    rt_state_key *keys;
    rt_piece *pieces;     /* 1 per tensor */
    rt_array *measurable; /* RT_SLOT_LIMIT per tensor */
} candidate;

static rt_status take_entry(const candidate *candidate, const char *text, uint64_t entry) {
    rt_adam *optimizer = candidate->optimizer;
    const rt_array *array = &candidate->arrays[entry];
    rt_state_key *key = &candidate->keys[entry];
    RT_TRY(rt_parse_state_key(optimizer, text, entry ? key[-1].tensor : 0, key));
    if (rt_is_number_field(key->field))
        return rt_check_number(text, *key, array);
    if (!(rt_possible_fields(optimizer, key->tensor) >> key->field & 1))
        return rt_refuse_state_key(text);
    const rt_array shape = rt_state_shape(optimizer, *key);
    if (array->data && array->dtype != shape.dtype)
        return RT_REFUSE("the state's '%.200s' has the wrong type", text);
    rt_piece *piece = &candidate->pieces[key->tensor];
    piece->fields[key->field] = array->data;
    if (key->field < RT_REMAINDER_FIELD) {
        const int slot = key->field % RT_SLOT_LIMIT;
        candidate->measurable[key->tensor * RT_SLOT_LIMIT + slot] =
            rt_measurable_slot(optimizer, key->tensor, piece, slot);
    }
    return rt_check_memory(&optimizer->queue, array, shape.size,
                           optimizer->storage.spilling_process != 0,
                           rt_state_label(optimizer, *key));
}

/* The check has just measured the slots that were given, so the next step need not. */
static rt_bounds measured_bounds(const candidate *candidate, uint64_t tensor) {
    rt_bounds bounds = rt_unknown_bounds();
    for (int slot = 0; rt_is_checked(candidate->optimizer) && slot < RT_SLOT_LIMIT; slot++) {
        const uint64_t row = tensor * RT_SLOT_LIMIT + slot;
        if (candidate->measurable[row].data || !candidate->pieces[tensor].fields[slot])
            bounds.of[slot] = candidate->optimizer->extents[row].largest;
    }
    return bounds;
}

static void commit(const candidate *candidate) {
    rt_adam *optimizer = candidate->optimizer;
    memcpy(optimizer->storage.pieces, candidate->pieces, optimizer->count * sizeof(rt_piece));
    for (uint64_t i = 0; i < candidate->count; i++) {
        const rt_state_key key = candidate->keys[i];
        if (rt_is_number_field(key.field))
            memcpy(rt_number_of(optimizer, key), candidate->arrays[i].data, RT_NUMBER_BYTES);
        else
            optimizer->tensors[key.tensor].bounds = measured_bounds(candidate, key.tensor);
    }
    rt_forget_listing(optimizer);
}

static rt_status check_and_bind(const candidate *candidate, const char *const *keys) {
    rt_adam *optimizer = candidate->optimizer;
    if (!candidate->keys || !candidate->measurable || !candidate->pieces)
        return RT_OUT_OF_MEMORY();
    memcpy(candidate->pieces, optimizer->storage.pieces, optimizer->count * sizeof(rt_piece));
    for (uint64_t i = 0; i < candidate->count; i++)
        RT_TRY(take_entry(candidate, keys[i], i));
    if (rt_is_checked(optimizer))
        RT_TRY(rt_check_slot_numbers(optimizer, &optimizer->queue, candidate->measurable));
    RT_TRY(rt_hold_state(optimizer, candidate->pieces));
    commit(candidate);
    for (uint64_t i = 0; i < candidate->count; i++)
        if (candidate->keys[i].field < RT_REMAINDER_FIELD)
            RT_TRY(rt_start_slot(optimizer, candidate->keys[i].tensor,
                                 candidate->keys[i].field % RT_SLOT_LIMIT));
    return RT_OK;
}

static rt_status bind_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                            uint64_t count) {
    RT_REQUIRE(keys);
    RT_REQUIRE(arrays);
    if (!rt_has_bound_state(optimizer))
        return RT_REFUSE("only an optimizer with RT_STATE_BOUND takes the caller's state");
    RT_TRY(rt_check_average_is_out(optimizer));
    if (count > 1 + RT_FIELD_COUNT * optimizer->count)
        return RT_REFUSE("%" PRIu64 " entries are more than the state has", count);
    const candidate candidate = {optimizer,
                                 arrays,
                                 count,
                                 calloc(count + 1, sizeof(rt_state_key)),
                                 calloc(optimizer->count, sizeof(rt_piece)),
                                 calloc(optimizer->count * RT_SLOT_LIMIT, sizeof(rt_array))};
    const rt_status status = check_and_bind(&candidate, keys);
    free(candidate.keys);
    free(candidate.measurable);
    free(candidate.pieces);
    return status;
}

rt_status rt_adam_bind_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                             uint64_t count) {
    RT_RETURN_CHANGING(optimizer, bind_state(optimizer, keys, arrays, count));
}

rt_status rt_check_state_is_bound(const rt_adam *optimizer, uint64_t tensor) {
    const unsigned slots =
        rt_needed_slots(optimizer->settings.rule, rt_group_of(optimizer, tensor)->options);
    unsigned needed = rt_fields_for(rt_layout_of(optimizer, tensor), slots);
    for (int field = 0; optimizer->values[tensor].size > 0 && needed != 0; field++, needed >>= 1)
        if (needed & 1 && !optimizer->storage.pieces[tensor].fields[field])
            return RT_REFUSE(
                "%s is not bound",
                rt_describe(rt_state_label(optimizer, (rt_state_key){tensor, field})).text);
    return RT_OK;
}
