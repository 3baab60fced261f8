/* The entry points for products and for whole matrices. */
#include "capi/matrices/orthogonalize.h"
#include "capi/optimizer/optimizer.h"

static rt_status set_products(rt_adam *optimizer, const rt_products *products) {
    RT_TRY(rt_check_takes_directions(optimizer));
    return rt_take_products(&optimizer->directions.multiplier, products,
                            optimizer->queue.device.backend);
}

rt_status rt_adam_set_products(rt_adam *optimizer, const rt_products *products) {
    RT_RETURN_CHANGING(optimizer, set_products(optimizer, products));
}

/* An empty direction gives a stack of no matrices. */
static rt_status read_direction(rt_adam *optimizer, const rt_direction *direction, rt_label label,
                                rt_stack *stack) {
    const rt_array *array = &direction->array;
    const rt_label_text name = rt_describe(label);
    if (direction->group >= optimizer->settings.group_count)
        return RT_REFUSE("%s is in group %" PRIu64 ", but group_count is %" PRIu64, name.text,
                         direction->group, optimizer->settings.group_count);
    if ((!array->data && array->size > 0) ||
        (array->dtype != RT_BFLOAT16 && array->dtype != RT_FLOAT64))
        return RT_REFUSE("%s must be an array of bfloat16 or float64", name.text);
    RT_TRY(rt_check_array(&optimizer->queue, array, array->size, label));
    rt_axis axes[RT_MOST_AXES];
    rt_shape shape = {.axes = axes};
    RT_TRY(rt_read_shape(&(rt_parameter){.name = name.text,
                                         .value = *array,
                                         .rank = direction->rank,
                                         .shape = direction->shape,
                                         .strides = direction->strides},
                         axes, &shape.rank));
    RT_TRY(rt_check_has_matrices(shape, label));
    const double *options = optimizer->settings.groups[direction->group].options;
    *stack = array->size > 0 ? rt_stack_of(*array, shape, options, label.index) : (rt_stack){0};
    return RT_OK;
}

static rt_status read_and_orthogonalize(rt_adam *optimizer, const rt_direction *directions,
                                        uint64_t count, rt_stack *stacks, rt_region *regions) {
    uint64_t kept = 0;
    for (uint64_t i = 0; i < count; i++) {
        const rt_label label = {"direction", NULL, i};
        RT_TRY(read_direction(optimizer, &directions[i], label, &stacks[kept]));
        kept += stacks[kept].count > 0;
        regions[i] = rt_region_of(&directions[i].array, true, label);
        RT_TRY(rt_check_clear_of(regions[i], optimizer->held, optimizer->held_count));
    }
    RT_TRY(rt_check_overlap(regions, count));
    rt_sort_stacks(stacks, kept);
    return rt_orthogonalize(&optimizer->directions.multiplier, &optimizer->queue, stacks, kept);
}

static rt_status orthogonalize(rt_adam *optimizer, const rt_direction *directions, uint64_t count) {
    RT_TRY(rt_check_takes_directions(optimizer));
    if (count == 0)
        return RT_OK;
    RT_REQUIRE(directions);
    if (count > RT_MOST_PARAMETERS)
        return RT_REFUSE("there can be at most %d directions", RT_MOST_PARAMETERS);
    rt_stack *stacks = malloc(count * sizeof *stacks);
    rt_region *regions = malloc(count * sizeof *regions);
    const rt_status status =
        stacks && regions ? read_and_orthogonalize(optimizer, directions, count, stacks, regions)
                          : RT_OUT_OF_MEMORY();
    free(stacks);
    free(regions);
    return status;
}

rt_status rt_adam_orthogonalize(rt_adam *optimizer, const rt_direction *directions,
                                uint64_t count) {
    RT_RETURN_STEPPING(optimizer, orthogonalize(optimizer, directions, count));
}
