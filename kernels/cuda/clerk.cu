// The clerk: one block that decides a step, with a thread for each tensor in turn. It reaches the
// same verdict and the same constants as capi/step does on the host, from the same functions.
// kernels/step/ledger.h shows where its four stages fall among the passes.
#include "kernels/cuda/causes.cuh"
#include "kernels/rules/proof.hpp"
#include "kernels/rules/registry.hpp"
#include "kernels/step/guard.h"
#include "kernels/step/squares.h"

#define FOR_EACH_OWN_TENSOR(i) for (uint64_t i = threadIdx.x; (i) < ledger.count; (i) += blockDim.x)

namespace {

// ---- Add up: the survey's findings become norms, and a share of the tally ----

RT_INLINE rt_extent surveyed(const rt_ledger &ledger, const rt_span &span) {
    static_assert(sizeof(rt_finding) == sizeof(rt_extent));
    const auto findings = findings_of(ledger, RT_PASS_SURVEY, span);
    return rt_join_extents(&findings.first->extent, findings.size());
}

// rt_join_extents, in its order, with a warp to do the reading.
RT_INLINE rt_extent join_in_warp(const rt_extent *parts, uint64_t count) {
    rt_extent whole = {0, 0};
    for (uint64_t i = threadIdx.x; i < count; i += warp_size)
        whole.largest = rt_larger(whole.largest, parts[i].largest);
    whole.largest =
        reduce_warp(whole.largest, warp_size, [](double a, double b) { return rt_larger(a, b); });
    for (uint64_t first = 0; first < count; first += warp_size) {
        const uint64_t i = first + threadIdx.x;
        const double own = i < count ? rt_squares_within(parts[i], whole.largest) : 0;
#pragma unroll
        for (unsigned lane = 0; lane < warp_size; lane++)
            whole.sum_of_squares += __shfl_sync(~0U, own, lane);
    }
    return whole;
}

// A loss scale that has decayed to 0 counts as 1, so that nothing is divided by 0.
RT_INLINE double loss_scale_of(const rt_errand &errand) {
    const double scale = errand.loss_scale ? number_at(errand.loss_scale) : 1;
    return scale == 0 ? 1 : scale;
}

RT_INLINE void add_up(const rt_errand &errand) {
    const rt_ledger &ledger = errand.ledger;
    const double scale = errand.gradient_scale / loss_scale_of(errand);
    bool fails = false, is_first = false;
    FOR_EACH_OWN_TENSOR(i) {
        const auto spans = spans_of(ledger, RT_PASS_SURVEY, i);
        rt_extent gradient = spans.size() > 0 ? surveyed(ledger, spans.first[0]) : rt_extent{};
        const rt_extent value = spans.size() > 1 ? surveyed(ledger, spans.first[1]) : rt_extent{};
        ledger.drafts[i].largest_gradient = gradient.largest;
        ledger.drafts[i].largest_value = value.largest;
        ledger.accounts[i].gradient_norm = rt_norm_of(gradient, scale);
        if (errand.tally && ledger.entries[i].is_replica && isfinite(gradient.largest))
            gradient = {};
        ledger.gradient_extents[i] = gradient;
        if (ledger.posted[i]) {
            fails |= fault_of(errand, i, false).kind != RT_NO_CAUSE;
            is_first |= ledger.accounts[i].step_count == 0;
        }
    }
    fails = __syncthreads_or(fails);
    is_first = __syncthreads_or(is_first);
    if (threadIdx.x >= warp_size)
        return;
    const rt_extent all = join_in_warp(ledger.gradient_extents, ledger.count);
    if (threadIdx.x != 0)
        return;
    ledger.draft->gradient_scale = scale;
    for (double &sum : ledger.draft->tally)
        sum = 0;
    double *tally = tally_of(errand);
    tally[RT_TALLY_FAILED] += fails || fault_of(errand).kind != RT_NO_CAUSE;
    tally[RT_TALLY_VETOED] += errand.veto && number_at(errand.veto) != 0;
    tally[RT_TALLY_RESTARTS_GUARD] += isfinite(ledger.policy->spike_factor) &&
                                      (is_first || ledger.totals->guard.measured_steps == 0);
    rt_add_squared_norm(rt_norm_of(all, scale), tally + RT_TALLY_SQUARES);
}

// ---- Decide: the tally gives the clip, and each tensor gets its constants and its proof ----

RT_INLINE rt_fate fate_of_bad_step(const rt_policy &policy, const rt_guard &guard) {
    return double(guard.consecutive_skips) < policy.most_skips ? RT_SKIPPED : RT_FAILED;
}

RT_INLINE rt_fate judge_survey(const rt_errand &errand, rt_draft &draft) {
    const rt_policy &policy = *errand.ledger.policy;
    const rt_totals &totals = *errand.ledger.totals;
    const double *tally = tally_of(errand);
    draft.guard = totals.guard;
    draft.stats = {0, totals.step_count, NAN, 1, 0, 0};
    if (tally[RT_TALLY_VETOED] != 0) {
        const bool is_hopeless = policy.most_skips > 0 && loss_scale_of(errand) <= 1 &&
                                 double(totals.vetoes_in_a_row) >= policy.most_skips;
        if (is_hopeless)
            draft.guard.consecutive_skips = totals.vetoes_in_a_row;
        return is_hopeless ? RT_FAILED : RT_VETOED;
    }
    if (tally[RT_TALLY_FAILED] != 0)
        return RT_FAILED;
    if (!policy.is_checked)
        return RT_TAKEN;
    draft.stats.gradient_norm = rt_norm_of_sums(tally + RT_TALLY_SQUARES);
    if (!isfinite(draft.stats.gradient_norm))
        return fate_of_bad_step(policy, draft.guard);
    if (tally[RT_TALLY_RESTARTS_GUARD] != 0)
        rt_guard_restart(&draft.guard);
    rt_guard_clip(&draft.guard, policy.spike_factor, policy.maximum_norm, &draft.stats);
    return RT_TAKEN;
}

// Makes the tensor's constants, and returns whether float32 arithmetic can work with them.
RT_INLINE bool prepare_tensor(const rt_errand &errand, uint64_t i) {
    const rt_ledger &ledger = errand.ledger;
    const rt_policy &policy = *ledger.policy;
    const rt_account &account = ledger.accounts[i];
    rt_terms terms = terms_of(ledger, i);
    if (errand.learning_rate)
        terms.options[RT_LEARNING_RATE] = number_at(errand.learning_rate);
    if (const rt_reference scale = rate_scale_of(errand, i))
        terms.options[RT_LEARNING_RATE_SCALE] = number_at(scale);
    const rt_occasion occasion = {
        terms.options,
        account.step_count + 1,
        ledger.draft->gradient_scale * ledger.draft->stats.clip_scale,
        policy.precision,
        policy.decouples_decay,
        account.running,
        0}; // the type matters only to rules that reduce, which no GPU decides
    rt_constants constants = {};
    rt_running next = {};
    bool suits = false;
    with_rule(policy.formula,
              [&]<class Rule>(Rule) { suits = prepare<Rule>(&occasion, &constants, &next); });
    constants.random_key = rt_random_key(policy.seed, occasion.count);
    ledger.constants[i] = constants;
    ledger.drafts[i].running = next;
    return suits;
}

// Whether the step is safe in float32. The state's bounds after it go into the tensor's draft.
__device__ __noinline__ bool prove_tensor(const rt_ledger &ledger, uint64_t i, rt_bounds bounds) {
    rt_tensor_draft &draft = ledger.drafts[i];
    rt_premises known = {};
    known.uses = terms_of(ledger, i).uses;
    known.is_float16 = ledger.entries[i].is_float16;
    known.precision = ledger.policy->precision;
    known.gradient = draft.largest_gradient;
    known.value = draft.largest_value;
    bool is_proved = false;
    with_rule(ledger.policy->formula, [&]<class Rule>(Rule) {
        is_proved = prove<Rule>(&ledger.constants[i], &known, &bounds);
    });
    draft.bounds = bounds;
    return is_proved;
}

RT_INLINE bool needs_ratio(const rt_ledger &ledger, uint64_t i) {
    const int slot = ledger.policy->first_moment;
    return ledger.entries[i].is_float16 && slot >= 0 &&
           terms_of(ledger, i).uses & RT_USES_SLOT_0 << slot;
}

// Points a tensor's spans in the rehearsal or the update at its gradient.
RT_INLINE void aim(const rt_ledger &ledger, int pass, uint64_t i, bool is_idle, unsigned uses) {
    const rt_reference gradient = ledger.posted[i];
    const bool is_exact = !ledger.drafts[i].is_proved;
    uint64_t begin = 0;
    for (rt_span &span : spans_of(ledger, pass, i)) {
        span.operands[RT_GRADIENT] = rt_element_of(gradient, begin);
        span.formats[RT_GRADIENT] = rt_format(rt_type_of(gradient));
        span.uses = uint8_t(uses);
        span.exact = is_exact;
        span.is_idle = is_idle;
        begin += span.size;
    }
}

RT_INLINE unsigned uses_in_step(const rt_ledger &ledger, uint64_t i) {
    return RT_READS_VALUE | RT_READS_GRADIENT | terms_of(ledger, i).uses;
}

RT_INLINE void plan_tensor(const rt_errand &errand, uint64_t i) {
    const rt_ledger &ledger = errand.ledger;
    const bool is_checked = ledger.policy->is_checked;
    bool is_proved = true, is_remeasured = false;
    if (ledger.draft->fate == RT_TAKEN && ledger.posted[i]) {
        const bool suits_float = prepare_tensor(errand, i);
        is_proved =
            suits_float && (!is_checked || prove_tensor(ledger, i, ledger.accounts[i].bounds));
        is_remeasured = suits_float && !is_proved && prove_tensor(ledger, i, {});
    }
    ledger.drafts[i].is_proved = is_proved;
    ledger.drafts[i].is_remeasured = is_remeasured;
    for (rt_span &span : spans_of(ledger, RT_PASS_SLOTS, i))
        span.is_idle = !(is_remeasured && span.operands[RT_VALUE]);
    for (rt_span &span : spans_of(ledger, RT_PASS_RATIOS, i))
        span.is_idle = !(is_remeasured && needs_ratio(ledger, i));
    aim(ledger, RT_PASS_REHEARSAL, i, is_proved, uses_in_step(ledger, i));
}

RT_INLINE void decide(const rt_errand &errand) {
    const rt_ledger &ledger = errand.ledger;
    if (threadIdx.x == 0)
        ledger.draft->fate = judge_survey(errand, *ledger.draft);
    __syncthreads();
    FOR_EACH_OWN_TENSOR(i)
        plan_tensor(errand, i);
}

// ---- Review: prove again from the measured state; where that fails, the rehearsal decides ----

RT_INLINE rt_bounds measured_bounds(const rt_ledger &ledger, uint64_t i) {
    rt_bounds bounds = {{}, needs_ratio(ledger, i) ? 0 : ledger.accounts[i].bounds.ratio};
    for (const rt_span &span : spans_of(ledger, RT_PASS_SLOTS, i))
        for (const rt_finding &finding : findings_of(ledger, RT_PASS_SLOTS, span))
            bounds.of[span.row] = rt_larger(bounds.of[span.row], finding.extent.largest);
    for (const rt_span &span : spans_of(ledger, RT_PASS_RATIOS, i))
        for (const rt_finding &finding : findings_of(ledger, RT_PASS_RATIOS, span))
            bounds.ratio = fmax(bounds.ratio, finding.rehearsal.largest_value);
    return bounds;
}

RT_INLINE void review(const rt_errand &errand) {
    const rt_ledger &ledger = errand.ledger;
    bool is_unproved = false, has_misfit = false;
    FOR_EACH_OWN_TENSOR(i) {
        rt_tensor_draft &draft = ledger.drafts[i];
        if (draft.is_remeasured) {
            ledger.accounts[i].bounds = measured_bounds(ledger, i);
            draft.is_proved = prove_tensor(ledger, i, ledger.accounts[i].bounds);
        }
        is_unproved |= !draft.is_proved;
        has_misfit |= !draft.is_proved && misfit_in(ledger, i).kind != RT_NO_CAUSE;
    }
    is_unproved = __syncthreads_or(is_unproved);
    has_misfit = __syncthreads_or(has_misfit);
    if (threadIdx.x == 0) {
        ledger.draft->all_proved = !is_unproved;
        tally_of(errand)[RT_TALLY_MISFITS] += has_misfit;
    }
}

// ---- Commit: advance the counts and bounds, and switch on the spans that the update writes ----

RT_INLINE void enter_in_totals(const rt_policy &policy, const rt_draft &draft, rt_totals &totals) {
    totals.serial++;
    totals.failure_count += draft.fate == RT_FAILED;
    if (draft.fate != RT_FAILED)
        totals.vetoes_in_a_row = draft.fate == RT_VETOED ? totals.vetoes_in_a_row + 1 : 0;
    if (draft.fate == RT_SKIPPED) {
        totals.skipped_step_count++;
        rt_increment(&totals.guard.consecutive_skips);
        totals.stats = draft.stats;
        totals.stats.skipped = 1;
        totals.stats.is_spike = 0;
    } else if (draft.fate == RT_TAKEN) {
        totals.guard = draft.guard;
        rt_guard_follow(&totals.guard, policy.spike_factor, &draft.stats);
        totals.slow_step_count += !draft.all_proved;
        totals.stats = draft.stats;
        totals.stats.step = ++totals.step_count;
    }
}

RT_INLINE void advance_sequence(const rt_ledger &ledger) {
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0)
        *static_cast<volatile uint64_t *>(&ledger.report->sequence) = ++*ledger.report_sequence;
    __threadfence_system();
    __syncthreads();
}

