/* Gives each tensor of a step its constants, and decides whether it may take the fast path. */
#include <string.h>

#include "capi/optimizer/optimizer.h"
#include "capi/step/proof.h"

/* Checkpoints resume exactly only while this stays as it is. */
static uint64_t random_key(uint64_t seed, int64_t step_count) {
    uint64_t x = seed * 0xd1342543de82ef95 + (uint64_t)step_count * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 32) * 0xbf58476d1ce4e5b9;
    return x ^ x >> 32;
}

/* A centered variance is the difference of two slots, so their rounding errors can cancel it and
 * leave a gradient divided by epsilon alone. One as small as those errors is not believed. */
static double least_variance(rt_state_precision precision) {
    return precision == RT_PRECISION_INT8       ? 0x1p-4
           : precision == RT_PRECISION_BFLOAT16 ? 0x1p-6
                                                : 0;
}

static const rt_group_plan *plan_group(rt_step *step, const rt_tensor *tensor) {
    rt_adam *optimizer = step->optimizer;
    const rt_settings *settings = &optimizer->settings;
    rt_group_plan *plan = &optimizer->group_plans[tensor->group];
    if (plan->step_count != tensor->step_count + 1) {
        const double *options = settings->groups[tensor->group].options;
        rt_constants *k = &optimizer->constants[step->constants_count];
        *k = rt_rule_constants(settings->rule, options, tensor->step_count + 1,
                               step->gradient_scale * step->stats.clip_scale);
        k->random_key = random_key(settings->seed, tensor->step_count + 1);
        k->least_variance = least_variance(settings->state_precision);
        *plan =
            (rt_group_plan){tensor->step_count + 1, (uint32_t)step->constants_count++,
                            rt_needed_slots(settings->rule, options), rt_constants_suit_float(k)};
    }
    return plan;
}

static bool prove_from(const rt_step *step, uint64_t i, rt_bounds bounds) {
    const rt_adam *optimizer = step->optimizer;
    rt_tensor *tensor = &optimizer->tensors[i];
    tensor->next_bounds = bounds;
    const rt_premises known = {rt_slots_used(optimizer, i), optimizer->values[i].dtype,
                               optimizer->settings.state_precision,
                               step->gradient_extents[i].largest, step->value_extents[i].largest};
    return rt_prove_tensor(optimizer->settings.rule, &optimizer->constants[tensor->constants_row],
                           &known, &tensor->next_bounds);
}

static bool could_be_proved(const rt_step *step, uint64_t i) {
    const rt_tensor *tensor = &step->optimizer->tensors[i];
    return !tensor->proved &&
           rt_constants_suit_float(&step->optimizer->constants[tensor->constants_row]) &&
           prove_from(step, i, (rt_bounds){0});
}

static rt_status measure_slots(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        for (int slot = 0; optimizer->tensors[i].is_remeasured && slot < RT_SLOT_LIMIT; slot++)
            RT_FOR_EACH_PIECE(piece, &optimizer->storage, i) {
                const rt_array run = rt_measurable_slot(optimizer, i, piece, slot);
                rt_queue_push_measurement(&optimizer->queue, &run, RT_MEASURE_LARGEST,
                                          i * RT_SLOT_LIMIT + (uint64_t)slot);
            }
    RT_TRY(rt_queue_measure(&optimizer->queue, 1, step->slot_extents,
                            optimizer->count * RT_SLOT_LIMIT));
    FOR_EACH_STEPPED(i, step)
        for (int slot = 0; optimizer->tensors[i].is_remeasured && slot < RT_SLOT_LIMIT; slot++)
            optimizer->tensors[i].bounds.of[slot] =
                step->slot_extents[i * RT_SLOT_LIMIT + slot].largest;
    return RT_OK;
}

static bool needs_ratio(const rt_adam *optimizer, uint64_t i) {
    const rt_rule_row *rule = optimizer->settings.rule;
    return optimizer->tensors[i].is_remeasured && optimizer->values[i].dtype == RT_FLOAT16 &&
           rule->first_moment != rule->second_moment &&
           rt_slots_used(optimizer, i) & RT_USES_SLOT_0 << rule->first_moment;
}

static void move_slot(rt_span *to, int to_slot, const rt_span *from, int from_slot) {
    to->operands[RT_SLOT + to_slot] = from->operands[RT_SLOT + from_slot];
    to->extras[RT_SLOT + to_slot] = from->extras[RT_SLOT + from_slot];
    to->formats[RT_SLOT + to_slot] = from->formats[RT_SLOT + from_slot];
}

static rt_status measure_ratios(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
            if (needs_ratio(optimizer, i)) {
                const rt_span whole = rt_span_of_piece(optimizer, i, piece);
                rt_span span = whole;
                move_slot(&span, 0, &whole, optimizer->settings.rule->first_moment);
                move_slot(&span, 1, &whole, optimizer->settings.rule->second_moment);
                span.row = (uint32_t)i; /* the formula has no constants */
                span.uses = RT_USES_SLOT_0 | RT_USES_SLOT_1;
                rt_queue_push(&optimizer->queue, &span);
            }
    rt_misfit unused;
    RT_TRY(rt_queue_rehearse(&optimizer->queue, RT_FORMULA_MOMENT_RATIO, optimizer->constants,
                             optimizer->count, &unused, step->slot_extents));
    FOR_EACH_STEPPED(i, step)
        if (needs_ratio(optimizer, i))
            optimizer->tensors[i].bounds.ratio = step->slot_extents[i].largest;
    return RT_OK;
}

/* Where only the carried bounds stand in the way, the real maxima decide. The path that a tensor
 * takes then depends on its state and not on its history, so a resumed run takes the same one. */
static rt_status prove_from_measured_state(rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        optimizer->tensors[i].is_remeasured = could_be_proved(step, i);
    RT_TRY(measure_slots(step));
    RT_TRY(measure_ratios(step));
    step->all_proved = true;
    FOR_EACH_STEPPED(i, step) {
        rt_tensor *tensor = &optimizer->tensors[i];
        if (tensor->is_remeasured)
            tensor->proved = prove_from(step, i, tensor->bounds);
        step->all_proved &= tensor->proved;
    }
    return RT_OK;
}

rt_status rt_step_prove(rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    const bool checked = rt_is_checked(optimizer);
    memset(optimizer->group_plans, 0, optimizer->settings.group_count * sizeof(rt_group_plan));
    step->constants_count = 0;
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
