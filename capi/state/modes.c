/* Moves the values between the point that a rule trains and the one at which it is evaluated. */
#include "capi/state/bind.h"
#include "capi/state/storage.h"

static double share_of(const rt_adam *optimizer, uint64_t tensor) {
    return optimizer->tensors[tensor].running.of[optimizer->settings.rule->evaluation.share];
}

/* As in a step's proof, a move below 2^102 cannot overflow any type but float16. */
static bool may_overflow(const rt_adam *optimizer, uint64_t tensor) {
    const int slot = optimizer->settings.rule->evaluation.slot;
    return optimizer->values[tensor].dtype == RT_FLOAT16 ||
           !(share_of(optimizer, tensor) * optimizer->tensors[tensor].bounds.of[slot] < 0x1p102);
}

/* In double, so that a value is rounded once, whatever is known of its slot. */
static void push_move(rt_adam *optimizer, uint64_t tensor) {
    const int slot = RT_SLOT + optimizer->settings.rule->evaluation.slot;
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, tensor) {
        rt_span span;
        rt_span_of_piece(optimizer, tensor, piece, &span);
        span.operands[RT_GRADIENT] = span.operands[slot];
        span.extras[RT_GRADIENT] = span.extras[slot];
        span.formats[RT_GRADIENT] = span.formats[slot];
        span.row = (uint32_t)tensor;
        span.uses = RT_READS_VALUE | RT_READS_GRADIENT;
        span.exact = true;
        rt_queue_push(&optimizer->queue, &span);
    }
}

static rt_status fail_at_misfit(const rt_adam *optimizer, rt_misfit misfit) {
    uint64_t element = 0;
    const uint64_t tensor = rt_find_value(optimizer, misfit.value, &element);
    return RT_FAIL(RT_ERROR_OVERFLOW, "element %" PRIu64 " of %s would overflow in the other mode",
                   element, rt_describe(rt_label_of(optimizer, "value", tensor)).text);
}

/* Adds to each value its share of the rule's slot, times `sign`. */
static rt_status move_values(rt_adam *optimizer, double sign) {
    RT_TRY(rt_check_not_torn(optimizer));
    RT_TRY(rt_storage_check_owner(&optimizer->storage));
    const uint64_t count = optimizer->count;
    for (uint64_t i = 0; i < count; i++) {
        if (share_of(optimizer, i) != 0 && rt_has_bound_state(optimizer))
            RT_TRY(rt_check_state_is_bound(optimizer, i));
        optimizer->constants[i] = (rt_constants){
            .own = {[RT_BLEND_KEEP] = 1, [RT_BLEND_GAIN] = sign * share_of(optimizer, i)}};
    }
    for (uint64_t i = 0; i < count; i++)
        if (share_of(optimizer, i) != 0 && may_overflow(optimizer, i))
            push_move(optimizer, i);
    rt_misfit misfit;
    RT_TRY(rt_queue_rehearse(&optimizer->queue, RT_FORMULA_BLEND, optimizer->constants, count,
                             &misfit, optimizer->extents));
    if (misfit.value)
        return fail_at_misfit(optimizer, misfit);
    for (uint64_t i = 0; i < count; i++)
        if (share_of(optimizer, i) != 0)
            push_move(optimizer, i);
    return rt_queue_apply(&optimizer->queue, RT_FORMULA_BLEND, optimizer->constants, count);
}

static rt_status set_mode(rt_adam *optimizer, rt_mode mode) {
    if (mode != RT_MODE_TRAIN && mode != RT_MODE_EVAL)
        return RT_REFUSE("%" PRId32 " is not a mode", mode);
    const bool evaluates = mode == RT_MODE_EVAL;
    if (!rt_has_modes(optimizer->settings.rule) || evaluates == optimizer->is_evaluating)
        return RT_OK;
    RT_TRY(rt_check_average_is_out(optimizer));
    RT_TRY(move_values(optimizer, evaluates ? -1 : 1));
    optimizer->is_evaluating = evaluates;
    return RT_OK;
}

rt_status rt_adam_set_mode(rt_adam *optimizer, rt_mode mode) {
    RT_RETURN_CHANGING(optimizer, set_mode(optimizer, mode));
}

rt_status rt_adam_mode(rt_adam *optimizer, rt_mode *mode) {
    RT_REQUIRE(mode);
    RT_RETURN_AT_ONCE(optimizer,
                      (*mode = optimizer->is_evaluating ? RT_MODE_EVAL : RT_MODE_TRAIN, RT_OK));
}
