#include "capi/state/fields.h"

#include "capi/optimizer/optimizer.h"

static bool is_int8(const rt_adam *optimizer) {
    return optimizer->settings.state_precision == RT_PRECISION_INT8;
}

static rt_dtype value_type(const rt_adam *optimizer, uint64_t tensor) {
    return optimizer->tensors[tensor].shared->parameter.value.dtype;
}

static bool has_remainder(const rt_adam *optimizer, uint64_t tensor) {
    return rt_dtype_size(value_type(optimizer, tensor)) == 2;
}

unsigned rt_needed_fields(const rt_adam *optimizer, uint64_t tensor, unsigned slots) {
    const unsigned fields = slots >> RT_SLOT;
    return fields | (is_int8(optimizer) ? fields << RT_SCALE_FIELD : 0) |
           (has_remainder(optimizer, tensor) ? 1U << RT_REMAINDER_FIELD : 0);
}

unsigned rt_possible_fields(const rt_adam *optimizer, uint64_t tensor) {
    return rt_needed_fields(optimizer, tensor, rt_group_of(optimizer, tensor)->slots);
}

bool rt_has_field(const rt_adam *optimizer, uint64_t tensor, int field) {
    if (rt_has_bound_state(optimizer))
        return optimizer->storage.pieces[tensor].fields[field] != NULL;
    return rt_possible_fields(optimizer, tensor) >> field & 1;
}

bool rt_is_square(const rt_adam *optimizer, int field) {
    return field < RT_SLOT_LIMIT && optimizer->settings.rule->slots[field].is_square;
}

const char *rt_field_name(const rt_adam *optimizer, int field) {
    const rt_slot_row *slots = optimizer->settings.rule->slots;
    if (field < RT_SLOT_LIMIT)
        return slots[field].name;
    if (rt_is_scale_field(field))
        return slots[field - RT_SCALE_FIELD].scale_name;
    return field == RT_REMAINDER_FIELD ? "remainder" : "step";
}

rt_dtype rt_field_type(const rt_adam *optimizer, uint64_t tensor, int field) {
    if (field == RT_STEP_FIELD)
        return RT_INT64;
    if (field >= RT_SCALE_FIELD)
        return field == RT_REMAINDER_FIELD && is_int8(optimizer) ? RT_INT8 : RT_INT16;
    if (is_int8(optimizer))
        return rt_is_square(optimizer, field) ? RT_UINT8 : RT_INT8;
    if (optimizer->settings.state_precision == RT_PRECISION_BFLOAT16)
        return RT_BFLOAT16;
    return value_type(optimizer, tensor) == RT_FLOAT64 ? RT_FLOAT64 : RT_FLOAT32;
}

rt_array rt_field_of(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece, int field) {
    return (rt_array){piece->fields[field], rt_field_size(field, piece->size),
                      rt_field_type(optimizer, tensor, field)};
}

rt_array rt_measurable_slot(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                            int slot) {
    const rt_array scales = rt_field_of(optimizer, tensor, piece, RT_SCALE_FIELD + slot);
    return rt_measurable(rt_field_of(optimizer, tensor, piece, slot), scales);
}

static rt_format value_format(const rt_adam *optimizer, uint64_t tensor) {
    const rt_dtype type = value_type(optimizer, tensor);
    if (type == RT_BFLOAT16)
        return is_int8(optimizer) ? RT_FORMAT_BFLOAT16_AND_INT8 : RT_FORMAT_BFLOAT16_AND_INT16;
    if (type == RT_FLOAT16)
        return is_int8(optimizer) ? RT_FORMAT_FLOAT16_AND_INT8 : RT_FORMAT_FLOAT16_AND_INT16;
    return (rt_format)type;
}

rt_span rt_span_of_piece(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece) {
    rt_span span = {.operands[RT_VALUE] =
                        rt_slice(&optimizer->values[tensor], piece->begin, 0).data,
                    .extras[RT_VALUE] = piece->fields[RT_REMAINDER_FIELD],
                    .formats[RT_VALUE] = value_format(optimizer, tensor),
                    .size = piece->size,
                    .random_offset = optimizer->tensors[tensor].name_hash + (uint32_t)piece->begin};
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++) {
        span.operands[RT_SLOT + slot] = piece->fields[slot];
        span.extras[RT_SLOT + slot] = piece->fields[RT_SCALE_FIELD + slot];
        span.formats[RT_SLOT + slot] = rt_slot_format(rt_field_type(optimizer, tensor, slot));
    }
    return span;
}
