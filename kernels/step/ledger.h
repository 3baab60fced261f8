/* The ledger: all that a GPU needs in its own memory to decide a step without the host.
 *
 * Such a step is the same launches whatever happens in it. The clerk, a kernel of one block, does
 * what the host does between the passes of a step that waits. It switches off the spans that a pass
 * has no need of, and that pass's blocks then return at once:
 *
 *     post, survey, clerk (add up, decide), slots, ratios, rehearsal,
 *     clerk (review, commit), update
 */
#ifndef RT_LEDGER_H
#define RT_LEDGER_H

#include "kernels/step/policy.h"

/* The passes over the arrays. Each has a table of spans that keeps its size for life. */
enum {
    RT_PASS_SURVEY,    /* per tensor its gradient, and then maybe its value */
    RT_PASS_SLOTS,     /* measures state whose bounds are too loose; a span's `row` is its slot */
    RT_PASS_RATIOS,    /* the same for the ratio that float16 values need */
    RT_PASS_REHEARSAL, /* of the tensors that their carried bounds do not prove */
    RT_PASS_UPDATE,
    RT_PASS_COUNT
};

/* An array of known size as one word: its type above its address. 0 if it is absent. */
typedef uint64_t rt_reference;
enum { RT_ADDRESS_BITS = 60 };

RT_EVERYWHERE rt_reference rt_reference_to(rt_array array) {
    return array.data ? (uint64_t)array.dtype << RT_ADDRESS_BITS | (uintptr_t)array.data : 0;
}

RT_EVERYWHERE rt_dtype rt_type_of(rt_reference array) {
    return (rt_dtype)(array >> RT_ADDRESS_BITS);
}

RT_EVERYWHERE void *rt_element_of(rt_reference array, uint64_t index) {
    const uint64_t address = array & ((UINT64_C(1) << RT_ADDRESS_BITS) - 1);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it was a pointer */
    return (void *)(uintptr_t)(address + index * rt_dtype_size(rt_type_of(array)));
}

/* ---- The books: counts and bounds, which the clerk advances at each step ---- */

typedef struct rt_totals {
    uint64_t serial; /* changes with every step, so that the host can tell if it has them all */
    int64_t step_count, skipped_step_count, slow_step_count, failure_count, vetoes_in_a_row;
    rt_guard guard;
    rt_step_stats stats; /* of the latest step that was taken or skipped */
    bool is_paused;      /* the values are those for evaluation */
} rt_totals;

typedef struct rt_account {
    int64_t step_count;
    rt_running running;
    rt_bounds bounds;
    double gradient_norm;
} rt_account;

/* ---- The tables, which the host writes: terms for each group, an entry for each tensor ---- */

typedef struct rt_terms {
    double options[RT_OPTION_LIMIT];
    unsigned uses;
    bool checks_values;
} rt_terms;

typedef struct rt_entry {
    uint32_t first_span[RT_PASS_COUNT]; /* its spans end where the next entry's begin */
    uint32_t group;
    bool is_float16, is_replica;
} rt_entry;

/* ---- Drafts: what the current step has found, which enters the books if it is taken ---- */

typedef enum rt_fate { RT_TAKEN, RT_VETOED, RT_SKIPPED, RT_FAILED } rt_fate;

/* Indices in a tally, which ranks add up. rift.h has RT_TALLY_FAILED and RT_TALLY_SQUARES. */
enum {
    RT_TALLY_VETOED = 1,
    RT_TALLY_RESTARTS_GUARD = 2,
    RT_TALLY_MISFITS = RT_SURVEY_LENGTH,
    RT_TALLY_LENGTH = RT_SURVEY_LENGTH + RT_VERDICT_LENGTH
};

typedef struct rt_draft {
    double tally[RT_TALLY_LENGTH]; /* unless the caller has one */
    double gradient_scale;
    rt_guard guard;
    rt_step_stats stats;
    rt_fate fate;
    bool all_proved;
} rt_draft;

typedef struct rt_tensor_draft {
    double largest_gradient, largest_value;
    rt_running running;
    rt_bounds bounds;
    bool is_proved, is_remeasured;
} rt_tensor_draft;

/* ---- The report, which the clerk writes and the host reads without waiting ---- */

