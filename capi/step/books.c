/* Copies a ledger's books (the counts, the bounds and the guard) between the GPU and the optimizer.
 * Also reads the report of skips, spikes and failures that the GPU writes to host memory. */
#include "capi/step/books.h"

#include <stdatomic.h>

#include "capi/step/explain.h"

static uint64_t sequence_of(const rt_report *report) {
    atomic_thread_fence(memory_order_acquire);
    const uint64_t sequence = *(const volatile uint64_t *)&report->sequence;
    atomic_thread_fence(memory_order_acquire);
    return sequence;
}

static rt_status explain(const rt_adam *optimizer, int event) {
    rt_report *report = optimizer->ledger->report;
    return rt_explain_event(optimizer, &report->latest[event],
                            rt_norms_in(report, event, optimizer->count),
                            event == RT_EVENT_FAILURE);
}

/* A report that the device is writing is left for the next time. */
static void read_report(rt_adam *optimizer) {
    rt_host_ledger *host = optimizer->ledger;
    const uint64_t sequence = sequence_of(host->remote.report);
    if (sequence == host->report->sequence || sequence % 2 != 0)
        return;
    rt_report *fresh = host->spare_report;
    memcpy(fresh, host->remote.report, rt_report_bytes(optimizer->count));
    if (sequence_of(host->remote.report) != sequence)
        return;
    host->spare_report = host->report;
    host->report = fresh;
    if (fresh->skipped_step_count != host->spare_report->skipped_step_count) {
        (void)explain(optimizer, RT_EVENT_SKIP);
        optimizer->latest_skip = rt_latest_explanation();
    }
}

rt_status rt_tell_of_failure(rt_adam *optimizer) {
    rt_host_ledger *host = optimizer->ledger;
    if (!host)
        return RT_OK;
    read_report(optimizer);
    if (host->failures_told == host->report->failure_count)
        return RT_OK;
    host->failures_told = host->report->failure_count;
    return explain(optimizer, RT_EVENT_FAILURE);
}

static void take_books(rt_adam *optimizer, const rt_ledger *books) {
    const rt_totals *totals = books->totals;
    optimizer->step_count = totals->step_count;
    optimizer->skipped_step_count = totals->skipped_step_count;
    optimizer->slow_step_count = totals->slow_step_count;
    optimizer->guard = totals->guard;
    optimizer->last_stats = totals->stats;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const rt_account *account = &books->accounts[i];
        optimizer->tensors[i].step_count = account->step_count;
        optimizer->tensors[i].running = account->running;
        optimizer->tensors[i].bounds = account->bounds;
        optimizer->gradient_norms[i] = account->gradient_norm;
    }
    rt_forget_listing(optimizer);
}

static void fill_books(const rt_adam *optimizer, const rt_ledger *books) {
    rt_totals *totals = books->totals;
    totals->step_count = optimizer->step_count;
    totals->skipped_step_count = optimizer->skipped_step_count;
    totals->slow_step_count = optimizer->slow_step_count;
    totals->guard = optimizer->guard;
    totals->stats = optimizer->last_stats;
    totals->is_paused = optimizer->is_evaluating || optimizer->stash.memory;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const rt_tensor *tensor = &optimizer->tensors[i];
        books->accounts[i] = (rt_account){tensor->step_count, tensor->running, tensor->bounds,
                                          optimizer->gradient_norms[i]};
    }
}

rt_status rt_settle(rt_adam *optimizer) {
    rt_host_ledger *host = optimizer->ledger;
    rt_queue *queue = &optimizer->queue;
    /* After a lost write the caller has to load a state, which replaces the books anyway. */
    if (!(host->is_behind || queue->was_captured) || queue->write_lost)
        return RT_OK;
    RT_TRY(rt_queue_synchronize(queue));
    read_report(optimizer);
    /* Reading the state is a call per array, so a call with nothing new must not fetch it all. */
    uint64_t serial = 0;
    if (!host->is_behind)
        RT_TRY(rt_queue_copy(queue, &serial, &host->remote.totals->serial, sizeof serial));
    host->is_behind |= serial != host->local.totals->serial;
    if (host->is_behind) {
        RT_TRY(rt_queue_copy(queue, host->local.totals, host->remote.totals, host->books_bytes));
        take_books(optimizer, &host->local);
        host->is_behind = false;
    }
    return RT_OK;
}

rt_status rt_publish(rt_adam *optimizer) {
    rt_host_ledger *host = optimizer->ledger;
    fill_books(optimizer, &host->local);
    host->report->skipped_step_count = optimizer->skipped_step_count;
    host->report->spike_count = optimizer->guard.spike_count;
    host->local.totals->failure_count = host->report->failure_count;
    host->is_behind = false;
    rt_status status = rt_queue_copy(&optimizer->queue, host->remote.totals, host->local.totals,
                                     host->books_bytes);
    if (status == RT_OK)
        status = rt_tell_device(optimizer, RT_NEW_OPTIONS | RT_NEW_ARRAYS);
    optimizer->queue.write_lost |= status != RT_OK; /* the host has changed, and the device not */
    return status;
}
