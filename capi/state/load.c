/* Loading the state: match every key and check every number, and only then copy. */
#include <stdlib.h>
#include <string.h>

#include "capi/state/convert.h"
#include "capi/state/keys.h"
#include "capi/state/storage.h"

/* Elements go to a device through a buffer, this many at a time. */
enum { BATCH_SIZE = 1 << 20 };

typedef struct load {
    rt_adam *optimizer;
    rt_queue *host;
    rt_array *sources; /* RT_FIELD_COUNT per tensor, then the optimizer's; absent if not given */
    rt_array *measurable;
    double *buffer; /* NULL if the state is on the host */
} load;

#define FOR_EACH_SLOT(i, slot, optimizer)                                                          \
    for (uint64_t(i) = 0; (i) < (optimizer)->count; (i)++)                                         \
        for (int(slot) = 0; (slot) < RT_SLOT_LIMIT; (slot)++)                                      \
            if (rt_has_field(optimizer, i, slot))

static rt_array *source_of(const load *load, uint64_t tensor, int field) {
    return &load->sources[tensor * RT_FIELD_COUNT + (uint64_t)field];
}

static rt_stored_slot slot_source(const load *load, uint64_t tensor, int slot) {
    rt_stored_slot source = {.elements = *source_of(load, tensor, slot)};
    if (slot < RT_SLOT_LIMIT)
        source.scales = *source_of(load, tensor, RT_SCALE_FIELD + slot);
    return source;
}

static bool can_convert(const rt_adam *optimizer, int field, rt_dtype type) {
    if (field == RT_AVERAGE_FIELD)
        return rt_is_float_type(type);
    if (field >= RT_SCALE_FIELD)
        return type == RT_INT16 || (field == RT_REMAINDER_FIELD && type == RT_INT8);
    return rt_is_float_type(type) ||
           type == (rt_is_square(optimizer->settings.rule, field) ? RT_UINT8 : RT_INT8);
}

static rt_status match_entry(const load *load, const char *text, rt_array array) {
    static int64_t nowhere;
    const rt_adam *optimizer = load->optimizer;
    rt_state_key key;
    RT_TRY(rt_parse_state_key(optimizer, text, 0, &key));
    const int slot = rt_is_scale_field(key.field) ? key.field - RT_SCALE_FIELD : key.field;
    if ((slot < RT_SLOT_LIMIT || slot == RT_AVERAGE_FIELD) &&
        !rt_has_field(optimizer, key.tensor, slot))
        return rt_refuse_state_key(text);
    rt_array *source = source_of(load, key.tensor, key.field);
    if (source->data)
        return RT_REFUSE("the state has '%.200s' twice", text);
    if (!array.data && array.size > 0)
        return RT_REFUSE("the state's '%.200s' is null", text);
    *source = (rt_array){array.data ? array.data : &nowhere, array.size, array.dtype};
    if (rt_is_number_field(key.field))
        return rt_check_number(text, key, source);
    if (!can_convert(optimizer, key.field, array.dtype))
        return RT_REFUSE("the state's '%.200s' is not of a type that can be loaded; a slot takes "
                         "float32, the other floats, or its own kind of 8-bit blocks",
                         text);
    return rt_check_memory(load->host, source, rt_state_shape(optimizer, key).size, false,
                           rt_state_label(optimizer, key));
}

static bool is_given(const load *load, uint64_t tensor, int field) {
    return source_of(load, tensor, field)->data != NULL;
}

