// Finds out why a step cannot be taken. That is rare, so one thread does it all.
#pragma once

#include "kernels/cuda/ledger.cuh"

namespace {

// The first element of a surveyed span that is not finite.
RT_INLINE rt_cause bad_element(const rt_ledger &ledger, rt_cause_kind kind, uint64_t tensor,
                               const rt_span &span) {
    const rt_finding *finding = ledger.findings[RT_PASS_SURVEY] + span.first_tile;
    const rt_reference array =
        rt_reference_to({span.operands[RT_VALUE], span.size, span.formats[RT_VALUE]});
    uint64_t element = 0;
    for (; isfinite(finding->extent.largest); finding++)
        element += span.tile_size;
    while (element + 1 < span.size && isfinite(number_at(array, element)))
        element++;
    return {kind, 0, tensor, element, number_at(array, element)};
}

// Whether the step needs state that is not allocated. The host cannot check that for a replay.
RT_INLINE bool lacks_state(const rt_ledger &ledger, uint64_t tensor) {
    const auto spans = spans_of(ledger, RT_PASS_UPDATE, tensor);
    if (spans.size() == 0)
        return false;
    const rt_span &span = *spans.first;
    const unsigned uses = terms_of(ledger, tensor).uses;
    bool lacks = (uses & RT_KEEPS_AVERAGE && !span.average) ||
                 (rt_dtype_size(span.formats[RT_VALUE]) == 2 && !span.extras[RT_VALUE]);
    for (int slot = RT_SLOT; slot < RT_OPERAND_COUNT; slot++) {
        const bool lacks_scales = rt_dtype_size(span.formats[slot]) == 1 && !span.extras[slot];
        lacks |= is_read(uses, slot) && (!span.operands[slot] || lacks_scales);
    }
    return lacks;
}

// A fault in a tensor that has a gradient, of a kind that fails the step even if skipping is on.
RT_INLINE rt_cause fault_of(const rt_errand &errand, uint64_t tensor, bool finds_element) {
    const rt_ledger &ledger = errand.ledger;
    if (ledger.accounts[tensor].step_count == INT64_MAX)
        return {RT_COUNT_OVERFLOWS, 0, tensor, 0, 0};
    if (lacks_state(ledger, tensor))
        return {RT_UNBOUND, 0, tensor, 0, 0};
    const rt_reference scale = rate_scale_of(errand, tensor);
    if (scale && !isfinite(number_at(scale)))
        return {RT_BAD_RATE, 0, tensor, 0, number_at(scale)};
    if (!terms_of(ledger, tensor).checks_values || isfinite(ledger.drafts[tensor].largest_value))
        return {};
    const rt_span &value = spans_of(ledger, RT_PASS_SURVEY, tensor).begin()[1];
    return finds_element ? bad_element(ledger, RT_BAD_VALUE, tensor, value)
                         : rt_cause{RT_BAD_VALUE, 0, tensor, 0, 0};
}

// The same for the step as a whole.
RT_INLINE rt_cause fault_of(const rt_errand &errand) {
    const rt_ledger &ledger = errand.ledger;
    const double rate = errand.learning_rate ? number_at(errand.learning_rate) : 0;
    const double scale = ledger.draft->gradient_scale;
    if (ledger.totals->is_paused)
        return {RT_PAUSED, 0, ledger.count, 0, 0};
    if (!(rate >= 0 && isfinite(rate)))
        return {RT_BAD_RATE, 0, ledger.count, 0, rate};
    if (!(scale > 0 && isfinite(scale)))
        return {RT_BAD_LOSS_SCALE, 0, ledger.count, 0, number_at(errand.loss_scale)};
    if (ledger.totals->step_count == INT64_MAX)
        return {RT_COUNT_OVERFLOWS, 0, ledger.count, 0, 0};
    return {};
}

// The first rehearsed result of a tensor that does not fit its type.
RT_INLINE rt_cause misfit_in(const rt_ledger &ledger, uint64_t tensor) {
    uint64_t begin = 0;
    for (const rt_span &span : spans_of(ledger, RT_PASS_REHEARSAL, tensor)) {
        for (const rt_finding &finding : findings_of(ledger, RT_PASS_REHEARSAL, span))
            if (const uint64_t misfit = finding.rehearsal.misfit; misfit != RT_NO_MISFIT) {
                const uint64_t element = begin + misfit / RT_OPERAND_COUNT;
                return {RT_RESULT_OVERFLOWS, int(misfit % RT_OPERAND_COUNT), tensor, element,
                        number_at(ledger.posted[tensor], element)};
            }
        begin += span.size;
    }
    return {};
}

__device__ __noinline__ rt_cause find_cause(const rt_errand &errand) {
    const rt_ledger &ledger = errand.ledger;
    const double *tally = tally_of(errand);
    if (tally[RT_TALLY_FAILED] != 0) {
        rt_cause cause = fault_of(errand);
        for (uint64_t i = 0; i < ledger.count && !cause.kind; i++)
            if (ledger.posted[i])
                cause = fault_of(errand, i, true);
        return cause.kind ? cause : rt_cause{RT_FAILED_ELSEWHERE, 0, 0, 0, 0};
    }
    for (uint64_t i = ledger.count; i-- > 0;)
        if (!isfinite(ledger.drafts[i].largest_gradient))
            return bad_element(ledger, RT_BAD_GRADIENT, i,
                               *spans_of(ledger, RT_PASS_SURVEY, i).begin());
    for (uint64_t i = 0; i < ledger.count; i++)
        if (!ledger.drafts[i].is_proved)
            if (const rt_cause cause = misfit_in(ledger, i); cause.kind)
                return cause;
    const rt_cause_kind kind = tally[RT_TALLY_VETOED] != 0 ? RT_VETOED_TOO_OFTEN
                               : errand.tally              ? RT_BAD_ELSEWHERE
                                                           : RT_NORM_OVERFLOWS;
    return {kind, 0, 0, 0, 0};
}

} // namespace
