/* The arrays that make up a tensor's state, and their types and sizes under each precision. */
#ifndef RT_FIELDS_H
#define RT_FIELDS_H

#include <stdbool.h>

#include "kernels/batch.h"

/* The slots come first. */
enum {
    RT_SCALE_FIELD = RT_SLOT_LIMIT, /* one for each slot */
    RT_REMAINDER_FIELD = RT_SCALE_FIELD + RT_SLOT_LIMIT,
    RT_ARRAY_FIELDS,
    RT_STEP_FIELD = RT_ARRAY_FIELDS,
    RT_FIELD_COUNT
};

/* A range of a tensor's elements, with one run of memory for each field that it has. */
typedef struct rt_piece {
    uint64_t begin, size;
    void *fields[RT_ARRAY_FIELDS];
} rt_piece;

static inline bool rt_is_block_type(rt_dtype type) { return type == RT_INT8 || type == RT_UINT8; }

static inline bool rt_is_scale_field(int field) {
    return field >= RT_SCALE_FIELD && field < RT_REMAINDER_FIELD;
}

/* The size of a field over so many of a tensor's elements. */
static inline uint64_t rt_field_size(int field, uint64_t elements) {
    return rt_is_scale_field(field) ? (elements + RT_BLOCK_SIZE - 1) / RT_BLOCK_SIZE : elements;
}

/* A bit for each field that a tensor needs, given its RT_USES_SLOT bits. */
unsigned rt_needed_fields(const rt_adam *optimizer, uint64_t tensor, unsigned slots);

/* Those that it has room for, though bound state may not have them yet. */
unsigned rt_possible_fields(const rt_adam *optimizer, uint64_t tensor);

bool rt_has_field(const rt_adam *optimizer, uint64_t tensor, int field);
bool rt_is_square(const rt_adam *optimizer, int field);
const char *rt_field_name(const rt_adam *optimizer, int field);
rt_dtype rt_field_type(const rt_adam *optimizer, uint64_t tensor, int field);

rt_array rt_field_of(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece, int field);

/* The format in which a step keeps a slot of this type. */
static inline rt_format rt_slot_format(rt_dtype type) {
    return (rt_format)(type == RT_BFLOAT16 ? RT_FORMAT_STOCHASTIC_BFLOAT16 : type);
}

/* A span over a piece's value and state, in their formats. */
rt_span rt_span_of_piece(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece);

/* What to measure to bound a slot: its own array or, for blocks, their scales under its type. */
static inline rt_array rt_measurable(rt_array slot, rt_array scales) {
    return rt_is_block_type(slot.dtype) ? (rt_array){scales.data, scales.size, slot.dtype} : slot;
}
rt_array rt_measurable_slot(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                            int slot);

#endif
