/* The fields of a parameter's state: the arrays that it is stored in. Their names, types and sizes
 * follow from the rule, the value's type and shape, and the state's precision. */
#ifndef RT_LAYOUT_H
#define RT_LAYOUT_H

#include "kernels/reductions/job.h"
#include "kernels/rules/table.h"

/* The slots come first. The fields after the arrays are single numbers, which are on the host. */
enum {
    RT_SCALE_FIELD = RT_SLOT_LIMIT, /* one for each slot */
    RT_REMAINDER_FIELD = RT_SCALE_FIELD + RT_SLOT_LIMIT,
    RT_AVERAGE_FIELD,
    RT_ARRAY_FIELDS,
    RT_STEP_FIELD = RT_ARRAY_FIELDS,
    RT_MODE_FIELD,    /* only the optimizer itself has this one */
    RT_RUNNING_FIELD, /* one for each running number */
    RT_FIELD_COUNT = RT_RUNNING_FIELD + RT_RUNNING_LIMIT
};

typedef struct rt_layout {
    const rt_rule_definition *rule;
    rt_dtype value_type;
    rt_state_precision precision;
    /* If the parameter keeps factors, the lengths of its rows and of its columns. */
    bool is_factored;
    uint64_t line_lengths[2];
} rt_layout;

static inline bool rt_is_block_type(rt_dtype type) { return type == RT_INT8 || type == RT_UINT8; }

static inline bool rt_is_scale_field(int field) {
    return field >= RT_SCALE_FIELD && field < RT_REMAINDER_FIELD;
}

static inline bool rt_is_number_field(int field) { return field >= RT_ARRAY_FIELDS; }

/* The size of a field that is not a factor, over so many of a tensor's elements. */
static inline uint64_t rt_field_size(int field, uint64_t elements) {
    return rt_is_scale_field(field) ? (elements + RT_BLOCK_SIZE - 1) / RT_BLOCK_SIZE : elements;
}

/* The same for any field. A factored tensor is always one piece. */
static inline uint64_t rt_stored_size(rt_layout layout, int field, uint64_t elements) {
    const bool is_factor =
        layout.is_factored && field >= RT_FIRST_FACTOR_SLOT && field < RT_SLOT_LIMIT;
    return is_factor && elements > 0 ? elements / layout.line_lengths[field - RT_FIRST_FACTOR_SLOT]
                                     : rt_field_size(field, elements);
}

static inline bool rt_is_square(const rt_rule_definition *rule, int field) {
    return field < RT_SLOT_LIMIT && rule->slots[field].is_square;
}

/* NULL for a running number or a slot that the rule does not have, and for that slot's scales. */
static inline const char *rt_field_name(const rt_rule_definition *rule, int field) {
    switch (field) {
    case RT_REMAINDER_FIELD: return "remainder";
    case RT_AVERAGE_FIELD: return "ema";
    case RT_STEP_FIELD: return "step";
    case RT_MODE_FIELD: return "mode";
    default: break;
    }
    if (field >= RT_RUNNING_FIELD)
        return rule->running_names[field - RT_RUNNING_FIELD];
    const rt_slot_definition *slot = &rule->slots[field % RT_SLOT_LIMIT];
    return slot->name && rt_is_scale_field(field) ? slot->scale_name : slot->name;
}

/* A bit for each slot that is stored in 8-bit blocks. The slot that eval mode adds to the values
 * never is: it does not decay, so 8-bit rounding errors would pile up until they swamped it. */
static inline unsigned rt_slots_in_blocks(rt_layout layout) {
    const int exempt = layout.rule->evaluation.slot;
    return layout.precision != RT_PRECISION_INT8 ? 0 : exempt < 0 ? ~0U : ~(1U << exempt);
}

/* A bit for each array that a tensor with these RT_USES_SLOT and RT_KEEPS_AVERAGE bits has. */
static inline unsigned rt_fields_for(rt_layout layout, unsigned slots) {
    unsigned fields = (slots & ~(unsigned)RT_KEEPS_AVERAGE) >> RT_SLOT;
    if (layout.rule->is_factored && fields != 0)
        fields = layout.is_factored ? 3U << RT_FIRST_FACTOR_SLOT : 1U << RT_UNFACTORED_SLOT;
    return fields | (fields & rt_slots_in_blocks(layout)) << RT_SCALE_FIELD |
           (rt_dtype_size(layout.value_type) == 2 ? 1U << RT_REMAINDER_FIELD : 0) |
           (slots & RT_KEEPS_AVERAGE ? 1U << RT_AVERAGE_FIELD : 0);
}

/* Of a field that is an array. */
static inline rt_dtype rt_field_type(rt_layout layout, int field) {
    const bool is_int8 = layout.precision == RT_PRECISION_INT8;
    const rt_dtype wide = layout.value_type == RT_FLOAT64 ? RT_FLOAT64 : RT_FLOAT32;
    if (field == RT_AVERAGE_FIELD)
        return wide;
    if (field >= RT_SCALE_FIELD)
        return field == RT_REMAINDER_FIELD && is_int8 ? RT_INT8 : RT_INT16;
    if (rt_slots_in_blocks(layout) >> field & 1)
        return rt_is_square(layout.rule, field) ? RT_UINT8 : RT_INT8;
    return layout.precision == RT_PRECISION_FLOAT32 ? wide : RT_BFLOAT16;
}

/* The array to measure for a bound on a slot. For int8 it is the scales, labelled with the slot's
 * type so that the kernel knows how to read them. */
static inline rt_array rt_measurable(rt_array slot, rt_array scales) {
    return rt_is_block_type(slot.dtype) ? (rt_array){scales.data, scales.size, slot.dtype} : slot;
}

/* The format in which a step keeps a slot of this type. */
static inline rt_format rt_slot_format(rt_dtype type) {
    return (rt_format)(type == RT_BFLOAT16 ? RT_FORMAT_STOCHASTIC_BFLOAT16 : type);
}

/* The format of the value, together with any remainder. */
static inline rt_format rt_value_format(rt_layout layout) {
    const bool is_int8 = layout.precision == RT_PRECISION_INT8;
    if (layout.value_type == RT_BFLOAT16)
        return is_int8 ? RT_FORMAT_BFLOAT16_AND_INT8 : RT_FORMAT_BFLOAT16_AND_INT16;
    if (layout.value_type == RT_FLOAT16)
        return is_int8 ? RT_FORMAT_FLOAT16_AND_INT8 : RT_FORMAT_FLOAT16_AND_INT16;
    return (rt_format)layout.value_type;
}

#endif
