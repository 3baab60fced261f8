#include "capi/step/explain.h"

#include <math.h>
#include <stdio.h>

#include "capi/step/sparse.h"

static _Thread_local rt_explanation handed_out;

/* What a list of gradient norms, in the order of the model, says about where a NaN was born. The
 * backward pass carries it to every earlier parameter, so the last bad gradient is the telling one.
 */
typedef struct boundary {
    uint64_t count, bad_count;
    const char *last_bad, *next_good; /* names, or NULL */
} boundary;

static void extend(boundary *found, const char *const *names, const double *norms, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        if (!isfinite(norms[i])) {
            found->bad_count++;
            found->last_bad = names[i];
            found->next_good = NULL;
        } else if (!found->next_good && norms[i] != 0) { /* 0 may be an absent gradient */
            found->next_good = names[i];
        }
    found->count += count;
}

static rt_explanation describe(const boundary *found) {
    rt_explanation said;
    if (found->bad_count == 0)
        (void)snprintf(said.text, sizeof said.text, "every gradient is finite");
    else if (found->bad_count == 1)
        (void)snprintf(said.text, sizeof said.text,
                       "1 of %" PRIu64 " gradients is not finite, that of '%.200s'", found->count,
                       found->last_bad);
    else if (found->next_good)
        (void)snprintf(said.text, sizeof said.text,
                       "%" PRIu64 " of %" PRIu64 " gradients are not finite: going backward, the "
                       "good ones end at '%.200s' and the bad ones begin at '%.200s'",
                       found->bad_count, found->count, found->next_good, found->last_bad);
    else
        (void)snprintf(said.text, sizeof said.text,
                       "%" PRIu64 " of %" PRIu64 " gradients are not finite: going backward, the "
                       "bad ones begin at once, at '%.200s', which points to the batch, the "
                       "forward pass or the loss",
                       found->bad_count, found->count, found->last_bad);
    return said;
}

rt_status rt_explain_gradient_norms(const char *const *names, const double *norms, uint64_t count,
                                    const char **text) {
    RT_REQUIRE(names);
    RT_REQUIRE(norms);
    RT_REQUIRE(text);
    for (uint64_t i = 0; i < count; i++)
        if (!names[i])
            return RT_REFUSE("name %" PRIu64 " is null", i);
    const rt_float_mode callers = rt_float_mode_enter();
    boundary found = {0};
    extend(&found, names, norms, count);
    handed_out = describe(&found);
    rt_float_mode_leave(callers);
    *text = handed_out.text;
    return RT_OK;
}

rt_explanation rt_latest_explanation(void) {
    rt_explanation copy;
    (void)snprintf(copy.text, sizeof copy.text, "%s", rt_last_error());
    return copy;
}

static rt_status fail_at_overflow(const rt_adam *optimizer, rt_cause cause) {
    const rt_dtype value_type = optimizer->values[cause.tensor].dtype;
    const bool is_value = cause.operand == RT_VALUE;
    const char *role =
        is_value ? "value" : rt_field_name(optimizer->settings.rule, cause.operand - RT_SLOT);
    const char *type = value_type == RT_FLOAT64 ? "float64" : "float32";
    if (!is_value && optimizer->settings.state_precision != RT_PRECISION_FLOAT32)
        type = "float32's range";
    else if (is_value && rt_dtype_size(value_type) == 2)
        type = value_type == RT_FLOAT16 ? "float16" : "bfloat16";
    return RT_FAIL(RT_ERROR_OVERFLOW,
                   "element %" PRIu64 " of %s would overflow %s; its gradient is %.7g",
                   cause.element, rt_describe(rt_label_of(optimizer, role, cause.tensor)).text,
                   type, cause.number);
}

/* Names the bad element too, unless `bad` is NULL. */
static rt_status fail_at_gradients(const boundary *found, const rt_bad_element *bad,
                                   rt_label label) {
    if (!bad)
        return RT_FAIL(RT_ERROR_NONFINITE, "%s", describe(found).text);
    const rt_status status = rt_fail_at_element(*bad, label, RT_ERROR_NONFINITE);
    if (found->count == 1)
        return status;
    return RT_FAIL(status, "%s; %s", rt_latest_explanation().text, describe(found).text);
}

static rt_status fail_with_no_culprit(bool has_other_participants) {
    if (!has_other_participants)
        return RT_FAIL(RT_ERROR_OVERFLOW, "the gradient norm overflows float64");
    return RT_FAIL(RT_ERROR_NONFINITE, "another participant in the step has a gradient that is not "
                                       "finite, or the norm or one of its results overflows");
}

static rt_status at_step(int64_t step, rt_status status) {
    return RT_FAIL(status, "step %" PRId64 ": %s", step, rt_latest_explanation().text);
}

rt_status rt_explain_no_skip(const rt_settings *settings, int64_t skips, rt_status cause) {
    if (settings->on_nonfinite == RT_ON_NONFINITE_RAISE)
        return cause;
    return RT_FAIL(RT_ERROR_NONFINITE,
                   "max_consecutive_skips is %.15g, and after %" PRId64
                   " skipped in a row this one is bad too: %s",
                   settings->guard.max_consecutive_skips, skips, rt_latest_explanation().text);
}

/* ---- A step that the host decides ---- */

static rt_status fail_at_misfit(const rt_step *step) {
    rt_adam *optimizer = step->optimizer;
    rt_cause cause = {.operand = step->misfit.operand};
    cause.tensor = rt_find_value(optimizer, step->misfit.value, &cause.element);
    if (cause.operand == rt_direction_operand(optimizer))
        return RT_FAIL(RT_ERROR_OVERFLOW,
                       "%s is not finite: its momentum would overflow, or the iteration diverged",
                       rt_describe(rt_label_of(optimizer, "direction", cause.tensor)).text);
    RT_TRY(rt_read_element(&optimizer->queue, &step->gradients[cause.tensor],
                           rt_place_in_gradient(step, cause.tensor, cause.element), &cause.number));
    return fail_at_overflow(optimizer, cause);
}

