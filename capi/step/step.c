/* The step: survey, prove, rehearse what could not be proved, and only then write. */
#include "capi/step/step.h"

#include <math.h>
#include <string.h>

#include "capi/matrices/directions.h"
#include "capi/norm.h"
#include "capi/state/bind.h"
#include "capi/state/storage.h"
#include "capi/step/explain.h"
#include "capi/step/reductions.h"
#include "capi/step/sparse.h"
#include "capi/structs.h"

static rt_status check_ready(const rt_step *step) {
    const rt_adam *optimizer = step->optimizer;
    RT_TRY(rt_check_not_torn(optimizer));
    RT_TRY(rt_storage_check_owner(&optimizer->storage));
    RT_TRY(rt_check_average_is_out(optimizer));
    if (optimizer->is_evaluating)
        return RT_REFUSE("the optimizer is in eval mode; put it in train mode to step");
    if (!(step->gradient_scale > 0 && isfinite(step->gradient_scale)))
        return RT_REFUSE("gradient_scale is %.15g; it must be finite and above 0",
                         step->gradient_scale);
    if (optimizer->step_count == INT64_MAX)
        return RT_FAIL(RT_ERROR_OVERFLOW, "the step count would overflow");
    FOR_EACH_STEPPED(i, step)
        if (optimizer->tensors[i].step_count == INT64_MAX)
            return RT_FAIL(RT_ERROR_OVERFLOW, "the step count of '%.200s' would overflow",
                           optimizer->names[i]);
    return RT_OK;
}

rt_status rt_step_begin(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                        double gradient_scale) {
    optimizer->step = (rt_step){
        .optimizer = optimizer,
        .gradients = gradients ? optimizer->checked_gradients : optimizer->gradients,
        .clears_gradients = !gradients,
        .guard = optimizer->guard,
        .gradient_scale = gradient_scale,
        .stats = {.step = optimizer->step_count, .gradient_norm = NAN, .clip_scale = 1},
        .gradient_extents = optimizer->extents,
        .value_extents = optimizer->extents + optimizer->count,
        .slot_extents = optimizer->extents + 2 * optimizer->count,
    };
    if (gradients)
        RT_TRY(rt_take_any_gradients(&optimizer->step, gradients, count));
    if (rt_has_bound_state(optimizer))
        FOR_EACH_STEPPED(i, &optimizer->step)
            RT_TRY(rt_check_state_is_bound(optimizer, i));
    return check_ready(&optimizer->step);
}

static bool checks_value(const rt_adam *optimizer, uint64_t tensor) {
    const double *options = rt_group_of(optimizer, tensor)->options;
    return rt_checks_values(&optimizer->settings, options[RT_WEIGHT_DECAY]);
}

/* A replica's bad gradient still counts, since the copy that another participant has may be good.
 */
static const rt_extent *without_replicas(const rt_step *step) {
    const rt_adam *optimizer = step->optimizer;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const rt_extent own = step->gradient_extents[i];
        const bool is_replica = optimizer->tensors[i].shared->parameter.is_replica;
        step->slot_extents[i] = is_replica && isfinite(own.largest) ? (rt_extent){0} : own;
    }
    return step->slot_extents;
}

rt_status rt_step_survey(rt_step *step, bool is_shared) {
    rt_adam *optimizer = step->optimizer;
    rt_queue *queue = &optimizer->queue;
    const uint64_t count = optimizer->count;
    FOR_EACH_STEPPED(i, step)
        /* float16's range is so small that the proof needs the largest value, checked or not. */
        if (checks_value(optimizer, i) || optimizer->values[i].dtype == RT_FLOAT16)
            rt_push_stepped_values(step, i, count + i);
    RT_TRY(rt_measure_squares(queue, step->gradients, count, optimizer->extents, 2 * count));
    for (uint64_t i = 0; i < count; i++)
        optimizer->gradient_norms[i] = rt_norm_of(step->gradient_extents[i], step->gradient_scale);
    FOR_EACH_STEPPED(i, step)
        if (!isfinite(step->value_extents[i].largest) && checks_value(optimizer, i))
            return rt_fail_at_bad_element(queue, &optimizer->values[i], optimizer->values[i].dtype,
                                          false, rt_label_of(optimizer, "value", i),
                                          RT_ERROR_NONFINITE);
    const rt_extent *counted = is_shared ? without_replicas(step) : step->gradient_extents;
    step->stats.gradient_norm = rt_norm_of(rt_join_extents(counted, count), step->gradient_scale);
    return RT_OK;
}

bool rt_step_restarts_guard(const rt_step *step) {
    if (isinf(rt_spike_factor(&step->optimizer->settings)))
        return false;
    FOR_EACH_STEPPED(i, step)
        if (step->optimizer->tensors[i].step_count == 0)
            return true;
    return step->guard.measured_steps == 0;
}

rt_status rt_step_clip(rt_step *step) {
    const rt_settings *settings = &step->optimizer->settings;
    rt_guard_clip(&step->guard, rt_spike_factor(settings),
                  settings->options[RT_MAXIMUM_GRADIENT_NORM], &step->stats);
    return rt_step_prove(step);
}

