/* The step: survey, prove, rehearse what could not be proved, and only then write. */
#include <math.h>
#include <string.h>

#include "capi/norm.h"
#include "capi/optimizer.h"
#include "capi/proof.h"
#include "capi/structs.h"

typedef struct step {
    rt_adam *optimizer;
    const rt_array *gradients;
    bool clears_gradients;
    double gradient_scale;
    rt_step_stats stats;
    rt_extent *gradient_extents, *value_extents, *slot_extents;
    uint64_t constants_count;
    bool all_proved;
} step;

#define FOR_EACH_STEPPED(i, step)                                                                  \
    for (uint64_t(i) = 0; (i) < (step)->optimizer->count; (i)++)                                   \
        if ((step)->gradients[i].data)

static const rt_bounds unknown_bounds = {{INFINITY, INFINITY, INFINITY}};

static rt_status check_ready(const step *step) {
    const rt_adam *optimizer = step->optimizer;
    if (optimizer->queue.write_lost)
        return RT_FAIL(RT_ERROR_DEVICE, "the device failed after writing began, so values and "
                                        "state may be torn; load a saved state to step again");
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

/* ---- Survey ---------------------------------------------------------------------------------- */

static bool surveys_value(const rt_adam *optimizer, uint64_t tensor) {
    const rt_settings *settings = &optimizer->settings;
    const double *options = settings->groups[optimizer->tensors[tensor].group].options;
    return settings->validation == RT_VALIDATION_FULL ||
           (!settings->rule->decouples_decay && options[RT_WEIGHT_DECAY] != 0);
}

static rt_status survey(step *step) {
    rt_adam *optimizer = step->optimizer;
    rt_queue *queue = &optimizer->queue;
    const uint64_t count = optimizer->count;
    FOR_EACH_STEPPED(i, step)
        if (surveys_value(optimizer, i))
            rt_queue_push_measurement(queue, &optimizer->values[i], RT_MEASURE_LARGEST, count + i);
    RT_TRY(rt_measure_norm(queue, step->gradients, count, step->gradient_scale, optimizer->extents,
                           2 * count, &step->stats.gradient_norm));
    FOR_EACH_STEPPED(i, step)
        if (!isfinite(step->value_extents[i].largest))
            return rt_fail_at_bad_element(queue, &optimizer->values[i], optimizer->values[i].dtype,
                                          false, rt_label_of(optimizer, "value", i),
                                          RT_ERROR_NONFINITE);
    return RT_OK;
}

/* ---- Prove ----------------------------------------------------------------------------------- */

static const rt_group_plan *plan_group(step *step, const rt_tensor *tensor) {
    rt_adam *optimizer = step->optimizer;
    const rt_settings *settings = &optimizer->settings;
    rt_group_plan *plan = &optimizer->group_plans[tensor->group];
    if (plan->step_count != tensor->step_count + 1) {
        const double *options = settings->groups[tensor->group].options;
        rt_constants *k = &optimizer->constants[step->constants_count];
        *k = rt_rule_constants(settings->rule, options, tensor->step_count + 1,
                               step->gradient_scale * step->stats.clip_scale);
        *plan =
            (rt_group_plan){tensor->step_count + 1, (uint32_t)step->constants_count++,
                            rt_needed_slots(settings->rule, options), rt_constants_suit_float(k)};
    }
    return plan;
}

static unsigned slots_used(const rt_adam *optimizer, uint64_t tensor) {
    return optimizer->group_plans[optimizer->tensors[tensor].group].uses;
}

static bool prove_from(const step *step, uint64_t i, rt_bounds bounds) {
    const rt_adam *optimizer = step->optimizer;
    rt_tensor *tensor = &optimizer->tensors[i];
    tensor->next_bounds = bounds;
    return rt_prove_tensor(optimizer->settings.rule, &optimizer->constants[tensor->constants_row],
                           slots_used(optimizer, i), step->gradient_extents[i].largest,
                           step->value_extents[i].largest, &tensor->next_bounds);
}

static void push_slot_measurements(const step *step, uint64_t i) {
    rt_adam *optimizer = step->optimizer;
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
        for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
            rt_queue_push_measurement(
                &optimizer->queue,
                &(rt_array){piece->slots[slot], piece->size, optimizer->values[i].dtype},
                RT_MEASURE_LARGEST, i * RT_SLOT_LIMIT + (uint64_t)slot);
}

static bool could_be_proved(const step *step, uint64_t i) {
    const rt_tensor *tensor = &step->optimizer->tensors[i];
    return !tensor->proved &&
           rt_constants_suit_float(&step->optimizer->constants[tensor->constants_row]) &&
           prove_from(step, i, (rt_bounds){{0}});
}

/* Where only the carried bounds stand in the way, the real maxima decide. The path that a tensor
 * takes then depends on its state and not on its history, so a resumed run takes the same one. */
static rt_status prove_from_measured_state(step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        if (could_be_proved(step, i))
            push_slot_measurements(step, i);
    RT_TRY(rt_queue_measure(&optimizer->queue, 1, step->slot_extents,
                            optimizer->count * RT_SLOT_LIMIT));
    step->all_proved = true;
    FOR_EACH_STEPPED(i, step) {
        rt_tensor *tensor = &optimizer->tensors[i];
        if (could_be_proved(step, i)) {
            for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
                tensor->bounds.of[slot] = step->slot_extents[i * RT_SLOT_LIMIT + slot].largest;
            tensor->proved = prove_from(step, i, tensor->bounds);
        }
        step->all_proved &= tensor->proved;
    }
    return RT_OK;
}

static rt_status prove(step *step) {
    rt_adam *optimizer = step->optimizer;
    const bool checked = optimizer->settings.validation != RT_VALIDATION_NONE;
    memset(optimizer->group_plans, 0, optimizer->settings.group_count * sizeof(rt_group_plan));
    step->all_proved = true;
    FOR_EACH_STEPPED(i, step) {
        rt_tensor *tensor = &optimizer->tensors[i];
        const rt_group_plan *plan = plan_group(step, tensor);
        tensor->constants_row = plan->constants_row;
        tensor->proved = plan->suits_float && (!checked || prove_from(step, i, tensor->bounds));
        step->all_proved &= tensor->proved;
    }
    return step->all_proved || !checked ? RT_OK : prove_from_measured_state(step);
}

/* ---- Rehearse and write ---------------------------------------------------------------------- */

static void push_update(const step *step, uint64_t i) {
    rt_adam *optimizer = step->optimizer;
    const rt_tensor *tensor = &optimizer->tensors[i];
    const rt_array *value = &optimizer->values[i], *gradient = &step->gradients[i];
    const unsigned uses = RT_READS_VALUE | RT_READS_GRADIENT | slots_used(optimizer, i) |
                          (step->clears_gradients ? RT_CLEARS_GRADIENT : 0);
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
        rt_queue_push(&optimizer->queue,
                      &(rt_span){.operands = {rt_slice(value, piece->begin, piece->size).data,
                                              rt_slice(gradient, piece->begin, piece->size).data,
                                              piece->slots[0], piece->slots[1], piece->slots[2]},
                                 .size = piece->size,
                                 .row = tensor->constants_row,
                                 .uses = (uint8_t)uses,
                                 .value_type = (uint8_t)value->dtype,
                                 .gradient_type = (uint8_t)gradient->dtype,
                                 .exact = !tensor->proved});
}

static rt_status rehearse(const step *step, rt_misfit *misfit) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        if (!optimizer->tensors[i].proved)
            push_update(step, i);
    return rt_queue_rehearse(&optimizer->queue, optimizer->settings.rule->formula,
                             optimizer->constants, step->constants_count, misfit);
}

