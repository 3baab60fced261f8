#include "capi/state/convert.h"

#include <string.h>

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/rules/layout.h"

rt_stored_slot rt_slice_slot(const rt_stored_slot *slot, uint64_t begin, uint64_t size) {
    return (rt_stored_slot){
        rt_slice(&slot->elements, begin, size),
        rt_slice(&slot->scales, begin / RT_BLOCK_SIZE, rt_field_size(RT_SCALE_FIELD, size))};
}

static void copy(rt_array to, rt_array from) {
    memmove(to.data, from.data, from.size * rt_dtype_size(from.dtype));
}

rt_status rt_convert_slot(rt_queue *host, rt_stored_slot to, rt_stored_slot from, uint64_t begin,
                          bool is_square) {
    const rt_dtype to_type = to.elements.dtype, from_type = from.elements.dtype;
    if (to_type == from_type && rt_is_block_type(to_type)) {
        copy(to.elements, from.elements);
        copy(to.scales, from.scales);
        return RT_OK;
    }
    rt_queue_push(host, &(rt_span){.operands = {to.elements.data, from.elements.data},
                                   .extras = {to.scales.data, from.scales.data},
                                   .formats = {rt_slot_format(to_type), (rt_format)from_type},
                                   .size = from.elements.size,
                                   .random_offset = (uint32_t)begin,
                                   .uses = RT_READS_GRADIENT,
                                   .exact = from_type != to_type});
    return rt_queue_apply(host, is_square ? RT_FORMULA_COPY_SQUARES : RT_FORMULA_BLEND,
                          &(rt_constants){.own[RT_BLEND_GAIN] = 1}, 1);
}

void rt_convert_remainder(rt_array to, rt_array from) {
    if (!from.data)
        memset(to.data, 0, to.size * rt_dtype_size(to.dtype));
    else if (to.dtype == from.dtype)
        copy(to, from);
    else if (to.dtype == RT_INT8)
        for (uint64_t i = 0; i < to.size; i++)
            ((int8_t *)to.data)[i] = (int8_t)(((const int16_t *)from.data)[i] >> 8);
    else
        for (uint64_t i = 0; i < to.size; i++)
            ((int16_t *)to.data)[i] = (int16_t)(((const int8_t *)from.data)[i] * 256);
}

static rt_status decode(rt_queue *host, rt_stored_slot from, const rt_array *numbers) {
    const uint64_t size = from.elements.size, blocks = rt_field_size(RT_SCALE_FIELD, size);
    if (!rt_is_block_type(from.elements.dtype) || from.scales.dtype != RT_INT16 ||
        numbers->dtype != RT_FLOAT32)
        return RT_REFUSE("decoding takes 8-bit elements and int16 scales, and gives float32");
    if (size == 0)
        return RT_OK;
    RT_REQUIRE(from.elements.data && from.scales.data && numbers->data);
    RT_TRY(rt_check_memory(host, &from.scales, blocks, false, (rt_label){"argument", NULL, 1}));
    RT_TRY(rt_check_memory(host, numbers, size, false, (rt_label){"argument", NULL, 2}));
    const rt_array scales = rt_measurable(from.elements, from.scales);
    rt_extent extent;
    rt_queue_push_measurement(host, &scales, RT_MEASURE_LARGEST, 0);
    RT_TRY(rt_queue_measure(host, &extent, 1));
    if (!isfinite(extent.largest))
        return RT_REFUSE("a scale is beyond float32's range");
    return rt_convert_slot(host, (rt_stored_slot){.elements = *numbers}, from, 0, false);
}

rt_status rt_decode_state(const rt_array *slot, const rt_array *scales, const rt_array *numbers) {
    RT_REQUIRE(slot);
    RT_REQUIRE(scales);
    RT_REQUIRE(numbers);
    rt_queue *host = NULL;
    RT_TRY(rt_queue_borrow_host(&host));
    const rt_status status = decode(host, (rt_stored_slot){*slot, *scales}, numbers);
    rt_queue_return(host);
    return status;
}