RT_INLINE void report(const rt_errand &errand, int event) {
    const rt_ledger &ledger = errand.ledger;
    advance_sequence(ledger);
    FOR_EACH_OWN_TENSOR(i)
        rt_norms_in(ledger.report, event, ledger.count)[i] = ledger.accounts[i].gradient_norm;
    if (threadIdx.x == 0) {
        const rt_draft &draft = *ledger.draft;
        ledger.report->skipped_step_count = ledger.totals->skipped_step_count;
        ledger.report->spike_count = ledger.totals->guard.spike_count;
        ledger.report->failure_count = ledger.totals->failure_count;
        ledger.report->latest[event] = {draft.stats.step + (draft.stats.step < INT64_MAX),
                                        draft.guard.consecutive_skips, draft.stats.gradient_norm,
                                        draft.stats.clip_scale,
                                        event == RT_EVENT_SPIKE ? rt_cause{} : find_cause(errand)};
    }
    advance_sequence(ledger);
}

RT_INLINE void commit(const rt_errand &errand) {
    const rt_ledger &ledger = errand.ledger;
    rt_draft &draft = *ledger.draft;
    if (threadIdx.x == 0) {
        if (draft.fate == RT_TAKEN && tally_of(errand)[RT_TALLY_MISFITS] != 0)
            draft.fate = fate_of_bad_step(*ledger.policy, draft.guard);
        enter_in_totals(*ledger.policy, draft, *ledger.totals);
    }
    __syncthreads();
    const rt_fate fate = draft.fate;
    const unsigned clears = errand.clears_gradients && fate != RT_FAILED ? RT_CLEARS_GRADIENT : 0;
    FOR_EACH_OWN_TENSOR(i) {
        const bool is_written = fate == RT_TAKEN && ledger.posted[i];
        aim(ledger, RT_PASS_UPDATE, i, !is_written,
            ledger.posted[i] ? uses_in_step(ledger, i) | clears : 0);
        if (is_written) {
            rt_account &account = ledger.accounts[i];
            const rt_tensor_draft &next = ledger.drafts[i];
            account.step_count++;
            account.running = next.running;
            account.bounds = next.is_proved ? next.bounds : rt_unknown_bounds();
        }
    }
    if (fate == RT_SKIPPED || fate == RT_FAILED)
        report(errand, fate == RT_SKIPPED ? RT_EVENT_SKIP : RT_EVENT_FAILURE);
    else if (fate == RT_TAKEN && draft.stats.is_spike)
        report(errand, RT_EVENT_SPIKE);
}

__global__ void __launch_bounds__(rt_cuda_block_threads)
    clerk(const __grid_constant__ rt_errand errand) {
    const rt_ledger &ledger = errand.ledger;
    if (errand.stages & RT_FORGET)
        FOR_EACH_OWN_TENSOR(i)
            ledger.accounts[i].bounds = rt_unknown_bounds();
    if (errand.stages & RT_ADD_UP)
        add_up(errand);
    if (errand.stages & RT_DECIDE)
        decide(errand);
    if (errand.stages & RT_REVIEW)
        review(errand);
    if (errand.stages & RT_COMMIT)
        commit(errand);
}

} // namespace

cudaError_t rt_cuda_send_clerk(rt_errand *errand, cudaStream_t stream) {
    void *arguments[] = {errand};
    return cudaLaunchKernel(clerk, 1, rt_cuda_block_threads, arguments, 0, stream);
}
