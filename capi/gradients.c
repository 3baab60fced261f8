/* The norm, clipping and accumulation, on gradients that no optimizer holds. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/norm.h"
#include "capi/structs.h"
#include "kernels/float_mode.h"
#include "kernels/step/guard.h"

typedef struct call {
    rt_gradients set;
    rt_queue *queue;
    rt_extent *extents; /* 1 per array */
    rt_region *regions; /* 2 per array */
    double argument;
    const rt_array *addends;
    double *result;
} call;

static rt_label label_of(const call *call, const char *role, uint64_t index) {
    return (rt_label){role, call->set.names ? call->set.names[index] : NULL, index};
}

static rt_status check_arrays(const call *call, const char *role, const rt_array *arrays) {
    for (uint64_t i = 0; i < call->set.count; i++)
        RT_TRY(rt_check_array(call->queue, &arrays[i], call->set.arrays[i].size,
                              label_of(call, role, i)));
    return RT_OK;
}

/* The set's own arrays are written, and the addends, if there are any, only read. */
static rt_status check_for_writing(const call *call, const char *role) {
    RT_TRY(check_arrays(call, role, call->set.arrays));
    rt_region *region = call->regions;
    for (uint64_t i = 0; i < call->set.count; i++) {
        *region++ = rt_region_of(&call->set.arrays[i], true, label_of(call, role, i));
        if (call->addends)
            *region++ = rt_region_of(&call->addends[i], false, label_of(call, "gradient", i));
    }
    return rt_check_overlap(call->regions, (uint64_t)(region - call->regions));
}

static rt_status check_limit(const char *name, double limit) {
    if (!(limit > 0 && isfinite(limit)))
        return RT_REFUSE("%s is %.15g; it must be finite and above 0", name, limit);
    return RT_OK;
}

static bool is_lost_in_float(double factor) { return factor != 0 && factor < FLT_MIN; }

static rt_status measure_norm(const call *call, double *norm) {
    const uint64_t count = call->set.count;
    RT_TRY(rt_measure_squares(call->queue, call->set.arrays, count, call->extents, count));
    *norm = rt_norm_of(rt_join_extents(call->extents, count), 1);
    return RT_OK;
}

static rt_status fail_at_norm(const call *call) {
    return rt_fail_at_norm(call->queue, call->set.arrays, call->set.names, call->set.count,
                           call->extents);
}

static rt_status global_norm(const call *call) {
    RT_TRY(check_arrays(call, "gradient", call->set.arrays));
    return measure_norm(call, call->result);
}

static rt_status clip_norm(const call *call) {
    RT_TRY(check_limit("maximum", call->argument));
    RT_TRY(check_for_writing(call, "gradient"));
    double norm = 0;
    RT_TRY(measure_norm(call, &norm));
    if (!isfinite(norm))
        return fail_at_norm(call);
    const double scale = rt_clip_scale(norm, call->argument);
    for (uint64_t i = 0; scale != 1 && i < call->set.count; i++) {
        rt_span span = rt_span_of_array(&call->set.arrays[i], RT_READS_VALUE);
        span.exact = is_lost_in_float(scale);
        rt_queue_push(call->queue, &span);
    }
    RT_TRY(rt_queue_apply(call->queue, RT_FORMULA_BLEND,
                          &(rt_constants){.own[RT_BLEND_KEEP] = scale}, 1));
    *call->result = norm;
    return RT_OK;
}

static rt_status clip_value(const call *call) {
    const uint64_t count = call->set.count;
    RT_TRY(check_limit("limit", call->argument));
    RT_TRY(check_for_writing(call, "gradient"));
    for (uint64_t i = 0; i < count; i++)
        rt_queue_push_measurement(call->queue, &call->set.arrays[i], RT_MEASURE_LARGEST, i);
    RT_TRY(rt_queue_measure(call->queue, call->extents, count));
    for (uint64_t i = 0; i < count; i++)
        if (!isfinite(call->extents[i].largest))
            return fail_at_norm(call);
    for (uint64_t i = 0; i < count; i++) {
        const rt_span span = rt_span_of_array(&call->set.arrays[i], RT_READS_VALUE);
        if (call->extents[i].largest > call->argument)
            rt_queue_push(call->queue, &span);
    }
    return rt_queue_apply(call->queue, RT_FORMULA_CLAMP,
                          &(rt_constants){.own[RT_CLAMP_LIMIT] = call->argument}, 1);
}

