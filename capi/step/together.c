/* Several optimizers of one process as one step. */
#include <stdlib.h>
#include <string.h>

#include "capi/norm.h"
#include "capi/optimizer/optimizer.h"
#include "capi/step/phases.h"
#include "capi/structs.h"

typedef struct joint_step {
    rt_adam *const *optimizers;
    uint64_t count;
    const rt_array *gradients;
    uint64_t gradient_count;
    double gradient_scale;
} joint_step;

static rt_status refuse_difference(const char *option, uint64_t index) {
    return RT_REFUSE("optimizers that step together need the same %s, but optimizer %" PRIu64
                     " differs from the first",
                     option, index);
}

static rt_status check_alike(const rt_settings *first, const rt_settings *other, uint64_t index) {
    static const char *const shared[] = {"maximum_gradient_norm", "spike_factor",
                                         "max_consecutive_skips"};
    if (other->on_nonfinite != first->on_nonfinite)
        return refuse_difference("on_nonfinite", index);
    if (other->validation != first->validation)
        return refuse_difference("validation", index);
    for (size_t i = 0; i < sizeof shared / sizeof *shared; i++) {
        double ours = 0, theirs = 0;
        RT_TRY(rt_get_option(first, RT_ALL_GROUPS, shared[i], &ours));
        RT_TRY(rt_get_option(other, RT_ALL_GROUPS, shared[i], &theirs));
        if (ours != theirs)
            return refuse_difference(shared[i], index);
    }
    return RT_OK;
}

static rt_status check_members(const joint_step *joint) {
    uint64_t parameter_count = joint->optimizers[0]->count;
    for (uint64_t i = 1; i < joint->count; i++) {
        RT_TRY(check_alike(&joint->optimizers[0]->settings, &joint->optimizers[i]->settings, i));
        parameter_count += joint->optimizers[i]->count;
    }
    if (joint->gradients && joint->gradient_count != parameter_count)
        return RT_REFUSE("there are %" PRIu64 " gradients for %" PRIu64 " parameters",
                         joint->gradient_count, parameter_count);
    return RT_OK;
}

/* Each has proved its step as if no other wrote to its arrays. */
static rt_status check_apart(const joint_step *joint) {
    uint64_t capacity = joint->optimizers[0]->held_count + joint->optimizers[0]->count;
    for (uint64_t i = 1; i < joint->count; i++)
        capacity += joint->optimizers[i]->held_count + joint->optimizers[i]->count;
    rt_region *regions = malloc(capacity * sizeof *regions);
    if (!regions)
        return RT_OUT_OF_MEMORY();
    uint64_t count = 0;
    for (uint64_t i = 0; i < joint->count; i++) {
        const rt_adam *optimizer = joint->optimizers[i];
        const rt_step *step = &optimizer->step;
        const uint64_t first = count;
        memcpy(regions + count, optimizer->held, optimizer->held_count * sizeof *regions);
        count += optimizer->held_count;
        FOR_EACH_STEPPED(tensor, step)
            regions[count++] = rt_region_of(&step->gradients[tensor], step->clears_gradients,
                                            rt_label_of(optimizer, "gradient", tensor));
        for (uint64_t own = first; own < count; own++)
            regions[own].optimizer = (uint32_t)i;
    }
    const rt_status status = rt_check_overlap(regions, count);
    free(regions);
    return status;
}

/* Optimizers that have stepped apart bring different guards, and must still decide alike. */
static void reconcile_guards(const joint_step *joint, rt_tally *tally) {
    const rt_guard *first = &joint->optimizers[0]->guard;
    int64_t skips = 0;
    for (uint64_t i = 0; i < joint->count; i++) {
        const rt_guard *guard = &joint->optimizers[i]->guard;
        if (guard->reference != first->reference || guard->measured_steps != first->measured_steps)
            rt_raise_flag_in_sums(tally->survey + RT_TALLY_SQUARES);
        skips = guard->consecutive_skips > skips ? guard->consecutive_skips : skips;
    }
    for (uint64_t i = 0; i < joint->count; i++)
        joint->optimizers[i]->step.guard.consecutive_skips = skips;
}