static rt_status fail_at_misfit(const step *step, rt_misfit misfit) {
    rt_adam *optimizer = step->optimizer;
    uint64_t i = 0, element = 0;
    for (;; i++) {
        const rt_array *value = &optimizer->values[i];
        element = ((uintptr_t)misfit.value - (uintptr_t)value->data) / rt_dtype_size(value->dtype);
        if (element < value->size)
            break;
    }
    double gradient = 0;
    RT_TRY(rt_read_element(&optimizer->queue, &step->gradients[i], element, &gradient));
    const char *role = misfit.operand == RT_VALUE
                           ? "value"
                           : optimizer->settings.rule->slots[misfit.operand - RT_SLOT].name;
    return RT_FAIL(RT_ERROR_OVERFLOW,
                   "element %" PRIu64 " of %s would overflow %s; its gradient is %.7g", element,
                   rt_describe(rt_label_of(optimizer, role, i)).text,
                   optimizer->values[i].dtype == RT_FLOAT32 ? "float32" : "float64", gradient);
}

static rt_status write_in_place(step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        push_update(step, i);
    RT_TRY(rt_queue_apply(&optimizer->queue, optimizer->settings.rule->formula,
                          optimizer->constants, step->constants_count));
    FOR_EACH_STEPPED(i, step) {
        rt_tensor *tensor = &optimizer->tensors[i];
        tensor->step_count++;
        tensor->bounds = tensor->proved ? tensor->next_bounds : unknown_bounds;
    }
    optimizer->slow_step_count += !step->all_proved;
    step->stats.step = ++optimizer->step_count;
    rt_forget_listing(optimizer);
    return RT_OK;
}

