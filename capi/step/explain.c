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

static rt_status fail_at_misfit(const rt_step *step) {
    const rt_misfit misfit = step->misfit;
    rt_adam *optimizer = step->optimizer;
    uint64_t element = 0;
    const uint64_t i = rt_find_value(optimizer, misfit.value, &element);
    if (misfit.operand == rt_direction_operand(optimizer))
        return RT_FAIL(RT_ERROR_OVERFLOW,
                       "%s is not finite: its momentum would overflow, or the iteration diverged",
                       rt_describe(rt_label_of(optimizer, "direction", i)).text);
    double gradient = 0;
    RT_TRY(rt_read_element(&optimizer->queue, &step->gradients[i],
                           rt_place_in_gradient(step, i, element), &gradient));
    const char *role = misfit.operand == RT_VALUE
                           ? "value"
                           : rt_field_name(optimizer->settings.rule, misfit.operand - RT_SLOT);
    const char *type = optimizer->values[i].dtype == RT_FLOAT64 ? "float64" : "float32";
    if (misfit.operand != RT_VALUE && optimizer->settings.state_precision != RT_PRECISION_FLOAT32)
        type = "float32's range";
    else if (misfit.operand == RT_VALUE && rt_dtype_size(optimizer->values[i].dtype) == 2)
        type = optimizer->values[i].dtype == RT_FLOAT16 ? "float16" : "bfloat16";
    return RT_FAIL(RT_ERROR_OVERFLOW,
                   "element %" PRIu64 " of %s would overflow %s; its gradient is %.7g", element,
                   rt_describe(rt_label_of(optimizer, role, i)).text, type, gradient);
}

static rt_status fail_at_gradient(rt_adam *const *optimizers, uint64_t count, rt_adam *culprit,
                                  uint64_t tensor, bool finds_element) {
    boundary found = {0};
    for (uint64_t i = 0; i < count; i++)
        extend(&found, optimizers[i]->names, optimizers[i]->gradient_norms, optimizers[i]->count);
    if (!finds_element)
        return RT_FAIL(RT_ERROR_NONFINITE, "%s", describe(&found).text);
    const rt_array *gradient = &culprit->step.gradients[tensor];
    rt_bad_element bad;
    RT_TRY(rt_find_bad_element(&culprit->queue, gradient, gradient->dtype, false, &bad));
    if (bad.is_found)
        bad.index = rt_place_in_tensor(&culprit->step, tensor, bad.index);
    const rt_status status =
        rt_fail_at_element(bad, rt_label_of(culprit, "gradient", tensor), RT_ERROR_NONFINITE);
    if (found.count == 1)
        return status;
    return RT_FAIL(status, "%s; %s", rt_latest_explanation().text, describe(&found).text);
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
    if (!optimizers[0]->step.has_other_participants)
        return RT_FAIL(RT_ERROR_OVERFLOW, "the gradient norm overflows float64");
    return RT_FAIL(RT_ERROR_NONFINITE, "another participant in the step has a gradient that is not "
                                       "finite, or the norm or one of its results overflows");
}

rt_status rt_explain_refusal(rt_adam *const *optimizers, uint64_t count, bool finds_element) {
    const rt_status status = fail_at_cause(optimizers, count, finds_element);
    return RT_FAIL(status, "step %" PRId64 ": %s", optimizers[0]->step_count + 1,
                   rt_latest_explanation().text);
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
    if (count != optimizer->count)
        return RT_REFUSE("there is room for %" PRIu64 " norms, but the optimizer has %" PRIu64
                         " parameters",
                         count, optimizer->count);
    for (uint64_t i = 0; i < count; i++)
        norms[i] = rt_is_checked(optimizer) ? optimizer->gradient_norms[i] : NAN;
    return RT_OK;
}

rt_status rt_adam_gradient_norms(rt_adam *optimizer, double *norms, uint64_t count) {
    RT_RETURN_IN_TURN(optimizer, copy_norms(optimizer, norms, count));
}
