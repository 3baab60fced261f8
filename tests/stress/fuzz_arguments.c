#include "fuzz_arguments.h"

#include <math.h>
#include <string.h>

#include "../native/c/products.h"

/* ---- Rules and options ----------------------------------------------------------------------- */

rt_rule_info describe_rule(rt_rule rule) {
    rt_rule_info info = {.struct_size = sizeof info};
    OK(rt_describe_rule(rule, &info));
    return info;
}

rt_option_info describe_option(rt_rule rule, uint64_t index) {
    rt_option_info info = {.struct_size = sizeof info};
    OK(rt_describe_option(rule, index, &info));
    return info;
}

static rt_slot_info describe_slot(rt_rule rule, uint64_t index) {
    rt_slot_info info = {.struct_size = sizeof info};
    OK(rt_describe_slot(rule, index, &info));
    return info;
}

bool has_factors(rt_rule rule) {
    for (uint64_t i = describe_rule(rule).slot_count; i-- > 0;)
        if (describe_slot(rule, i).averaged_axis)
            return true;
    return false;
}

static rt_rule draw_rule(void) {
    int32_t count = 0;
    OK(rt_rule_count(&count));
    return (rt_rule)draw(count);
}

rt_override draw_override(rt_rule rule, uint64_t group_count) {
    static const char *const others[] = {"spike_factor", "max_consecutive_skips", "", NULL};
    const uint64_t group = (uint64_t)draw(group_count + 1 + rarely()) - 1;
    if (draw(8) == 7)
        return (rt_override){group, PICK(others), draw_number(2)};
    const rt_rule owner = rarely() ? draw_rule() : rule;
    const rt_option_info option = describe_option(owner, draw(describe_rule(owner).option_count));
    if (option.is_flag && !rarely())
        return (rt_override){group, option.name, draw(2)};
    const double usual[] = {0.5, 1, option.default_value, option.least, option.most};
    return (rt_override){group, option.name, draw_number(PICK(usual))};
}

rt_rule draw_options(rt_adam_options *o) {
    static rt_override overrides[4];
    static const uint64_t page_sizes[] = {64, 1, 3, 16, 128, 4096, UINT64_MAX, 0};
    const rt_rule rule = draw_rule();
    OK(rt_rule_options_init(o, sizeof *o, describe_rule(rule).name));
    o->on_nonfinite = (int32_t)draw(2);
    o->validation = (int32_t)draw(3);
    o->state_storage = (int32_t)draw(3);
    o->state_precision = (int32_t)draw(3);
    if (has_factors(o->rule) && !rarely()) { /* or few such optimizers would be made */
        o->state_storage &= ~RT_STATE_PAGED;
        o->state_precision = RT_PRECISION_FLOAT32;
    }
    o->capturable = draw(8) == 7;
    o->page_size = PICK(page_sizes);
    o->group_count = 1 + draw(2);
    o->maximum_gradient_norm = draw(2) ? draw_number(1) : INFINITY;
    o->spike_factor = draw(4) == 3 ? INFINITY : draw_number(20);
    o->max_consecutive_skips = draw(4);
    o->learning_rate = draw_number(o->learning_rate);
    o->weight_decay = draw_number(o->weight_decay);
    if (o->rule == RT_RULE_SGD) {
        o->momentum = draw(2) ? draw_number(0.9) : 0;
        o->nesterov = draw(4) == 3;
    } else if (o->rule == RT_RULE_RMSPROP) {
        o->momentum = draw(2) ? draw_number(0.9) : 0;
        o->alpha = draw_number(o->alpha), o->epsilon = draw_number(o->epsilon);
        o->centered = (int32_t)draw(2);
    } else if (o->rule == RT_RULE_ADAM || o->rule == RT_RULE_ADAMW) {
        o->beta1 = draw_number(o->beta1), o->beta2 = draw_number(o->beta2);
        o->epsilon = draw_number(o->epsilon);
        o->amsgrad = (int32_t)draw(2);
    }
    o->overrides = overrides;
    o->override_count = draw(LENGTH(overrides));
    for (uint64_t i = 0; i < o->override_count; i++)
        overrides[i] = draw_override(o->rule, o->group_count);
    if (draw(4) == 3)
        overrides[o->override_count++] =
            (rt_override){(uint64_t)RT_ALL_GROUPS, "ema_decay", draw_number(0.9)};
    if (rarely()) { /* any byte of a field that is not an address or the length of an array */
        const size_t first = offsetof(rt_adam_options, learning_rate);
        const size_t at = draw(2) ? 8 + draw(32) : first + draw(80);
        ((uint8_t *)o)[at] = (uint8_t)draw(256);
    }
    return rule;
}

/* ---- Shapes and sparse rows ------------------------------------------------------------------ */