static rt_status skip(step *step) {
    rt_adam *optimizer = step->optimizer;
    if (step->clears_gradients)
        RT_TRY(rt_zero_arrays(&optimizer->queue, step->gradients, optimizer->count));
    optimizer->skipped_step_count++;
    step->stats.skipped = 1;
    return RT_OK;
}

static rt_status decide_and_write(step *step) {
    rt_adam *optimizer = step->optimizer;
    const rt_settings *settings = &optimizer->settings;
    const bool skips = settings->on_nonfinite == RT_ON_NONFINITE_SKIP;
    const bool checked = settings->validation != RT_VALIDATION_NONE;
    RT_TRY(check_ready(step));
    if (checked) {
        RT_TRY(survey(step));
        if (!isfinite(step->stats.gradient_norm))
            return skips ? skip(step)
                         : rt_fail_at_norm(&optimizer->queue, step->gradients, optimizer->names,
                                           optimizer->count, step->gradient_extents);
        step->stats.clip_scale =
            rt_clip_scale(step->stats.gradient_norm, settings->options[RT_MAXIMUM_GRADIENT_NORM]);
    }
    RT_TRY(prove(step));
    if (checked && !step->all_proved) {
        rt_misfit misfit;
        RT_TRY(rehearse(step, &misfit));
        if (misfit.value)
            return skips ? skip(step) : fail_at_misfit(step, misfit);
    }
    return write_in_place(step);
}

static rt_status take_step(rt_adam *optimizer, const rt_array *gradients, bool clears_gradients,
                           double gradient_scale, rt_step_stats *stats) {
    RT_REQUIRE(stats);
    RT_TRY(rt_check_struct_size("rt_step_stats", stats->struct_size,
                                RT_SIZE_THROUGH(rt_step_stats, skipped)));
    step step = {
        .optimizer = optimizer,
        .gradients = gradients,
        .clears_gradients = clears_gradients,
        .gradient_scale = gradient_scale,
        .stats = {.step = optimizer->step_count, .gradient_norm = NAN, .clip_scale = 1},
        .gradient_extents = optimizer->extents,
        .value_extents = optimizer->extents + optimizer->count,
        .slot_extents = optimizer->extents + 2 * optimizer->count,
    };
    RT_TRY(decide_and_write(&step));
    rt_write_struct(stats, &step.stats, sizeof step.stats);
    return RT_OK;
}

rt_status rt_adam_step(rt_adam *optimizer, double gradient_scale, rt_step_stats *stats) {
    RT_RETURN_IN_TURN(optimizer,
                      take_step(optimizer, optimizer->gradients, true, gradient_scale, stats));
}

static rt_status take_step_with(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                                double gradient_scale, rt_step_stats *stats) {
    RT_TRY(rt_check_passed_gradients(optimizer, gradients, count));
    return take_step(optimizer, gradients, false, gradient_scale, stats);
}

rt_status rt_adam_step_with(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                            double gradient_scale, rt_step_stats *stats) {
    RT_RETURN_IN_TURN(optimizer,
                      take_step_with(optimizer, gradients, count, gradient_scale, stats));
}

rt_status rt_adam_zero_gradients(rt_adam *optimizer) {
    RT_RETURN_IN_TURN(optimizer,
                      rt_zero_arrays(&optimizer->queue, optimizer->gradients, optimizer->count));
}
