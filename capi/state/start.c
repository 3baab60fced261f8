#include "capi/state/start.h"

#include <stdlib.h>
#include <string.h>

#include "capi/state/convert.h"
#include "capi/state/storage.h"

/* Elements pass between host and device this many at a time. A multiple of RT_BLOCK_SIZE. */
enum { BATCH_SIZE = 1 << 16 };

typedef struct rt_start_scratch {
    rt_queue host;
    double numbers[BATCH_SIZE], elements[BATCH_SIZE];
    int16_t scales[BATCH_SIZE / RT_BLOCK_SIZE];
} rt_start_scratch;

typedef struct filling {
    rt_adam *optimizer;
    uint64_t tensor;
    int slot;
    double value;
    rt_start_scratch *scratch;
    bool is_all_zeros;
} filling;

static uint64_t bytes_in(rt_array array) { return array.size * rt_dtype_size(array.dtype); }

static rt_status look_for_nonzero(filling *filling, rt_stored_slot batch, uint64_t begin) {
    (void)begin;
    const char *bytes = (const char *)filling->scratch->elements;
    RT_TRY(rt_queue_copy(&filling->optimizer->queue, filling->scratch->elements,
                         batch.elements.data, bytes_in(batch.elements)));
    if (bytes[0] != 0 || memcmp(bytes, bytes + 1, bytes_in(batch.elements) - 1) != 0)
        filling->is_all_zeros = false;
    return RT_OK;
}

static rt_status write_value(filling *filling, rt_stored_slot batch, uint64_t begin) {
    rt_adam *optimizer = filling->optimizer;
    const rt_array numbers = {filling->scratch->numbers, batch.elements.size, RT_FLOAT64};
    for (uint64_t i = 0; i < numbers.size; i++)
        filling->scratch->numbers[i] = filling->value;
    rt_stored_slot near = batch;
    near.elements.data = filling->scratch->elements;
    near.scales.data = filling->scratch->scales;
    RT_TRY(rt_convert_slot(&filling->scratch->host, near, (rt_stored_slot){.elements = numbers},
                           begin, rt_is_square(optimizer->settings.rule, filling->slot)));
    if (batch.scales.data)
        RT_TRY(rt_queue_copy(&optimizer->queue, batch.scales.data, near.scales.data,
                             bytes_in(batch.scales)));
    return rt_queue_copy(&optimizer->queue, batch.elements.data, near.elements.data,
                         bytes_in(batch.elements));
}

static rt_status for_each_batch(filling *filling,
                                rt_status (*visit)(struct filling *, rt_stored_slot, uint64_t)) {
    const rt_adam *optimizer = filling->optimizer;
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, filling->tensor) {
        const rt_stored_slot whole = {
            rt_field_of(optimizer, filling->tensor, piece, filling->slot),
            rt_field_of(optimizer, filling->tensor, piece, RT_SCALE_FIELD + filling->slot)};
        for (uint64_t at = 0; at < piece->size; at += BATCH_SIZE) {
            const uint64_t size = piece->size - at < BATCH_SIZE ? piece->size - at : BATCH_SIZE;
            RT_TRY(visit(filling, rt_slice_slot(&whole, at, size), piece->begin + at));
        }
    }
    return RT_OK;
}

static bool has_whole_slot(const rt_adam *optimizer, uint64_t tensor, int slot) {
    return rt_has_field(optimizer, tensor, slot) &&
           (optimizer->settings.state_precision != RT_PRECISION_INT8 ||
            rt_has_field(optimizer, tensor, RT_SCALE_FIELD + slot));
}

rt_status rt_start_reserve(rt_adam *optimizer) {
    bool is_needed = false;
    for (int slot = 0; slot < optimizer->settings.rule->slot_count; slot++)
        is_needed |= optimizer->settings.rule->slots[slot].starts_at != RT_NO_OPTION;
    if (!is_needed)
        return RT_OK;
    rt_start_scratch *scratch = optimizer->start_scratch = malloc(sizeof *scratch);
    if (!scratch)
        return RT_OUT_OF_MEMORY();
    RT_TRY(rt_queue_open(&scratch->host, (rt_device){RT_BACKEND_CPU, 0}, NULL));
    /* A first span makes the queue allocate the room that later ones use. */
    return rt_zero_arrays(&scratch->host, &(rt_array){scratch->numbers, 1, RT_FLOAT64}, 1);
}

void rt_start_release(rt_adam *optimizer) {
    if (optimizer->start_scratch)
        rt_queue_close(&optimizer->start_scratch->host);
    free(optimizer->start_scratch);
}

rt_status rt_start_slot(rt_adam *optimizer, uint64_t tensor, int slot) {
    const int option = optimizer->settings.rule->slots[slot].starts_at;
    const double value =
        option == RT_NO_OPTION ? 0 : rt_group_of(optimizer, tensor)->options[option];
    if (value == 0 || optimizer->tensors[tensor].step_count != 0 ||
        !has_whole_slot(optimizer, tensor, slot))
        return RT_OK;
    filling filling = {optimizer, tensor, slot, value, optimizer->start_scratch, true};
    RT_TRY(for_each_batch(&filling, look_for_nonzero));
    if (!filling.is_all_zeros)
        return RT_OK;
    RT_TRY(rt_storage_check_owner(&optimizer->storage));
    optimizer->tensors[tensor].bounds = rt_unknown_bounds();
    return for_each_batch(&filling, write_value);
}

rt_status rt_start_slots(rt_adam *optimizer) {
    for (int slot = 0; slot < optimizer->settings.rule->slot_count; slot++)
        for (uint64_t i = 0; i < optimizer->count; i++)
            RT_TRY(rt_start_slot(optimizer, i, slot));
    return RT_OK;
}

bool rt_is_start_option(const rt_rule_definition *rule, const char *name) {
    for (int slot = 0; slot < rule->slot_count; slot++) {
        const int option = rule->slots[slot].starts_at;
        if (option != RT_NO_OPTION && strcmp(name, rule->options[option].name) == 0)
            return true;
    }
    return false;
}
