/* The host's side of a ledger (kernels/step/ledger.h), for an optimizer whose GPU decides its
 * steps.
 *
 * The device keeps the books: counts, bounds and the guard. The optimizer's own are brought up to
 * date by rt_settle, and sent back by rt_publish, both of which wait. The host keeps the tables,
 * and sends the parts that change without waiting. */
#ifndef RT_HOST_LEDGER_H
#define RT_HOST_LEDGER_H

#include "kernels/step/ledger.h"

typedef struct rt_parcel_record {
    uint64_t version;
    bool is_delivered; /* by a launch that ran, and was not only captured */
} rt_parcel_record;

typedef struct rt_host_ledger {
    rt_ledger remote; /* on the device, in one allocation that begins with the totals */
    rt_ledger local;  /* a copy of its books and its tables, laid out alike */
    uint64_t books_bytes, tables_bytes;
    rt_batch passes[RT_PASS_COUNT];
    rt_errand errand;      /* of the step in hand */
    uint64_t *first_spans; /* scratch: one per tensor, and one more */

    rt_parcel_record *parcels; /* the tables, cut into RT_PARCEL_WORDS each */
    uint64_t *delivered_versions;
    uint64_t parcel_count;
    bool has_undelivered;
    bool have_arrays_moved, have_options_changed; /* since the tables were written */

    bool is_behind;                   /* steps were queued since the books were fetched */
    rt_report *report, *spare_report; /* copies of remote.report: the last whole one, and scratch */
    int64_t failures_told;
} rt_host_ledger;

static inline uint64_t rt_report_bytes(uint64_t tensor_count) {
    return sizeof(rt_report) + RT_EVENT_COUNT * tensor_count * sizeof(double);
}

#endif