/* A running mean, unlike a sum, needs no last pass and stays within its inputs' range. */
static rt_status accumulate(const call *call) {
    const double weight = call->argument, held = *call->result, total = held + weight;
    if (!(weight >= 0 && held >= 0 && isfinite(total)))
        return RT_REFUSE("weight is %.15g after a total of %.15g; both must be at least 0, and "
                         "their sum finite",
                         weight, held);
    RT_TRY(check_arrays(call, "gradient", call->addends));
    RT_TRY(check_for_writing(call, "mean"));
    for (uint64_t i = 0; i < call->set.count; i++)
        if (call->addends[i].data && !call->set.arrays[i].data)
            return RT_REFUSE("%s is null", rt_describe(label_of(call, "mean", i)).text);
    if (weight == 0)
        return RT_OK;
    const double keep = held / total, gain = weight / total;
    const rt_constants k = {.own = {[RT_BLEND_KEEP] = keep, [RT_BLEND_GAIN] = gain}};
    for (uint64_t i = 0; i < call->set.count; i++) {
        const rt_array *addend = &call->addends[i];
        const unsigned uses =
            (held > 0 ? RT_READS_VALUE : 0) | (addend->data ? RT_READS_GRADIENT : 0);
        rt_span span = rt_span_of_pair(&call->set.arrays[i], addend, uses);
        span.exact = is_lost_in_float(keep) || is_lost_in_float(gain);
        rt_queue_push(call->queue, &span);
    }
    RT_TRY(rt_queue_apply(call->queue, RT_FORMULA_BLEND, &k, 1));
    *call->result = total;
    return RT_OK;
}

static rt_status run(rt_status (*body)(const call *), const rt_gradients *gradients, call call) {
    RT_REQUIRE(gradients);
    RT_TRY(rt_read_struct("rt_gradients", gradients, RT_SIZE_THROUGH(rt_gradients, stream),
                          &call.set, sizeof call.set));
    RT_REQUIRE(gradients->arrays);
    if (call.set.count > RT_MOST_PARAMETERS)
        return RT_REFUSE("a call takes at most %d arrays", RT_MOST_PARAMETERS);
    RT_TRY(rt_queue_borrow(call.set.device, call.set.stream, &call.queue));
    call.extents = malloc((call.set.count + 1) * sizeof *call.extents);
    call.regions = malloc((2 * call.set.count + 1) * sizeof *call.regions);
    const rt_float_mode callers = rt_float_mode_enter();
    const rt_status status = call.extents && call.regions ? body(&call) : RT_OUT_OF_MEMORY();
    rt_float_mode_leave(callers);
    free(call.extents);
    free(call.regions);
    rt_queue_return(call.queue);
    return status;
}

rt_status rt_global_gradient_norm(const rt_gradients *gradients, double *norm) {
    RT_REQUIRE(norm);
    return run(global_norm, gradients, (call){.result = norm});
}

rt_status rt_clip_gradient_norm(const rt_gradients *gradients, double maximum, double *norm) {
    RT_REQUIRE(norm);
    return run(clip_norm, gradients, (call){.argument = maximum, .result = norm});
}

rt_status rt_clip_gradient_value(const rt_gradients *gradients, double limit) {
    return run(clip_value, gradients, (call){.argument = limit});
}

rt_status rt_accumulate_gradients(const rt_gradients *means, const rt_array *gradients,
                                  double weight, double *total_weight) {
    RT_REQUIRE(gradients);
    RT_REQUIRE(total_weight);
    return run(accumulate, means,
               (call){.argument = weight, .addends = gradients, .result = total_weight});
}
