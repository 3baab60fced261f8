/* Gives each tensor of a step its constants, and decides whether it may take the fast path. */
#include <string.h>

#include "capi/optimizer/fields.h"
#include "capi/step/step.h"
#include "kernels/step/policy.h"

/* Other rules' constants are the same for every type, so their tensors share rows. */
static rt_dtype type_for_constants(const rt_adam *optimizer, const rt_tensor *tensor) {
    return optimizer->reductions ? optimizer->values[tensor - optimizer->tensors].dtype : 0;
}

static uint32_t add_constants(rt_step *step, const rt_tensor *tensor) {
    rt_adam *optimizer = step->optimizer;
    const rt_settings *settings = &optimizer->settings;
    const rt_occasion occasion = {settings->groups[tensor->group].options,
                                  tensor->step_count + 1,
                                  step->gradient_scale * step->stats.clip_scale,
                                  settings->state_precision,
                                  settings->rule->decouples_decay,
                                  tensor->running,
                                  type_for_constants(optimizer, tensor)};
    const uint32_t index = (uint32_t)step->row_count++;
    rt_row *row = &optimizer->rows[index];
    row->suits_float =
        settings->rule->prepare(&occasion, &optimizer->constants[index], &row->next_running);
    optimizer->constants[index].random_key = rt_random_key(settings->seed, occasion.count);
    row->options = occasion.options;
    row->step_count = tensor->step_count;
    row->running = tensor->running;
    row->value_type = occasion.value_type;
    row->uses = rt_needed_slots(settings->rule, occasion.options);
    row->wide.count = row->float16.count = 0;
    return index;
}

/* Some programs make a group of each tensor, with a few sets of options among them all. Looking
 * back only this far keeps the time linear when all groups differ. */
enum { ROWS_SEARCHED = 4 };

static bool has_same_past(const rt_adam *optimizer, const rt_row *row, const rt_tensor *tensor) {
    bool is_same = row->step_count == tensor->step_count &&
                   row->value_type == type_for_constants(optimizer, tensor);
    for (int i = 0; i < RT_RUNNING_LIMIT; i++)
        is_same &= row->running.of[i] == tensor->running.of[i];
    return is_same;
}

static uint32_t find_or_add_constants(rt_step *step, const rt_tensor *tensor) {
    const rt_group *group = &step->optimizer->settings.groups[tensor->group];
    for (uint64_t back = 1; back <= ROWS_SEARCHED && back <= step->row_count; back++) {
        const rt_row *row = &step->optimizer->rows[step->row_count - back];
        bool is_alike = has_same_past(step->optimizer, row, tensor);
        for (int i = 0; is_alike && i < RT_OPTION_LIMIT; i++)
            is_alike = row->options[i] == group->options[i];
        if (is_alike)
            return (uint32_t)(step->row_count - back);
    }
    return add_constants(step, tensor);
}

/* A tensor shares the constants of the one before it in its group, if their step counts and running
 * numbers agree. */
static void assign_constants(rt_step *step, rt_tensor *tensor) {
    rt_group_plan *plan = &step->optimizer->group_plans[tensor->group];
    if (!plan->has_row ||
        !has_same_past(step->optimizer, &step->optimizer->rows[plan->row], tensor))
        *plan = (rt_group_plan){true, find_or_add_constants(step, tensor)};
    tensor->row = plan->row;
}

static rt_row *row_of(const rt_adam *optimizer, uint64_t i) {
    return &optimizer->rows[optimizer->tensors[i].row];
}

static rt_maxima *maxima_for(const rt_adam *optimizer, uint64_t i) {
    rt_row *row = row_of(optimizer, i);
    return optimizer->values[i].dtype == RT_FLOAT16 ? &row->float16 : &row->wide;
}

static rt_maxima own_maxima(const rt_step *step, uint64_t i, rt_bounds bounds) {
    return (rt_maxima){.count = 1,
                       .gradient = step->gradient_extents[i].largest,
                       .value = step->value_extents[i].largest,
                       .direction =
                           step->direction_extents ? step->direction_extents[i].largest : 0,
                       .size = step->optimizer->values[i].size,
                       .bounds = bounds};
}

/* Keeps a NaN, which no proof accepts. */
static void raise_to(double *bound, double other) {
    *bound = other > *bound || isnan(other) ? other : *bound;
}

static void include(rt_maxima *all, const rt_maxima *one) {
    if (all->count++ == 0) {
        *all = *one;
        return;
    }
    raise_to(&all->gradient, one->gradient);
    raise_to(&all->value, one->value);
    raise_to(&all->direction, one->direction);
    all->size = one->size > all->size ? one->size : all->size;
    raise_to(&all->bounds.ratio, one->bounds.ratio);
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        raise_to(&all->bounds.of[slot], one->bounds.of[slot]);
}

/* Runs the rule's proof, which advances the bounds to those after the step. */
static void prove(const rt_adam *optimizer, uint64_t index, bool is_float16, rt_maxima *maxima) {
    const rt_row *row = &optimizer->rows[index];
    const rt_premises known = {row->uses,        is_float16,    optimizer->settings.state_precision,
                               maxima->gradient, maxima->value, maxima->direction,
                               maxima->size};
    maxima->is_proved =
        maxima->count > 0 && row->suits_float &&
        optimizer->settings.rule->prove(&optimizer->constants[index], &known, &maxima->bounds);
}

