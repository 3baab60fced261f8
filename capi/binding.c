/* Takes in the caller's values and gradients. Only what has moved is checked again. */
#include <string.h>

#include "capi/optimizer.h"

static rt_status check_count(const rt_adam *optimizer, uint64_t count) {
    if (count != optimizer->count)
        return RT_REFUSE("%" PRIu64 " arrays were given for %" PRIu64 " parameters", count,
                         optimizer->count);
    return RT_OK;
}

static rt_status check_moved(rt_adam *optimizer, const char *role, const rt_array *arrays,
                             const rt_array *checked, bool *any_moved) {
    for (uint64_t i = 0; i < optimizer->count; i++) {
        if (rt_same_array(&arrays[i], &checked[i]))
            continue;
        *any_moved = true;
        RT_TRY(rt_check_array(&optimizer->queue, &arrays[i],
                              optimizer->tensors[i].shared->parameter.value.size,
                              rt_label_of(optimizer, role, i)));
    }
    return RT_OK;
}

static rt_status check_overlap(rt_adam *optimizer, const rt_array *values,
                               const rt_array *gradients, bool gradients_are_written) {
    rt_region *region = optimizer->regions;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        *region++ = rt_region_of(&values[i], true, rt_label_of(optimizer, "value", i));
        *region++ = rt_region_of(&gradients[i], gradients_are_written,
                                 rt_label_of(optimizer, "gradient", i));
    }
    return rt_check_overlap(optimizer->regions, 2 * optimizer->count);
}

rt_status rt_check_passed_gradients(rt_adam *optimizer, const rt_array *gradients, uint64_t count) {
    RT_REQUIRE(gradients);
    RT_TRY(check_count(optimizer, count));
    bool moved = false;
    RT_TRY(check_moved(optimizer, "gradient", gradients, optimizer->checked_gradients, &moved));
    if (moved) {
        RT_TRY(check_overlap(optimizer, optimizer->values, gradients, false));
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
    RT_TRY(check_count(optimizer, count));
    RT_TRY(check_values_persist(optimizer, values));
    bool values_moved = false, gradients_moved = false;
    RT_TRY(check_moved(optimizer, "value", values, optimizer->values, &values_moved));
    RT_TRY(check_moved(optimizer, "gradient", gradients, optimizer->gradients, &gradients_moved));
    if (values_moved || gradients_moved)
        RT_TRY(check_overlap(optimizer, values, gradients, true));
    memcpy(optimizer->values, values, count * sizeof *values);
    memcpy(optimizer->gradients, gradients, count * sizeof *gradients);
    if (values_moved)
        memset(optimizer->checked_gradients, 0, count * sizeof *gradients);
    return RT_OK;
}

rt_status rt_adam_rebind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                         uint64_t count) {
    RT_RETURN_IN_TURN(optimizer, rt_bind(optimizer, values, gradients, count));
}