shape draw_shape(rt_rule rule) {
    static const uint64_t sizes[] = {3, 1, 0, 17, 64, 65, 130};
    static const uint64_t lengths[] = {3, 1, 2, 5, 8, 13, 17, 0};
    static const uint64_t ranks[] = {2, 3, 2, MOST_AXES, 2, 1};
    if (describe_rule(rule).needs_products ? rarely() : !draw(has_factors(rule) ? 4 : 2))
        return (shape){.size = PICK(sizes)};
    shape drawn = {.size = 1, .rank = PICK(ranks)};
    uint64_t order[MOST_AXES]; /* of the axes in memory, from the innermost */
    for (uint64_t i = 0; i < drawn.rank; i++) {
        const uint64_t other = i - draw(i + 1);
        order[i] = i == other ? 0 : order[other];
        order[other] = drawn.rank - 1 - i;
    }
    for (uint64_t i = 0; i < drawn.rank; i++) {
        drawn.strides[order[i]] = drawn.size;
        drawn.size *= drawn.lengths[order[i]] = drawn.size > 17 ? 1 + draw(2) : PICK(lengths);
    }
    if (rarely())
        (draw(2) ? drawn.lengths : drawn.strides)[draw(drawn.rank)] += (uint64_t)1 << draw(64);
    return drawn;
}

int64_t size_of_field(rt_rule rule, const rt_field_info *field, const shape *of) {
    uint64_t slot = 0;
    if (!field->slot || !has_factors(rule))
        return (int64_t)field->size;
    while (strcmp(describe_slot(rule, slot).name, field->slot) != 0)
        slot++;
    const int64_t averaged = describe_slot(rule, slot).averaged_axis;
    if (of->rank < 2 ? averaged != 0 : slot == 0)
        return -1;
    if (!averaged)
        return (int64_t)field->size;
    uint64_t size = 1;
    for (uint64_t axis = 0; axis < of->rank; axis++)
        size *= axis == of->rank + averaged ? 1 : of->lengths[axis];
    return size < 1 << 16 ? (int64_t)size : -1; /* an empty parameter may have any lengths */
}

rt_array draw_sparse_rows(uint64_t size) {
    uint64_t width = 1 + draw(17);
    while (size % width != 0)
        width--;
    const uint64_t count = draw(10), row_count = size / width;
    int64_t *indices = new_array(count, RT_INT64).data;
    for (uint64_t i = 0; i < count; i++)
        indices[i] = draw(row_count + !row_count);
    if (count > 0 && rarely())
        indices[draw(count)] = draw(2) ? -1 : (int64_t)row_count;
    rt_sparse_rows *rows = new_array(sizeof *rows, RT_UINT8).data;
    *rows = (rt_sparse_rows){sizeof *rows, indices, count, width,
                             new_array(count * width, draw_float_type())};
    fill(rows->values);
    if (rarely())
        rows->width = draw(4);
    return (rt_array){rows, size, RT_SPARSE_ROWS};
}

rt_array numbers_of(rt_array gradient) {
    return gradient.dtype == RT_SPARSE_ROWS ? ((rt_sparse_rows *)gradient.data)->values : gradient;
}

/* ---- Products -------------------------------------------------------------------------------- */

static int products_left = -1;

void fail_product_after(int count) { products_left = count; }

static int32_t multiply(void *optimizer, const rt_product *product) {
    if (products_left >= 0 && products_left-- == 0) {
        CHECK(rt_adam_zero_gradients(optimizer) == RT_ERROR_INVALID_ARGUMENT);
        return 1;
    }
    return multiply_plainly(NULL, product);
}

/* Full of NaNs, so that reading what was never written shows. */
static int32_t reserve(void *optimizer, uint64_t bytes, void **memory) {
    (void)optimizer;
    *memory = memset(new_array(bytes, RT_UINT8).data, 0xff, bytes);
    return 0;
}

rt_products draw_products(void) {
    rt_products products = plain_products();
    products.multiply = multiply;
    products.reserve = draw(2) ? reserve : NULL;
    products.types &= draw(4) == 3 ? 1 << RT_FLOAT64 : -1;
    products.batch_bytes = (uint64_t)64 * draw(256);
    products.least_panel = draw(6);
    return products;
}

/* ---- State ----------------------------------------------------------------------------------- */

void spoil(state *spoiled) {
    for (unsigned left = draw(4); left > 0 && spoiled->count > 0; left--) {
        const unsigned i = draw(spoiled->count);
        rt_array *array = &spoiled->arrays[i];
        switch (draw(8)) {
        case 0: fill(*array = new_array(array->size, draw_float_type())); break;
        case 1: fill(*array = new_array(array->size + draw(2), (rt_dtype)draw(8))); break;
        case 2: spoiled->keys[i] = spoiled->keys[draw(spoiled->count)]; break;
        case 3: spoiled->texts[i][draw(KEY_BYTES - 1)] = (char)draw(256); break;
        case 4: spoiled->count--; break;
        case 5: array->data = NULL; break;
        default: fill(*array);
        }
    }
}