static bool prove_alone(const rt_step *step, uint64_t i, rt_bounds bounds) {
    const rt_adam *optimizer = step->optimizer;
    rt_tensor *tensor = &optimizer->tensors[i];
    rt_maxima own = own_maxima(step, i, bounds);
    prove(optimizer, tensor->row, optimizer->values[i].dtype == RT_FLOAT16, &own);
    tensor->next_bounds = own.bounds;
    return own.is_proved;
}

static bool could_be_proved(const rt_step *step, uint64_t i) {
    return !step->optimizer->tensors[i].proved && prove_alone(step, i, (rt_bounds){0});
}

static rt_status measure_slots(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        for (int slot = 0; optimizer->tensors[i].is_remeasured && slot < RT_SLOT_LIMIT; slot++)
            RT_FOR_EACH_PIECE(piece, &optimizer->storage, i) {
                const rt_array part = rt_measurable_slot(optimizer, i, piece, slot);
                rt_queue_push_measurement(&optimizer->queue, &part, RT_MEASURE_LARGEST,
                                          i * RT_SLOT_LIMIT + (uint64_t)slot);
            }
    RT_TRY(
        rt_queue_measure(&optimizer->queue, step->slot_extents, optimizer->count * RT_SLOT_LIMIT));
    FOR_EACH_STEPPED(i, step)
        for (int slot = 0; optimizer->tensors[i].is_remeasured && slot < RT_SLOT_LIMIT; slot++)
            optimizer->tensors[i].bounds.of[slot] =
                step->slot_extents[i * RT_SLOT_LIMIT + slot].largest;
    return RT_OK;
}

static bool needs_ratio(const rt_adam *optimizer, uint64_t i) {
    const rt_rule_definition *rule = optimizer->settings.rule;
    return optimizer->tensors[i].is_remeasured && optimizer->values[i].dtype == RT_FLOAT16 &&
           rule->first_moment >= 0 &&
           rt_slots_used(optimizer, i) & RT_USES_SLOT_0 << rule->first_moment;
}

static void move_slot(rt_span *to, int to_slot, const rt_span *from, int from_slot) {
    to->operands[RT_SLOT + to_slot] = from->operands[RT_SLOT + from_slot];
    to->extras[RT_SLOT + to_slot] = from->extras[RT_SLOT + from_slot];
    to->formats[RT_SLOT + to_slot] = from->formats[RT_SLOT + from_slot];
}

rt_span rt_span_of_ratio(const rt_adam *optimizer, uint64_t tensor, const rt_piece *piece) {
    rt_span whole;
    rt_span_of_piece(optimizer, tensor, piece, &whole);
    rt_span span = whole;
    move_slot(&span, 0, &whole, optimizer->settings.rule->first_moment);
    move_slot(&span, 1, &whole, optimizer->settings.rule->second_moment);
    span.row = (uint32_t)tensor; /* the formula has no constants */
    span.uses = RT_USES_SLOT_0 | RT_USES_SLOT_1;
    return span;
}

static rt_status measure_ratios(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    FOR_EACH_STEPPED(i, step)
        RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
            if (needs_ratio(optimizer, i)) {
                const rt_span span = rt_span_of_ratio(optimizer, i, piece);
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

/* Carried bounds may be far above the state that they bound. So a tensor that would be proved with
 * a state of zeros has its real state measured, and is tried again. Its path then depends on its
 * state and not on its history, so a resumed run takes the same one. */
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
            tensor->proved = prove_alone(step, i, tensor->bounds);
        step->all_proved &= tensor->proved;
    }
    return RT_OK;
}

rt_status rt_step_prove(rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    memset(optimizer->group_plans, 0, optimizer->settings.group_count * sizeof(rt_group_plan));
    step->row_count = 0;
    step->all_proved = true;
    if (!rt_is_checked(optimizer)) {
        FOR_EACH_STEPPED(i, step) {
            assign_constants(step, &optimizer->tensors[i]);
            optimizer->tensors[i].proved = row_of(optimizer, i)->suits_float;
            step->all_proved &= optimizer->tensors[i].proved;
        }
        return RT_OK;
    }

    /* What holds for the maxima over a row's tensors holds for each of them, so in ordinary
     * training one proof serves them all. */
    FOR_EACH_STEPPED(i, step) {
        assign_constants(step, &optimizer->tensors[i]);
        const rt_maxima own = own_maxima(step, i, optimizer->tensors[i].bounds);
        include(maxima_for(optimizer, i), &own);
    }
    for (uint64_t row = 0; row < step->row_count; row++) {
        prove(optimizer, row, false, &optimizer->rows[row].wide);
        prove(optimizer, row, true, &optimizer->rows[row].float16);
    }
    FOR_EACH_STEPPED(i, step) {
        rt_tensor *tensor = &optimizer->tensors[i];
        const rt_maxima *shared = maxima_for(optimizer, i);
        tensor->next_bounds = shared->bounds;
        tensor->proved = shared->is_proved || prove_alone(step, i, tensor->bounds);
        step->all_proved &= tensor->proved;
    }
    return step->all_proved ? RT_OK : prove_from_measured_state(step);
}
