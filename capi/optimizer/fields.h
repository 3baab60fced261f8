/* Finds the fields of an optimizer's tensors in memory. */
#ifndef RT_FIELDS_H
#define RT_FIELDS_H

#include "capi/optimizer/optimizer.h"

rt_layout rt_layout_of(const rt_adam *optimizer, uint64_t tensor);

/* A bit for each field that a tensor has room for, though bound state may not have them yet. */
unsigned rt_possible_fields(const rt_adam *optimizer, uint64_t tensor);

bool rt_has_field(const rt_adam *optimizer, uint64_t tensor, int field);

rt_array rt_field_of(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece, int field);

/* A span over a piece's value and state, in their formats. */
void rt_span_of_piece(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                      rt_span *span);

rt_array rt_measurable_slot(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece,
                            int slot);

#endif