static rt_status fail_at_gradient(rt_adam *const *optimizers, uint64_t count, rt_adam *culprit,
                                  uint64_t tensor, bool finds_element) {
    boundary found = {0};
    for (uint64_t i = 0; i < count; i++)
        extend(&found, optimizers[i]->names, optimizers[i]->gradient_norms, optimizers[i]->count);
    const rt_array *gradient = &culprit->step.gradients[tensor];
    rt_bad_element bad = {0};
    if (finds_element)
        RT_TRY(rt_find_bad_element(&culprit->queue, gradient, gradient->dtype, false, &bad));
    if (bad.is_found)
        bad.index = rt_place_in_tensor(&culprit->step, tensor, bad.index);
    return fail_at_gradients(&found, finds_element ? &bad : NULL,
                             rt_label_of(culprit, "gradient", tensor));
}

static rt_status fail_at_cause(rt_adam *const *optimizers, uint64_t count, bool finds_element) {
    for (uint64_t i = count; i-- > 0;) {
        const rt_step *step = &optimizers[i]->step;
        if (step->misfit.value)
            return fail_at_misfit(step);
        for (uint64_t tensor = optimizers[i]->count; tensor-- > 0;)
            if (!isfinite(step->gradient_extents[tensor].largest))
                return fail_at_gradient(optimizers, count, optimizers[i], tensor, finds_element);
    }
    return fail_with_no_culprit(optimizers[0]->step.has_other_participants);
}

rt_status rt_explain_refusal(rt_adam *const *optimizers, uint64_t count, bool finds_element) {
    return at_step(optimizers[0]->step_count + 1, fail_at_cause(optimizers, count, finds_element));
}

/* ---- A step that a GPU has decided ---- */

static rt_status fail_as_reported(const rt_adam *optimizer, rt_cause cause, const double *norms,
                                  bool names_element) {
    const rt_bad_element bad = {.is_found = true, .index = cause.element, .number = cause.number};
    const double number = isnan(cause.number) ? NAN : cause.number; /* never "-nan" */
    const char *name = cause.tensor < optimizer->count ? optimizer->names[cause.tensor] : NULL;
    boundary found = {0};
    switch (cause.kind) {
    case RT_BAD_VALUE:
        return rt_fail_at_element(bad, (rt_label){"value", name, 0}, RT_ERROR_NONFINITE);
    case RT_BAD_RATE:
        return name ? RT_REFUSE("the rate of '%.200s' is %.9g; it must be finite", name, number)
                    : RT_REFUSE("learning_rate is %.9g; it must be finite and at least 0", number);
    case RT_BAD_LOSS_SCALE:
        return RT_REFUSE("the loss scale is %.9g; it must be finite and above 0", number);
    case RT_COUNT_OVERFLOWS: return RT_FAIL(RT_ERROR_OVERFLOW, "a step count would overflow");
    case RT_PAUSED:
        return RT_REFUSE("a graph was replayed in eval mode, or with the average in the values");
    case RT_UNBOUND:
        return RT_REFUSE("a graph was replayed while state of '%.200s' was not bound", name);
    case RT_FAILED_ELSEWHERE:
        return RT_FAIL(RT_ERROR_ELSEWHERE, "another participant in the step failed");
    case RT_BAD_GRADIENT:
        extend(&found, optimizer->names, norms, optimizer->count);
        return fail_at_gradients(&found, names_element ? &bad : NULL,
                                 (rt_label){"gradient", name, 0});
    case RT_RESULT_OVERFLOWS: return fail_at_overflow(optimizer, cause);
    case RT_VETOED_TOO_OFTEN:
        return RT_FAIL(RT_ERROR_NONFINITE, "it was vetoed, at a loss scale of at most 1");
    default: return fail_with_no_culprit(cause.kind == RT_BAD_ELSEWHERE);
    }
}

rt_status rt_explain_event(const rt_adam *optimizer, const rt_event *event, const double *norms,
                           bool has_failed) {
    const rt_status cause =
        at_step(event->step, fail_as_reported(optimizer, event->cause, norms, has_failed));
    const bool was_not_skipped = has_failed && event->cause.kind >= RT_BAD_GRADIENT;
    return was_not_skipped
               ? rt_explain_no_skip(&optimizer->settings, event->consecutive_skips, cause)
               : cause;
}

static rt_status explain_skip(const rt_adam *optimizer, const char **text) {
    RT_REQUIRE(text);
    handed_out = optimizer->latest_skip;
    *text = handed_out.text;
    return RT_OK;
}

rt_status rt_adam_explain_skip(rt_adam *optimizer, const char **text) {
    RT_RETURN_IN_TURN(optimizer, explain_skip(optimizer, text));
}

static rt_status copy_norms(const rt_adam *optimizer, double *norms, uint64_t count) {
    RT_REQUIRE(norms);
    RT_TRY(rt_check_room_for_each(optimizer, count, "norms"));
    for (uint64_t i = 0; i < count; i++)
        norms[i] = rt_is_checked(optimizer) ? optimizer->gradient_norms[i] : NAN;
    return RT_OK;
}

rt_status rt_adam_gradient_norms(rt_adam *optimizer, double *norms, uint64_t count) {
    RT_RETURN_IN_TURN(optimizer, copy_norms(optimizer, norms, count));
}