/* A state without an average is complete: the average then starts at the next step. */
static rt_status check_numbers_complete(const load *load) {
    const rt_adam *optimizer = load->optimizer;
    const rt_rule_definition *rule = optimizer->settings.rule;
    if (!is_given(load, optimizer->count, RT_STEP_FIELD))
        return RT_REFUSE("the state lacks 'step'");
    if (rt_has_modes(rule) && !is_given(load, optimizer->count, RT_MODE_FIELD))
        return RT_REFUSE("the state lacks 'mode'");
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const char *name = optimizer->names[i];
        if (is_given(load, i, RT_AVERAGE_FIELD) !=
            is_given(load, i, RT_RUNNING_FIELD + RT_EMA_COUNT))
            return RT_REFUSE(
                "the state must have both 'ema.%.200s' and 'ema_count.%.200s', or neither", name,
                name);
        for (int own = RT_FIRST_OWN_RUNNING; own < rule->running_count; own++)
            if (!is_given(load, i, RT_RUNNING_FIELD + own))
                return RT_REFUSE("the state lacks '%s.%.200s'", rule->running_names[own], name);
    }
    return RT_OK;
}

static rt_status check_complete(const load *load) {
    const rt_adam *optimizer = load->optimizer;
    RT_TRY(check_numbers_complete(load));
    FOR_EACH_SLOT(i, slot, optimizer) {
        const rt_stored_slot source = slot_source(load, i, slot);
        const char *name = optimizer->names[i],
                   *scale = rt_field_name(optimizer->settings.rule, RT_SCALE_FIELD + slot);
        if (!source.elements.data)
            return RT_REFUSE("the state lacks '%s.%.200s'",
                             rt_field_name(optimizer->settings.rule, slot), name);
        if (rt_is_block_type(source.elements.dtype) != (source.scales.data != NULL))
            return RT_REFUSE("the state must have '%s.%.200s' if, and only if, its slot is 8-bit",
                             scale, name);
        if (rt_has_field(optimizer, i, RT_SCALE_FIELD + slot) !=
            rt_is_block_type(rt_field_type(rt_layout_of(optimizer, i), slot)))
            return RT_REFUSE("the %s of '%.200s' is not bound", scale, name);
        load->measurable[i * RT_SLOT_LIMIT + slot] = rt_measurable(source.elements, source.scales);
    }
    return RT_OK;
}

static rt_status upload(const load *load, rt_array to, rt_array from) {
    if (!to.data || to.data == from.data)
        return RT_OK;
    return rt_queue_copy(&load->optimizer->queue, to.data, from.data,
                         to.size * rt_dtype_size(to.dtype));
}

/* Converts a range of one field of a piece. On the host this cannot fail: checking the numbers has
 * already made the queue large enough. */
static rt_status copy_batch(const load *load, rt_state_key key, rt_stored_slot to, uint64_t begin) {
    rt_stored_slot near = to;
    if (load->buffer) {
        near.elements.data = load->buffer;
        near.scales.data = load->buffer + BATCH_SIZE / 2; /* past the bytes that have scales */
    }
    const uint64_t size = to.elements.size;
    if (key.field == RT_REMAINDER_FIELD) {
        rt_convert_remainder(near.elements,
                             rt_slice(source_of(load, key.tensor, key.field), begin, size));
    } else if (!is_given(load, key.tensor, key.field)) {
        memset(near.elements.data, 0, size * rt_dtype_size(near.elements.dtype));
    } else {
        const rt_stored_slot from = slot_source(load, key.tensor, key.field);
        RT_TRY(rt_convert_slot(load->host, near, rt_slice_slot(&from, begin, size), begin,
                               rt_is_square(load->optimizer->settings.rule, key.field)));
    }
    RT_TRY(upload(load, to.elements, near.elements));
    return upload(load, to.scales, near.scales);
}