typedef enum rt_cause_kind {
    RT_NO_CAUSE,
    /* These always fail a step. */
    RT_BAD_VALUE,
    RT_BAD_RATE,
    RT_BAD_LOSS_SCALE,
    RT_COUNT_OVERFLOWS,
    RT_PAUSED,
    RT_UNBOUND,
    RT_FAILED_ELSEWHERE,
    /* These may skip it. */
    RT_BAD_GRADIENT,
    RT_RESULT_OVERFLOWS,
    RT_NORM_OVERFLOWS,
    RT_BAD_ELSEWHERE,
    RT_VETOED_TOO_OFTEN
} rt_cause_kind;

/* Why a step cannot be taken. */
typedef struct rt_cause {
    rt_cause_kind kind;
    int operand; /* whose result overflows */
    uint64_t tensor, element;
    double number; /* the bad one, or the gradient of a result that overflows */
} rt_cause;

enum { RT_EVENT_SKIP, RT_EVENT_SPIKE, RT_EVENT_FAILURE, RT_EVENT_COUNT };

typedef struct rt_event {
    int64_t step, consecutive_skips;
    double gradient_norm, clip_scale;
    rt_cause cause;
} rt_event;

/* In pinned host memory, and followed there by each event's gradient norms. */
typedef struct rt_report {
    uint64_t sequence; /* odd while the clerk is writing */
    int64_t skipped_step_count, spike_count, failure_count;
    rt_event latest[RT_EVENT_COUNT];
} rt_report;

RT_EVERYWHERE double *rt_norms_in(rt_report *report, int event, uint64_t tensor_count) {
    return (double *)(report + 1) + (uint64_t)event * tensor_count;
}

/* ---- The ledger itself: the addresses of all the above ---- */

typedef struct rt_ledger {
    uint64_t count, group_count;
    rt_totals *totals;
    rt_account *accounts;

    rt_policy *policy;
    rt_terms *terms;   /* per group */
    rt_entry *entries; /* per tensor, and one more to end the last */
    rt_span *spans[RT_PASS_COUNT];

    rt_reference *posted; /* each tensor's gradient, and then each group's learning_rate_scale */
    rt_finding *findings[RT_PASS_COUNT];
    rt_extent *gradient_extents;
    rt_constants *constants; /* per tensor */
    rt_draft *draft;
    rt_tensor_draft *drafts;
    uint64_t *report_sequence;
    rt_report *report;
} rt_ledger;

/* ---- The launches ----
 *
 * Whatever the host tells the device travels as a kernel's argument. A graph keeps its own copy of
 * that, and it needs neither a wait nor pinned memory. An argument has at most 4096 bytes. */

enum { RT_PARCEL_WORDS = 496 };

/* A part of the tables. It is dropped if the device has a later version, so that replaying a graph
 * cannot undo what the host has changed since. */
typedef struct rt_parcel {
    uint64_t *to, *delivered_version;
    uint64_t version, count;
    uint64_t words[RT_PARCEL_WORDS];
} rt_parcel;

/* The references [first, first + count) of ledger.posted. */
typedef struct rt_posting {
    rt_reference *posted;
    rt_span *survey;
    const rt_entry *entries;
    const rt_terms *terms;
    uint64_t tensor_count, first, count;
    rt_reference references[RT_PARCEL_WORDS];
} rt_posting;

/* What one launch of the clerk does: stages of a step, or resetting all bounds to unknown. */
enum { RT_ADD_UP = 1, RT_DECIDE = 2, RT_REVIEW = 4, RT_COMMIT = 8, RT_FORGET = 16 };

typedef struct rt_errand {
    rt_ledger ledger;
    unsigned stages;
    bool clears_gradients, has_group_rates;
    double gradient_scale;
    rt_reference learning_rate, loss_scale, veto;
    double *tally; /* NULL if there is no other participant */
} rt_errand;

/* The kernels, each with its argument's type. A batch's tables and findings are on the device. */
typedef enum rt_launch {
    RT_LAUNCH_DELIVERY, /* rt_parcel */
    RT_LAUNCH_POSTING,  /* rt_posting */
    RT_LAUNCH_CLERK,    /* rt_errand */
    RT_LAUNCH_PASS      /* rt_batch */
} rt_launch;

#endif
