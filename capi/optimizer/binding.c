#include "capi/optimizer/binding.h"

#include <string.h>

#include "capi/optimizer/fields.h"

static rt_status check_moved(rt_adam *optimizer, const char *role, const rt_array *arrays,
                             const rt_array *checked, bool *any_moved) {
    for (uint64_t i = 0; i < optimizer->count; i++) {
        if (rt_same_array(&arrays[i], &checked[i]))
            continue;
        *any_moved = true;
        rt_array array = arrays[i];
        /* The CPU's loops take a value at any address, so that is left out of the check. */
        if (checked == optimizer->values && array.data && rt_has_bound_state(optimizer) &&
            optimizer->queue.device.backend == RT_BACKEND_CPU)
            array.data = (char *)array.data - (uintptr_t)array.data % rt_dtype_size(array.dtype);
        RT_TRY(rt_check_array(&optimizer->queue, &array,
                              optimizer->tensors[i].shared->parameter.value.size,
                              rt_label_of(optimizer, role, i)));
    }
    return RT_OK;
}

static rt_status check_clear_of(const rt_adam *optimizer, const rt_array *gradients,
                                const rt_region *held, uint64_t held_count) {
    for (uint64_t i = 0; i < optimizer->count; i++)
        RT_TRY(rt_check_clear_of(
            rt_region_of(&gradients[i], false, rt_label_of(optimizer, "gradient", i)), held,
            held_count));
    return RT_OK;
}

static rt_status check_gradients_apart(rt_adam *optimizer, const rt_array *gradients) {
    for (uint64_t i = 0; i < optimizer->count; i++)
        optimizer->regions[i] =
            rt_region_of(&gradients[i], true, rt_label_of(optimizer, "gradient", i));
    return rt_check_overlap(optimizer->regions, optimizer->count);
}

static rt_region region_of_field(const rt_adam *optimizer, const rt_piece *pieces, uint64_t tensor,
                                 int field) {
    const rt_array array = rt_field_of(optimizer, tensor, &pieces[tensor], field);
    const char *name = rt_field_name(optimizer->settings.rule, field);
    return rt_region_of(&array, true, rt_label_of(optimizer, name, tensor));
}

/* Refuses overlap among these values, gradients and pieces of bound state, or else records the
 * values and the state in `held`. */
static rt_status hold_regions(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                              const rt_piece *pieces) {
    rt_region *regions = optimizer->regions;
    uint64_t count = 0;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        if (values[i].size == 0)
            continue;
        regions[count++] = rt_region_of(&values[i], true, rt_label_of(optimizer, "value", i));
        for (int field = 0; pieces && field < RT_ARRAY_FIELDS; field++)
            if (pieces[i].fields[field])
                regions[count++] = region_of_field(optimizer, pieces, i, field);
    }
    RT_TRY(rt_check_overlap(regions, count));
    RT_TRY(check_clear_of(optimizer, gradients, regions, count));
    optimizer->regions = optimizer->held;
    optimizer->held = regions;
    optimizer->held_count = count;
    memset(optimizer->checked_gradients, 0, optimizer->count * sizeof(rt_array));
    return RT_OK;
}

/* Checks more regions in the same way and merges them into `held`, which is already sorted. */
static rt_status hold_more_regions(rt_adam *optimizer, rt_region *added, uint64_t count) {
    rt_region *held = optimizer->held;
    uint64_t old = optimizer->held_count;
    RT_TRY(rt_check_overlap(added, count));
    for (uint64_t i = 0; i < count; i++)
        RT_TRY(rt_check_clear_of(added[i], held, old));
    RT_TRY(check_clear_of(optimizer, optimizer->gradients, added, count));
    optimizer->held_count += count;
    for (uint64_t place = old + count; count > 0;) {
        const bool is_old_last = old > 0 && held[old - 1].begin > added[count - 1].begin;
        held[--place] = is_old_last ? held[--old] : added[--count];
    }
    memset(optimizer->checked_gradients, 0, optimizer->count * sizeof(rt_array));
    return RT_OK;
}

rt_status rt_hold_state(rt_adam *optimizer, const rt_piece *pieces) {
    uint64_t count = 0;
    for (uint64_t i = 0; i < optimizer->count; i++)
        for (int field = 0; optimizer->values[i].size > 0 && field < RT_ARRAY_FIELDS; field++) {
            const void *before = optimizer->storage.pieces[i].fields[field];
            if (pieces[i].fields[field] == before)
                continue;
            if (before)
                return hold_regions(optimizer, optimizer->values, optimizer->gradients, pieces);
            optimizer->regions[count++] = region_of_field(optimizer, pieces, i, field);
        }
    return count ? hold_more_regions(optimizer, optimizer->regions, count) : RT_OK;
}

rt_status rt_take_passed_gradients(rt_adam *optimizer, const rt_array *gradients, uint64_t count) {
    RT_TRY(rt_check_one_each(optimizer, count, "arrays"));
    bool moved = false;
    RT_TRY(check_moved(optimizer, "gradient", gradients, optimizer->checked_gradients, &moved));
    if (moved) {
        RT_TRY(check_clear_of(optimizer, gradients, optimizer->held, optimizer->held_count));
        memcpy(optimizer->checked_gradients, gradients, count * sizeof *gradients);
    }
    return RT_OK;
}

static rt_status check_values_persist(const rt_adam *optimizer, const rt_array *values) {
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const rt_array *original = &optimizer->tensors[i].shared->parameter.value;
        if (!values[i].data && (values[i].size > 0 || original->size > 0))
            return RT_REFUSE("the value of '%.200s' is null", optimizer->names[i]);
        if (values[i].dtype != original->dtype)
            return RT_REFUSE("the value of '%.200s' cannot change its type", optimizer->names[i]);
    }
    return RT_OK;
}

rt_status rt_bind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                  uint64_t count) {
    RT_REQUIRE(values);
    RT_REQUIRE(gradients);
    RT_TRY(rt_check_one_each(optimizer, count, "arrays"));
    RT_TRY(check_values_persist(optimizer, values));
    bool values_moved = false, gradients_moved = false;
    RT_TRY(check_moved(optimizer, "value", values, optimizer->values, &values_moved));
    RT_TRY(check_moved(optimizer, "gradient", gradients, optimizer->gradients, &gradients_moved));
    if (gradients_moved)
        RT_TRY(check_gradients_apart(optimizer, gradients));
    if (values_moved)
        RT_TRY(hold_regions(optimizer, values, gradients,
                            rt_has_bound_state(optimizer) ? optimizer->storage.pieces : NULL));
    else if (gradients_moved)
        RT_TRY(check_clear_of(optimizer, gradients, optimizer->held, optimizer->held_count));
    memcpy(optimizer->values, values, count * sizeof *values);
    memcpy(optimizer->gradients, gradients, count * sizeof *gradients);
    return RT_OK;
}

rt_status rt_adam_rebind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                         uint64_t count) {
    RT_RETURN_TELLING(optimizer, RT_NEW_ARRAYS, rt_bind(optimizer, values, gradients, count));
}