static rt_status copy_field(const load *load, rt_state_key key) {
    const rt_adam *optimizer = load->optimizer;
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, key.tensor) {
        rt_stored_slot to = {.elements = rt_field_of(optimizer, key.tensor, piece, key.field)};
        if (key.field < RT_SLOT_LIMIT)
            to.scales = rt_field_of(optimizer, key.tensor, piece, RT_SCALE_FIELD + key.field);
        const uint64_t end = to.elements.size;
        for (uint64_t at = 0, size = 0; at < end; at += size) {
            /* Pages may begin inside a block of the source. The rest of that goes on its own. */
            const uint64_t into_block = (piece->begin + at) % RT_BLOCK_SIZE;
            const uint64_t most = into_block > 0 ? RT_BLOCK_SIZE - into_block : BATCH_SIZE;
            size = end - at < most ? end - at : most;
            RT_TRY(copy_batch(load, key, rt_slice_slot(&to, at, size), piece->begin + at));
        }
    }
    return RT_OK;
}

static void copy_number(const load *load, rt_state_key key, const void *otherwise) {
    const void *given = source_of(load, key.tensor, key.field)->data;
    /* memmove, since the caller may hand back the addresses that rt_adam_state_entry gave. */
    memmove(rt_number_of(load->optimizer, key), given ? given : otherwise, RT_NUMBER_BYTES);
}

static rt_status copy_in(const load *load) {
    rt_adam *optimizer = load->optimizer;
    optimizer->queue.write_lost = true; /* until the last copy has arrived */
    for (uint64_t i = 0; i < optimizer->count; i++)
        for (int field = 0; field < RT_ARRAY_FIELDS; field++)
            if (!rt_is_scale_field(field) && rt_has_field(optimizer, i, field))
                RT_TRY(copy_field(load, (rt_state_key){i, field}));
    optimizer->queue.write_lost = false;

    const int64_t zero = 0; /* as a float64 too */
    copy_number(load, (rt_state_key){optimizer->count, RT_STEP_FIELD}, &zero);
    copy_number(load, (rt_state_key){optimizer->count, RT_MODE_FIELD}, &zero);
    for (uint64_t i = 0; i < optimizer->count; i++) {
        copy_number(load, (rt_state_key){i, RT_STEP_FIELD}, &optimizer->step_count);
        for (int field = RT_RUNNING_FIELD; field < RT_FIELD_COUNT; field++)
            copy_number(load, (rt_state_key){i, field}, &zero);
        optimizer->tensors[i].bounds = rt_unknown_bounds();
    }
    rt_guard_restart(&optimizer->guard);
    rt_forget_listing(optimizer);
    return RT_OK;
}

static rt_status check_and_copy(load *load, const char *const *keys, const rt_array *arrays,
                                uint64_t count) {
    rt_adam *optimizer = load->optimizer;
    const bool on_host = optimizer->queue.device.backend == RT_BACKEND_CPU;
    load->sources = calloc((optimizer->count + 1) * RT_FIELD_COUNT, sizeof(rt_array));
    load->measurable = calloc(optimizer->count * RT_SLOT_LIMIT, sizeof(rt_array));
    load->buffer = on_host ? NULL : malloc(BATCH_SIZE * sizeof(double));
    if (!load->sources || !load->measurable || (!on_host && !load->buffer))
        return RT_OUT_OF_MEMORY();
    for (uint64_t i = 0; i < count; i++)
        RT_TRY(match_entry(load, keys[i], arrays[i]));
    RT_TRY(check_complete(load));
    RT_TRY(rt_check_slot_numbers(optimizer, load->host, load->measurable));
    return copy_in(load);
}

static rt_status load_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                            uint64_t count) {
    RT_REQUIRE(keys);
    RT_REQUIRE(arrays);
    RT_TRY(rt_storage_check_owner(&optimizer->storage));
    RT_TRY(rt_check_average_is_out(optimizer));
    load load = {.optimizer = optimizer};
    RT_TRY(rt_queue_borrow_host(&load.host));
    const rt_status status = check_and_copy(&load, keys, arrays, count);
    rt_queue_return(load.host);
    free(load.sources);
    free(load.measurable);
    free(load.buffer);
    return status;
}

rt_status rt_adam_load_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                             uint64_t count) {
    RT_RETURN_CHANGING(optimizer, load_state(optimizer, keys, arrays, count));
}
