#include "capi/matrices/stack.h"

#include <math.h>
#include <stdlib.h>

#include "capi/error.h"
#include "kernels/rules/muon_options.h"
#include "kernels/rules/table.h"

typedef enum role { STACK, ROW, COLUMN, ROLE_COUNT } role;

rt_status rt_check_has_matrices(rt_shape shape, rt_label label) {
    if (shape.rank < 2)
        return RT_REFUSE("%s has fewer than two axes, but Muon steps only matrices; leave it to "
                         "another rule, such as AdamW",
                         rt_describe(label).text);
    return RT_OK;
}

/* The rows are a layer's outputs. */
static role role_of(rt_shape shape, const double *options, uint64_t axis) {
    const uint64_t first = options[RT_MUON_STACKED] != 0 ? shape.rank - 2 : 0;
    const uint64_t row_axis = options[RT_MUON_OUTPUTS_LAST] != 0 ? shape.rank - 1 : first;
    return axis < first ? STACK : axis == row_axis ? ROW : COLUMN;
}

/* The axis that comes next in memory, inside one of this stride. `rank` if there is none. */
static uint64_t axis_inside(rt_shape shape, uint64_t outer_stride) {
    uint64_t axis = 0;
    while (axis < shape.rank && shape.axes[axis].stride * shape.axes[axis].length != outer_stride)
        axis++;
    return axis;
}

/* Adds an inner axis, or joins it to the last one if it continues that. A matrix has only one axis
 * of rows or only one of columns, so no walk is cut into more than three runs. */
static void extend(rt_walk *walk, rt_axis axis) {
    if (walk->rank == 0 || walk->strides[walk->rank - 1] != axis.length * axis.stride)
        walk->lengths[walk->rank++] = 1;
    walk->lengths[walk->rank - 1] *= axis.length;
    walk->strides[walk->rank - 1] = axis.stride;
}

/* With `match_rms_adamw` the update is as large as AdamW's usually is (Liu et al., 2025). */
static double rate_factor(const double *options, double rows, double columns) {
    if (options[RT_MUON_MATCH_RMS_ADAMW] != 0)
        return 0.2 * sqrt(fmax(rows, columns));
    return sqrt(fmax(1, rows / columns));
}

rt_stack rt_stack_of(rt_array array, rt_shape shape, const double *group_options, uint64_t index) {
    const double *options = group_options + RT_FIRST_OWN_OPTION;
    rt_walk walks[ROLE_COUNT] = {0};
    uint64_t lengths[ROLE_COUNT] = {1, 1, 1};
    role outer = STACK; /* of rows and columns, whichever is the outer in memory */
    for (uint64_t stride = array.size; stride > 1;) {
        const uint64_t axis = axis_inside(shape, stride);
        const role own = role_of(shape, options, axis);
        extend(&walks[own], shape.axes[axis]);
        lengths[own] *= shape.axes[axis].length;
        outer = outer == STACK ? own : outer;
        stride = shape.axes[axis].stride;
    }
    const role first = outer == COLUMN ? COLUMN : ROW, second = outer == COLUMN ? ROW : COLUMN;
    for (uint64_t i = 0; i < walks[second].rank; i++)
        extend(&walks[first], (rt_axis){walks[second].lengths[i], walks[second].strides[i]});
    return (rt_stack){
        .array = array,
        .index = index,
        .options = options,
        .count = lengths[STACK],
        .rows = lengths[first],
        .columns = lengths[second],
        .placement = {walks[STACK], walks[first]},
        .rate_factor = rate_factor(options, (double)lengths[ROW], (double)lengths[COLUMN]),
    };
}

#define RETURN_IF_UNEQUAL(a, b)                                                                    \
    do {                                                                                           \
        if ((a) != (b))                                                                            \
            return (a) < (b) ? -1 : 1;                                                             \
    } while (0)

static int compare_products(const rt_stack *a, const rt_stack *b) {
    RETURN_IF_UNEQUAL(a->rows, b->rows);
    RETURN_IF_UNEQUAL(a->columns, b->columns);
    RETURN_IF_UNEQUAL(a->array.dtype, b->array.dtype);
    for (int i = RT_MUON_ITERATIONS; a->options != b->options && i < RT_MUON_OPTION_COUNT; i++)
        RETURN_IF_UNEQUAL(a->options[i], b->options[i]);
    return 0;
}

bool rt_batch_together(const rt_stack *a, const rt_stack *b) { return compare_products(a, b) == 0; }

static int compare(const void *left, const void *right) {
    const rt_stack *a = left, *b = right;
    const int order = compare_products(a, b);
    RETURN_IF_UNEQUAL(order, 0);
    RETURN_IF_UNEQUAL(a->index, b->index);
    return 0;
}

void rt_sort_stacks(rt_stack *stacks, uint64_t count) {
    qsort(stacks, count, sizeof *stacks, compare);
}
