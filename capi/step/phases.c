/* The step in phases, with a tally that the participants add up in between. */
#include "capi/step/phases.h"

#include <math.h>

#include "capi/matrices/directions.h"
#include "capi/norm.h"
#include "capi/optimizer/optimizer.h"
#include "capi/structs.h"

static rt_status check_tally(const rt_tally *tally) {
    RT_REQUIRE(tally);
    return rt_check_struct_size("rt_tally", tally->struct_size, RT_SIZE_THROUGH(rt_tally, verdict));
}

static bool is_unusable(const rt_adam *optimizer) {
    return !optimizer || rt_turn_is_abandoned(&optimizer->turn);
}

static rt_status count_failure(rt_adam *optimizer, rt_status status, double *counts) {
    if (status != RT_OK) {
        optimizer->step.phase = RT_PHASE_IDLE;
        counts[RT_TALLY_FAILED] += 1;
    }
    return status;
}

/* Clipping only shrinks every bound, so a step that is safe unclipped needs no second round. */
rt_status rt_phase_measure(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                           double gradient_scale, double *survey) {
    rt_step *step = &optimizer->step;
    RT_TRY(rt_step_begin(optimizer, gradients, count, gradient_scale));
    step->phase = RT_PHASE_MEASURED;
    survey[RT_TALLY_UNPROVED] += rt_takes_directions(optimizer); /* they depend on the norm */
    if (!rt_is_checked(optimizer))
        return RT_OK;
    RT_TRY(rt_step_survey(step, true));
    rt_add_squared_norm(step->stats.gradient_norm, survey + RT_TALLY_SQUARES);
    if (rt_step_restarts_guard(step))
        rt_raise_flag_in_sums(survey + RT_TALLY_SQUARES);
    if (!isfinite(step->stats.gradient_norm)) {
        survey[RT_TALLY_NONFINITE] += 1;
        return RT_OK;
    }
    if (rt_takes_directions(optimizer))
        return RT_OK;
    RT_TRY(rt_step_prove(step));
    survey[RT_TALLY_UNPROVED] += !step->all_proved;
    return RT_OK;
}

rt_status rt_adam_measure(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                          double gradient_scale, rt_tally *tally) {
    RT_TRY(check_tally(tally));
    tally->survey[RT_TALLY_FAILED] += is_unusable(optimizer);
    RT_RETURN_STEPPING(optimizer, count_failure(optimizer,
                                                rt_phase_measure(optimizer, gradients, count,
                                                                 gradient_scale, tally->survey),
                                                tally->survey));
}

static rt_status check_measured(const rt_step *step) {
    if (step->phase != RT_PHASE_MEASURED && step->phase != RT_PHASE_AGREED)
        return RT_REFUSE("no step is in hand: rt_adam_measure comes first, and must succeed");
    return RT_OK;
}

/* Whether there is a norm to step by. */
static bool take_norm(rt_step *step, const rt_tally *tally) {
    if (!rt_is_checked(step->optimizer))
        return true;
    step->stats.gradient_norm = rt_norm_of_sums(tally->survey + RT_TALLY_SQUARES);
    if (rt_sums_have_flag(tally->survey + RT_TALLY_SQUARES))
        rt_guard_restart(&step->guard);
    return isfinite(step->stats.gradient_norm) && tally->survey[RT_TALLY_NONFINITE] == 0;
}

static bool may_go_on(const rt_tally *tally) {
    return tally->survey[RT_TALLY_FAILED] == 0 && tally->survey[RT_TALLY_NONFINITE] == 0 &&
           isfinite(rt_norm_of_sums(tally->survey + RT_TALLY_SQUARES));
}

static rt_status look_ahead(rt_step *step, const rt_tally *tally, const rt_array *directions,
                            uint64_t count) {
    RT_TRY(check_measured(step));
    RT_TRY(rt_check_takes_directions(step->optimizer));
    if (step->phase != RT_PHASE_MEASURED)
        return RT_REFUSE("rt_adam_look_ahead comes before rt_adam_agree");
    take_norm(step, tally);
    RT_TRY(rt_step_clip(step));
    return rt_look_ahead_into(step, directions, count);
}

