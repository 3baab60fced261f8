#include "capi/optimizer/fields.h"

rt_layout rt_layout_of(const rt_adam *optimizer, uint64_t tensor) {
    rt_layout layout = {.rule = optimizer->settings.rule,
                        .value_type = optimizer->values[tensor].dtype,
                        .precision = optimizer->settings.state_precision};
    const rt_shape *shape = &optimizer->tensors[tensor].shared->shape;
    layout.is_factored = layout.rule->is_factored && shape->rank >= 2;
    if (layout.is_factored) {
        layout.line_lengths[RT_ROWS] = shape->axes[shape->rank - 1].length;
        layout.line_lengths[RT_COLUMNS] = shape->axes[shape->rank - 2].length;
    }
    return layout;
}

unsigned rt_possible_fields(const rt_adam *optimizer, uint64_t tensor) {
    return rt_fields_for(rt_layout_of(optimizer, tensor), rt_group_of(optimizer, tensor)->slots);
}

bool rt_has_field(const rt_adam *optimizer, uint64_t tensor, int field) {
    if (rt_has_bound_state(optimizer))
        return optimizer->storage.pieces[tensor].fields[field] != NULL;
    return rt_possible_fields(optimizer, tensor) >> field & 1;
}

rt_array rt_field_of(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece, int field) {
    const rt_layout layout = rt_layout_of(optimizer, tensor);
    return (rt_array){piece->fields[field], rt_stored_size(layout, field, piece->size),
                      rt_field_type(layout, field)};
}

rt_array rt_measurable_slot(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                            int slot) {
    const rt_array scales = rt_field_of(optimizer, tensor, piece, RT_SCALE_FIELD + slot);
    return rt_measurable(rt_field_of(optimizer, tensor, piece, slot), scales);
}

/* Fills the span in place. gcc would build a compound literal on the stack and copy it, and loading
 * what was just stored stalls the CPU. */
void rt_span_of_piece(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                      rt_span *span) {
    const rt_layout layout = rt_layout_of(optimizer, tensor);
    *span = (rt_span){0};
    span->operands[RT_VALUE] = rt_slice(&optimizer->values[tensor], piece->begin, 0).data;
    span->extras[RT_VALUE] = piece->fields[RT_REMAINDER_FIELD];
    span->formats[RT_VALUE] = rt_value_format(layout);
    span->average = piece->fields[RT_AVERAGE_FIELD];
    span->size = piece->size;
    span->random_offset = optimizer->tensors[tensor].name_hash + (uint32_t)piece->begin;
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++) {
        span->operands[RT_SLOT + slot] = piece->fields[slot];
        span->extras[RT_SLOT + slot] = piece->fields[RT_SCALE_FIELD + slot];
        span->formats[RT_SLOT + slot] = rt_slot_format(rt_field_type(layout, slot));
    }
}
