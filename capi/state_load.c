/* Loading the state: match every key and check every number, and only then copy. */
#include <stdlib.h>

#include "capi/proof.h"
#include "capi/state_keys.h"

enum { BLOCK_SIZE = 1 << 20 };

typedef struct load {
    rt_adam *optimizer;
    rt_queue *host;
    const rt_array **sources; /* RT_FIELD_COUNT per tensor, then the optimizer's */
    void *block;              /* converted elements on their way to a device */
} load;

static const rt_array **source_of(const load *load, uint64_t tensor, int field) {
    return &load->sources[tensor * RT_FIELD_COUNT + (uint64_t)field];
}

static int64_t count_in(const rt_array *array) {
    int64_t count = 0;
    (void)rt_read_count("", array, &count); /* it has been checked */
    return count;
}

static rt_status match_entry(const load *load, const char *text, const rt_array *array) {
    const rt_adam *optimizer = load->optimizer;
    rt_state_key key;
    RT_TRY(rt_parse_state_key(optimizer, text, false, &key));
    const rt_array **source = source_of(load, key.tensor, key.field);
    if (*source)
        return RT_REFUSE("the state has '%.200s' twice", text);
    *source = array;
    const uint64_t size = rt_state_shape(optimizer, key).size;
    if (!array->data && (size > 0 || array->size > 0))
        return RT_REFUSE("the state's '%.200s' is null", text);
    if (key.field != RT_STEP_FIELD)
        return rt_check_array(
            load->host, array, size,
            rt_label_of(optimizer, rt_field_name(optimizer, key.field), key.tensor));
    int64_t count = 0;
    return rt_read_count(text, array, &count);
}

static bool is_square(const load *load, int slot) {
    return load->optimizer->settings.rule->slots[slot].is_square;
}

#define FOR_EACH_SLOT(i, slot, optimizer)                                                          \
    for (uint64_t(i) = 0; (i) < (optimizer)->count; (i)++)                                         \
        for (int(slot) = 0; (slot) < RT_SLOT_LIMIT; (slot)++)                                      \
            if (rt_has_slot(optimizer, i, slot))

static rt_status check_complete(const load *load) {
    const rt_adam *optimizer = load->optimizer;
    if (!*source_of(load, optimizer->count, RT_STEP_FIELD))
        return RT_REFUSE("the state lacks 'step'");
    FOR_EACH_SLOT(i, slot, optimizer)
        if (!*source_of(load, i, slot))
            return RT_REFUSE("the state lacks '%s.%.200s'", rt_field_name(optimizer, slot),
                             optimizer->names[i]);
    return RT_OK;
}

/* Leaves each slot's largest magnitude in the optimizer's extents. */
static rt_status check_numbers(const load *load) {
    rt_adam *optimizer = load->optimizer;
    FOR_EACH_SLOT(i, slot, optimizer)
        rt_queue_push_measurement(load->host, *source_of(load, i, slot),
                                  is_square(load, slot) ? RT_MEASURE_NONNEGATIVE
                                                        : RT_MEASURE_LARGEST,
                                  i * RT_SLOT_LIMIT + (uint64_t)slot);
    RT_TRY(rt_queue_measure(load->host, 1, optimizer->extents, optimizer->count * RT_SLOT_LIMIT));
    FOR_EACH_SLOT(i, slot, optimizer) {
        const rt_dtype type = optimizer->values[i].dtype;
        if (!(optimizer->extents[i * RT_SLOT_LIMIT + slot].largest < rt_overflow_threshold(type)))
            return rt_fail_at_bad_element(load->host, *source_of(load, i, slot), type,
                                          is_square(load, slot),
                                          rt_label_of(optimizer, rt_field_name(optimizer, slot), i),
                                          RT_ERROR_INVALID_ARGUMENT);
    }
    return RT_OK;
}

/* Cannot fail: it pushes no more spans than check_numbers did. */
static rt_status convert(const load *load, int slot, rt_array to, rt_array from) {
    rt_queue_push(load->host, &(rt_span){.operands = {to.data, from.data},
                                         .size = from.size,
                                         .uses = RT_READS_GRADIENT,
                                         .value_type = (uint8_t)to.dtype,
                                         .gradient_type = (uint8_t)from.dtype,
                                         .exact = to.dtype != from.dtype});
    return rt_queue_apply(load->host,
                          is_square(load, slot) ? RT_FORMULA_COPY_SQUARES : RT_FORMULA_BLEND,
                          &(rt_constants){.first_gain = 1}, 1);
}

static rt_status copy_piece(const load *load, int slot, rt_array to, rt_array from) {
    if (!load->block)
        return convert(load, slot, to, from);
    for (uint64_t begin = 0; begin < to.size; begin += BLOCK_SIZE) {
        const uint64_t size = to.size - begin < BLOCK_SIZE ? to.size - begin : BLOCK_SIZE;
        RT_TRY(convert(load, slot, (rt_array){load->block, size, to.dtype},
                       rt_slice(&from, begin, size)));
        RT_TRY(rt_queue_copy(&load->optimizer->queue, rt_slice(&to, begin, size).data, load->block,
                             size * rt_dtype_size(to.dtype)));
    }
    return RT_OK;
}

static rt_status copy_in(const load *load) {
    rt_adam *optimizer = load->optimizer;
    optimizer->queue.write_lost = true; /* until the last copy has arrived */
    FOR_EACH_SLOT(i, slot, optimizer) {
        RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
            RT_TRY(copy_piece(
                load, slot, (rt_array){piece->slots[slot], piece->size, optimizer->values[i].dtype},
                rt_slice(*source_of(load, i, slot), piece->begin, piece->size)));
        optimizer->tensors[i].bounds.of[slot] =
            rt_round_up(optimizer->extents[i * RT_SLOT_LIMIT + slot].largest);
    }
    optimizer->queue.write_lost = false;

    optimizer->step_count = count_in(*source_of(load, optimizer->count, RT_STEP_FIELD));
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const rt_array *own = *source_of(load, i, RT_STEP_FIELD);
        optimizer->tensors[i].step_count = own ? count_in(own) : optimizer->step_count;
    }
    rt_forget_listing(optimizer);
    return RT_OK;
}

static rt_status check_and_copy(load *load, const char *const *keys, const rt_array *arrays,
                                uint64_t count) {
    const rt_adam *optimizer = load->optimizer;
    load->sources =
        (const rt_array **)calloc((optimizer->count + 1) * RT_FIELD_COUNT, sizeof *load->sources);
    const bool on_host = optimizer->queue.device.backend == RT_BACKEND_CPU;
    load->block = on_host ? NULL : malloc(BLOCK_SIZE * sizeof(double));
    if (!load->sources || (!on_host && !load->block))
        return RT_OUT_OF_MEMORY();
    for (uint64_t i = 0; i < count; i++)
        RT_TRY(match_entry(load, keys[i], &arrays[i]));
    RT_TRY(check_complete(load));
    RT_TRY(check_numbers(load));
    return copy_in(load);
}

static rt_status load_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                            uint64_t count) {
    RT_REQUIRE(keys);
    RT_REQUIRE(arrays);
    load load = {.optimizer = optimizer};
    RT_TRY(rt_queue_borrow((rt_device){RT_BACKEND_CPU, 0}, NULL, &load.host));
    const rt_status status = check_and_copy(&load, keys, arrays, count);
    rt_queue_return(load.host);
    free((void *)load.sources);
    free(load.block);
    return status;
}

rt_status rt_adam_load_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                             uint64_t count) {
    RT_RETURN_CHANGING(optimizer, load_state(optimizer, keys, arrays, count));
}