static void push_update(const rt_step *step, uint64_t i) {
    rt_adam *optimizer = step->optimizer;
    const rt_tensor *tensor = &optimizer->tensors[i];
    const rt_array *gradient = &step->gradients[i];
    const unsigned uses = RT_READS_VALUE | RT_READS_GRADIENT | rt_slots_used(optimizer, i) |
                          (step->clears_gradients ? RT_CLEARS_GRADIENT : 0);
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, i) {
        rt_span span;
        rt_span_of_piece(optimizer, i, piece, &span);
        span.formats[RT_GRADIENT] = (rt_format)gradient->dtype;
        span.row = tensor->row;
        span.uses = (uint8_t)uses;
        span.exact = !tensor->proved;
        if (rt_takes_directions(optimizer))
            rt_add_direction(optimizer, i, piece, &span);
        rt_push_with_gradient(step, i, piece, &span);
    }
}

/* The first proof took Muon's directions to be zero, so it is repeated with the real ones. */
static rt_status find_and_prove_directions(rt_step *step) {
    RT_TRY(rt_find_directions(step));
    if (!rt_is_checked(step->optimizer))
        return RT_OK;
    RT_TRY(rt_measure_directions(step));
    return step->misfit.value ? RT_OK : rt_step_prove(step);
}

rt_status rt_step_rehearse(rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    if (rt_takes_directions(optimizer))
        RT_TRY(find_and_prove_directions(step));
    if (step->all_proved || step->misfit.value || !rt_is_checked(optimizer))
        return RT_OK;
    RT_TRY(rt_push_rehearsed_reductions(step));
    FOR_EACH_STEPPED(i, step)
        if (!optimizer->tensors[i].proved)
            push_update(step, i);
    const rt_status status =
        rt_queue_rehearse(&optimizer->queue, optimizer->settings.rule->formula,
                          optimizer->constants, step->row_count, &step->misfit, step->slot_extents);
    rt_release_rehearsed_factors(optimizer);
    return status;
}

rt_status rt_step_write(rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    rt_push_reductions(step);
    FOR_EACH_STEPPED(i, step)
        push_update(step, i);
    RT_TRY(rt_queue_apply(&optimizer->queue, optimizer->settings.rule->formula,
                          optimizer->constants, step->row_count));
    FOR_EACH_STEPPED(i, step) {
        rt_tensor *tensor = &optimizer->tensors[i];
        tensor->step_count++;
        tensor->running = optimizer->rows[tensor->row].next_running;
        tensor->bounds = tensor->proved ? tensor->next_bounds : rt_unknown_bounds();
    }
    optimizer->guard = step->guard;
    rt_guard_follow(&optimizer->guard, rt_spike_factor(&optimizer->settings), &step->stats);
    optimizer->slow_step_count += !step->all_proved;
    step->stats.step = ++optimizer->step_count;
    optimizer->last_stats = step->stats;
    rt_forget_listing(optimizer);
    return RT_OK;
}

static rt_status skip(rt_step *step, const rt_explanation *why) {
    rt_adam *optimizer = step->optimizer;
    if (step->clears_gradients)
        RT_TRY(rt_zero_arrays(&optimizer->queue, step->gradients, optimizer->count));
    optimizer->skipped_step_count++;
    rt_increment(&step->guard.consecutive_skips);
    optimizer->guard.consecutive_skips = step->guard.consecutive_skips;
    optimizer->latest_skip = *why;
    step->stats.skipped = 1;
    step->stats.is_spike = 0;
    optimizer->last_stats = step->stats;
    return RT_OK;
}

rt_status rt_step_refuse(rt_adam *const *optimizers, uint64_t count) {
    const rt_settings *settings = &optimizers[0]->settings;
    const int64_t skips = optimizers[0]->step.guard.consecutive_skips;
    const bool may_skip = (double)skips < rt_most_skips(settings);
    const rt_status cause = rt_explain_refusal(optimizers, count, !may_skip);
    if (cause != RT_ERROR_NONFINITE && cause != RT_ERROR_OVERFLOW)
        return cause; /* the search itself failed */
    if (!may_skip)
        return rt_explain_no_skip(settings, skips, cause);
    const rt_explanation why = rt_latest_explanation();
    for (uint64_t i = 0; i < count; i++)
        RT_TRY(skip(&optimizers[i]->step, &why));
    return RT_OK;
}

rt_status rt_check_stats(const rt_step_stats *stats) {
    RT_REQUIRE(stats);
    return rt_check_struct_size("rt_step_stats", stats->struct_size,
                                RT_SIZE_THROUGH(rt_step_stats, skipped));
}

rt_status rt_step_on_host(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                          double gradient_scale) {
    rt_step *step = &optimizer->step;
    RT_TRY(rt_step_begin(optimizer, gradients, count, gradient_scale));
    if (rt_is_checked(step->optimizer)) {
        RT_TRY(rt_step_survey(step, false));
        if (!isfinite(step->stats.gradient_norm))
            return rt_step_refuse(&step->optimizer, 1);
        if (rt_step_restarts_guard(step))
            rt_guard_restart(&step->guard);
    }
    RT_TRY(rt_step_clip(step));
    RT_TRY(rt_step_rehearse(step));
    return step->misfit.value ? rt_step_refuse(&step->optimizer, 1) : rt_step_write(step);
}
