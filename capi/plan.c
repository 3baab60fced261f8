/* Gives each tensor of a step its constants, and decides whether it may take the fast path. */
#include <string.h>

#include "capi/optimizer.h"
#include "capi/proof.h"

static const rt_group_plan *plan_group(rt_step *step, const rt_tensor *tensor) {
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

static bool prove_from(const rt_step *step, uint64_t i, rt_bounds bounds) {
    const rt_adam *optimizer = step->optimizer;
    rt_tensor *tensor = &optimizer->tensors[i];
    tensor->next_bounds = bounds;
    return rt_prove_tensor(optimizer->settings.rule, &optimizer->constants[tensor->constants_row],
                           rt_slots_used(optimizer, i), step->gradient_extents[i].largest,
                           step->value_extents[i].largest, &tensor->next_bounds);
}

static void push_slot_measurements(const rt_step *step, uint64_t i) {
    rt_adam *optimizer = step->optimizer;
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
        for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
            rt_queue_push_measurement(
                &optimizer->queue,
                &(rt_array){piece->slots[slot], piece->size, optimizer->values[i].dtype},
                RT_MEASURE_LARGEST, i * RT_SLOT_LIMIT + (uint64_t)slot);
}

static bool could_be_proved(const rt_step *step, uint64_t i) {
    const rt_tensor *tensor = &step->optimizer->tensors[i];
    return !tensor->proved &&
           rt_constants_suit_float(&step->optimizer->constants[tensor->constants_row]) &&
           prove_from(step, i, (rt_bounds){{0}});
}

/* Where only the carried bounds stand in the way, the real maxima decide. The path that a tensor
 * takes then depends on its state and not on its history, so a resumed run takes the same one. */
static rt_status prove_from_measured_state(rt_step *step) {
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
