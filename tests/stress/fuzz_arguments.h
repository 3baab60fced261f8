/* The arguments of the fuzzer's calls: mostly right, and now and then wrong. Rules and their
 * options come from the library's own descriptions, so a new one is fuzzed as soon as it is
 * registered. */
#ifndef FUZZ_ARGUMENTS_H
#define FUZZ_ARGUMENTS_H

#include "fuzz_world.h"

rt_rule_info describe_rule(rt_rule rule);
rt_option_info describe_option(rt_rule rule, uint64_t index);
bool has_factors(rt_rule rule);

/* Returns the rule that it began with. The overrides are valid until the next call. */
rt_rule draw_options(rt_adam_options *options);
rt_override draw_override(rt_rule rule, uint64_t group_count);

enum { MOST_AXES = 4 };

typedef struct shape {
    uint64_t size, rank, lengths[MOST_AXES], strides[MOST_AXES];
} shape;

shape draw_shape(rt_rule rule);

/* The elements of a parameter's field, or -1 if one of this shape does not keep it. */
int64_t size_of_field(rt_rule rule, const rt_field_info *field, const shape *of);

rt_array draw_sparse_rows(uint64_t size);

/* The floats that a gradient holds, whether it is sparse or dense. */
rt_array numbers_of(rt_array gradient);

/* Their context is to be the optimizer. */
rt_products draw_products(void);

/* The product that follows so many others fails. With -1, none does. */
void fail_product_after(int count);

void spoil(state *spoiled);

#endif
