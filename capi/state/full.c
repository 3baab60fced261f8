/* Joins 16-bit values with their remainders, into the numbers that training follows. */
#include "capi/optimizer/fields.h"
#include "capi/state/average.h"

static rt_status check_destination(rt_queue *queue, const rt_array *full, uint64_t size,
                                   rt_label label) {
    if (full->data && full->dtype != RT_FLOAT32 && full->dtype != RT_FLOAT64)
        return RT_REFUSE("%s must be float32 or float64", rt_describe(label).text);
    return rt_check_memory(queue, full, size, false, label);
}

/* `remainder` may be absent. */
static void push_copy(rt_queue *queue, rt_array full, rt_array value, rt_array remainder) {
    const rt_layout layout = {.value_type = value.dtype,
                              .precision = remainder.dtype == RT_INT8 ? RT_PRECISION_INT8
                                                                      : RT_PRECISION_FLOAT32};
    rt_span span = rt_span_of_pair(&full, &value, RT_READS_GRADIENT);
    span.extras[RT_GRADIENT] = remainder.data;
    if (remainder.data)
        span.formats[RT_GRADIENT] = rt_value_format(layout);
    rt_queue_push(queue, &span);
}

static rt_status run_copies(rt_queue *queue) {
    return rt_queue_apply(queue, RT_FORMULA_BLEND, &(rt_constants){.own[RT_BLEND_GAIN] = 1}, 1);
}

static rt_status check_destinations(rt_adam *optimizer, const rt_array *full, uint64_t count) {
    RT_REQUIRE(full);
    RT_TRY(rt_check_one_each(optimizer, count, "arrays"));
    for (uint64_t i = 0; i < count; i++) {
        const rt_array *value = &optimizer->values[i];
        const rt_label label = rt_label_of(optimizer, "destination", i);
        RT_TRY(check_destination(&optimizer->queue, &full[i], value->size, label));
        if (full[i].data) /* only a step takes a bound value that is not aligned */
            RT_TRY(rt_check_array(&optimizer->queue, value, value->size,
                                  rt_label_of(optimizer, "value", i)));
        optimizer->regions[i] = rt_region_of(&full[i], true, label);
        RT_TRY(rt_check_clear_of(optimizer->regions[i], optimizer->held, optimizer->held_count));
    }
    return rt_check_overlap(optimizer->regions, count);
}

static rt_status copy_full_values(rt_adam *optimizer, const rt_array *full, uint64_t count) {
    RT_TRY(check_destinations(optimizer, full, count));
    RT_TRY(rt_check_not_torn(optimizer));
    for (uint64_t i = 0; i < count; i++)
        RT_FOR_EACH_PIECE(piece, &optimizer->storage, i) {
            const rt_array part = rt_slice(&full[i], piece->begin, piece->size);
            if (optimizer->stash.memory && rt_has_average(optimizer, i))
                push_copy(&optimizer->queue, part,
                          rt_field_of(optimizer, i, piece, RT_AVERAGE_FIELD), (rt_array){0});
            else
                push_copy(&optimizer->queue, part,
                          rt_slice(&optimizer->values[i], piece->begin, piece->size),
                          rt_field_of(optimizer, i, piece, RT_REMAINDER_FIELD));
        }
    return run_copies(&optimizer->queue);
}

rt_status rt_adam_full_values(rt_adam *optimizer, const rt_array *full, uint64_t count) {
    RT_RETURN_IN_TURN(optimizer, copy_full_values(optimizer, full, count));
}

static rt_status join(rt_queue *queue, const rt_array *value, const rt_array *remainder,
                      const rt_array *full) {
    if ((value->dtype != RT_BFLOAT16 && value->dtype != RT_FLOAT16) ||
        (remainder->dtype != RT_INT16 && remainder->dtype != RT_INT8))
        return RT_REFUSE(
            "joining takes a bfloat16 or float16 value, and an int16 or int8 remainder");
    if (value->size == 0 && remainder->size == 0 && full->size == 0)
        return RT_OK;
    RT_REQUIRE(value->data && remainder->data && full->data);
    rt_region regions[] = {
        rt_region_of(value, false, (rt_label){"the value", NULL, RT_UNNUMBERED}),
        rt_region_of(remainder, false, (rt_label){"the remainder", NULL, RT_UNNUMBERED}),
        rt_region_of(full, true, (rt_label){"the destination", NULL, RT_UNNUMBERED})};
    RT_TRY(rt_check_memory(queue, value, value->size, false, regions[0].label));
    RT_TRY(rt_check_memory(queue, remainder, value->size, true, regions[1].label));
    RT_TRY(check_destination(queue, full, value->size, regions[2].label));
    RT_TRY(rt_check_overlap(regions, 3));
    push_copy(queue, *full, *value, *remainder);
    return run_copies(queue);
}

rt_status rt_join_remainder(rt_device device, void *stream, const rt_array *value,
                            const rt_array *remainder, const rt_array *full) {
    RT_REQUIRE(value);
    RT_REQUIRE(remainder);
    RT_REQUIRE(full);
    rt_queue *queue = NULL;
    RT_TRY(rt_queue_borrow(device, stream, &queue));
    const rt_status status = join(queue, value, remainder, full);
    rt_queue_return(queue);
    return status;
}
