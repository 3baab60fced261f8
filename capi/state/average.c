/* Swaps the average into the values, and out again. The values wait in a copy, so the state is
 * never touched and nothing is lost to rounding. */
#include "capi/state/average.h"

#include <stdlib.h>

#include "capi/optimizer/fields.h"
#include "capi/state/spill.h"

bool rt_has_average(const rt_adam *optimizer, uint64_t tensor) {
    return optimizer->tensors[tensor].running.of[RT_EMA_COUNT] > 0 &&
           rt_has_field(optimizer, tensor, RT_AVERAGE_FIELD);
}

/* The bytes of a value that the average replaces. */
static uint64_t replaced_bytes(const rt_adam *optimizer, uint64_t tensor) {
    const rt_array *value = &optimizer->values[tensor];
    return rt_has_average(optimizer, tensor) ? value->size * rt_dtype_size(value->dtype) : 0;
}

static rt_status open_stash(rt_adam *optimizer) {
    rt_stash *stash = &optimizer->stash;
    uint64_t bytes = 1;
    for (uint64_t i = 0; i < optimizer->count; i++)
        bytes += replaced_bytes(optimizer, i);
    const char *place = optimizer->storage.spill_place;
    void *memory = place ? NULL : malloc(bytes);
    if (place)
        RT_TRY(rt_spill_open(&optimizer->queue, place, bytes, &memory));
    if (!memory)
        return RT_OUT_OF_MEMORY();
    if (!place)
        rt_cpu_advise_huge_pages(memory, bytes);
    *stash = (rt_stash){memory, bytes};
    return RT_OK;
}

void rt_release_stash(rt_adam *optimizer) {
    rt_stash *stash = &optimizer->stash;
    if (stash->memory && optimizer->storage.spill_place)
        rt_spill_close(&optimizer->queue, stash->memory, stash->bytes);
    else
        free(stash->memory);
    *stash = (rt_stash){0};
}

static rt_status copy_values(rt_adam *optimizer, bool to_stash) {
    char *stashed = optimizer->stash.memory;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const uint64_t bytes = replaced_bytes(optimizer, i);
        void *value = optimizer->values[i].data;
        if (bytes > 0)
            RT_TRY(rt_queue_copy(&optimizer->queue, to_stash ? stashed : value,
                                 to_stash ? value : stashed, bytes));
        stashed += bytes;
    }
    return RT_OK;
}

/* A 16-bit value gets the nearest number. Its remainder is left for when it comes back. */
static rt_status write_average(rt_adam *optimizer) {
    for (uint64_t i = 0; i < optimizer->count; i++)
        RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
            if (replaced_bytes(optimizer, i) > 0) {
                const rt_array value = rt_slice(&optimizer->values[i], piece->begin, piece->size);
                const rt_array average = rt_field_of(optimizer, i, piece, RT_AVERAGE_FIELD);
                const rt_span span = rt_span_of_pair(&value, &average, RT_READS_GRADIENT);
                rt_queue_push(&optimizer->queue, &span);
            }
    return rt_queue_apply(&optimizer->queue, RT_FORMULA_BLEND,
                          &(rt_constants){.own[RT_BLEND_GAIN] = 1}, 1);
}

static bool keeps_average(const rt_adam *optimizer) {
    for (uint64_t i = 0; i < optimizer->settings.group_count; i++)
        if (optimizer->settings.groups[i].slots & RT_KEEPS_AVERAGE)
            return true;
    return false;
}

static rt_status swap_in(rt_adam *optimizer) {
    if (!keeps_average(optimizer))
        return RT_REFUSE("the optimizer keeps no average; make it with an ema_decay");
    RT_TRY(rt_check_average_is_out(optimizer));
    RT_TRY(rt_check_not_torn(optimizer));
    RT_TRY(open_stash(optimizer));
    rt_status status = copy_values(optimizer, true);
    if (status == RT_OK)
        status = write_average(optimizer);
    if (status != RT_OK)
        rt_release_stash(optimizer);
    return status;
}

static rt_status swap_out(rt_adam *optimizer) {
    if (optimizer->stash.memory)
        RT_TRY(copy_values(optimizer, false));
    rt_release_stash(optimizer);
    return RT_OK;
}

rt_status rt_adam_swap_in_average(rt_adam *optimizer) {
    RT_RETURN_CHANGING(optimizer, swap_in(optimizer));
}

rt_status rt_adam_swap_out_average(rt_adam *optimizer) {
    RT_RETURN_CHANGING(optimizer, swap_out(optimizer));
}