static rt_status take_phases(const joint_step *joint) {
    RT_TRY(check_members(joint));
    rt_tally tally = {0};
    const rt_array *gradients = joint->gradients;
    for (uint64_t i = 0; i < joint->count; i++) {
        rt_adam *optimizer = joint->optimizers[i];
        RT_TRY(rt_phase_measure(optimizer, gradients, optimizer->count, joint->gradient_scale,
                                tally.survey));
        gradients = gradients ? gradients + optimizer->count : NULL;
    }
    if (joint->count > 1)
        RT_TRY(check_apart(joint));
    reconcile_guards(joint, &tally);
    for (uint64_t i = 0; i < joint->count && tally.survey[RT_TALLY_UNPROVED] > 0; i++)
        RT_TRY(rt_phase_agree(&joint->optimizers[i]->step, &tally));
    bool is_refused = false;
    for (uint64_t i = 0; i < joint->count; i++)
        is_refused |= rt_phase_is_refused(&joint->optimizers[i]->step, &tally);
    if (is_refused)
        return rt_step_refuse(joint->optimizers, joint->count);
    for (uint64_t i = 0; i < joint->count; i++)
        RT_TRY(rt_phase_get_ready(&joint->optimizers[i]->step, &tally));
    for (uint64_t i = 0; i < joint->count; i++)
        RT_TRY(rt_step_write(&joint->optimizers[i]->step));
    return RT_OK;
}

static rt_status for_each(const joint_step *joint, rt_status (*visit)(rt_adam *)) {
    for (uint64_t i = 0; i < joint->count; i++)
        RT_TRY(visit(joint->optimizers[i]));
    return RT_OK;
}

static rt_status step_in_turn(const joint_step *joint, rt_step_stats *stats) {
    for (uint64_t i = 0; i < joint->count; i++)
        RT_TRY(rt_turn_check_outermost(&joint->optimizers[i]->turn));
    const rt_float_mode callers = rt_float_mode_enter();
    rt_status status = for_each(joint, rt_before_reading);
    status = status == RT_OK ? take_phases(joint) : status;
    status = status == RT_OK ? for_each(joint, rt_after_writing) : status;
    rt_float_mode_leave(callers);
    for (uint64_t i = 0; i < joint->count; i++)
        joint->optimizers[i]->step.phase = RT_PHASE_IDLE;
    if (status == RT_OK)
        rt_write_struct(stats, &joint->optimizers[0]->step.stats, sizeof *stats);
    return status;
}

static int by_address(const void *left, const void *right) {
    const uintptr_t a = (uintptr_t)*(rt_adam *const *)left, b = (uintptr_t)*(rt_adam *const *)right;
    return (a > b) - (a < b);
}

/* Turns are taken in the order of the addresses, so two threads cannot wait for each other. */
static rt_status take_turns_and_step(const joint_step *joint, rt_adam **sorted,
                                     rt_step_stats *stats) {
    memcpy((void *)sorted, (const void *)joint->optimizers, joint->count * sizeof *sorted);
    qsort((void *)sorted, joint->count, sizeof *sorted, by_address);
    for (uint64_t i = 1; i < joint->count; i++)
        if (sorted[i] == sorted[i - 1])
            return RT_REFUSE("an optimizer is listed twice");
    rt_status status = RT_OK;
    uint64_t taken = 0;
    while (taken < joint->count && (status = rt_turn_take(&sorted[taken]->turn)) == RT_OK)
        taken++;
    if (status == RT_OK)
        status = step_in_turn(joint, stats);
    while (taken > 0)
        rt_turn_give(&sorted[--taken]->turn);
    return status;
}

rt_status rt_adam_step_together(rt_adam *const *optimizers, uint64_t count,
                                const rt_array *gradients, uint64_t gradient_count,
                                double gradient_scale, rt_step_stats *stats) {
    RT_REQUIRE(optimizers);
    RT_TRY(rt_check_stats(stats));
    if (count == 0 || count > RT_MOST_PARAMETERS)
        return RT_REFUSE("there are %" PRIu64 " optimizers; there must be from 1 to %d", count,
                         RT_MOST_PARAMETERS);
    for (uint64_t i = 0; i < count; i++)
        if (!optimizers[i])
            return RT_REFUSE("optimizer %" PRIu64 " is null", i);
    rt_adam **sorted = (rt_adam **)malloc(count * sizeof *sorted);
    if (!sorted)
        return RT_OUT_OF_MEMORY();
    const joint_step joint = {optimizers, count, gradients, gradient_count, gradient_scale};
    const rt_status status = take_turns_and_step(&joint, sorted, stats);
    free((void *)sorted);
    return status;
}