rt_status rt_adam_look_ahead(rt_adam *optimizer, rt_tally *tally, const rt_array *directions,
                             uint64_t count, int32_t *is_wanted) {
    RT_TRY(check_tally(tally));
    RT_REQUIRE(is_wanted);
    const rt_float_mode mode = rt_float_mode_enter();
    *is_wanted = may_go_on(tally);
    rt_float_mode_leave(mode);
    tally->verdict[RT_TALLY_FAILED] += is_unusable(optimizer);
    RT_RETURN_STEPPING(
        optimizer,
        count_failure(optimizer,
                      *is_wanted ? look_ahead(&optimizer->step, tally, directions, count) : RT_OK,
                      tally->verdict));
}

rt_status rt_phase_agree(rt_step *step, rt_tally *tally) {
    RT_TRY(check_measured(step));
    if (tally->survey[RT_TALLY_FAILED] != 0 || !take_norm(step, tally))
        return RT_OK;
    step->phase = RT_PHASE_AGREED;
    RT_TRY(rt_step_clip(step));
    RT_TRY(rt_step_rehearse(step));
    tally->verdict[RT_TALLY_NONFINITE] += step->misfit.value != NULL;
    return RT_OK;
}

rt_status rt_adam_agree(rt_adam *optimizer, rt_tally *tally) {
    RT_TRY(check_tally(tally));
    tally->verdict[RT_TALLY_FAILED] += is_unusable(optimizer);
    RT_RETURN_STEPPING(optimizer, count_failure(optimizer, rt_phase_agree(&optimizer->step, tally),
                                                tally->verdict));
}

bool rt_phase_is_refused(rt_step *step, const rt_tally *tally) {
    return !take_norm(step, tally) || tally->verdict[RT_TALLY_NONFINITE] != 0 || step->misfit.value;
}

rt_status rt_phase_get_ready(rt_step *step, const rt_tally *tally) {
    rt_adam *optimizer = step->optimizer;
    const bool is_proved = step->all_proved || !rt_is_checked(optimizer);
    if (step->phase == RT_PHASE_MEASURED) {
        if (!is_proved || tally->survey[RT_TALLY_UNPROVED] != 0)
            return RT_REFUSE("this step needs rt_adam_agree before rt_adam_apply");
        RT_TRY(rt_step_clip(step));
    }
    const uint64_t piece_count = optimizer->storage.first_piece[optimizer->count];
    return rt_queue_reserve(&optimizer->queue, piece_count);
}

static rt_status conclude(rt_step *step, const rt_tally *tally) {
    RT_TRY(check_measured(step));
    if (tally->survey[RT_TALLY_FAILED] != 0 || tally->verdict[RT_TALLY_FAILED] != 0)
        return RT_FAIL(RT_ERROR_ELSEWHERE, "another participant in the step failed");
    step->has_other_participants = true;
    if (rt_phase_is_refused(step, tally))
        return rt_step_refuse(&step->optimizer, 1);
    RT_TRY(rt_phase_get_ready(step, tally));
    return rt_step_write(step);
}

static rt_status apply(rt_step *step, const rt_tally *tally, rt_step_stats *stats) {
    const rt_status status = conclude(step, tally);
    step->phase = RT_PHASE_IDLE;
    if (status == RT_OK)
        rt_write_struct(stats, &step->stats, sizeof *stats);
    return status;
}

rt_status rt_adam_apply(rt_adam *optimizer, const rt_tally *tally, rt_step_stats *stats) {
    RT_TRY(check_tally(tally));
    RT_TRY(rt_check_stats(stats));
    RT_RETURN_STEPPING(optimizer, apply(&optimizer->step, tally, stats));
}
