#include "capi/step/ledger.h"

#include "capi/arena.h"
#include "capi/step/tables.h"

enum { ALIGNMENT = 16 };

#define TAKE(pointer, count) ((pointer) = rt_arena_take(at, (count) * sizeof *(pointer), ALIGNMENT))

static void place_books_and_tables(rt_host_ledger *host, rt_ledger *ledger, rt_arena *at) {
    TAKE(ledger->totals, 1);
    TAKE(ledger->accounts, ledger->count);
    host->books_bytes = at->used;
    TAKE(ledger->policy, 1);
    TAKE(ledger->terms, ledger->group_count);
    TAKE(ledger->entries, ledger->count + 1);
    for (int pass = 0; pass < RT_PASS_COUNT; pass++)
        TAKE(ledger->spans[pass], host->passes[pass].span_count);
    host->tables_bytes = at->used - host->books_bytes;
    host->parcel_count = (host->tables_bytes / sizeof(uint64_t) - 1) / RT_PARCEL_WORDS + 1;
}

static void place_all(rt_host_ledger *host, rt_arena *at) {
    rt_ledger *ledger = &host->remote;
    place_books_and_tables(host, ledger, at);
    TAKE(host->delivered_versions, host->parcel_count);
    TAKE(ledger->posted, ledger->count + ledger->group_count);
    TAKE(ledger->gradient_extents, ledger->count);
    TAKE(ledger->constants, ledger->count);
    TAKE(ledger->draft, 1);
    TAKE(ledger->drafts, ledger->count);
    TAKE(ledger->report_sequence, 1);
    for (int pass = 0; pass < RT_PASS_COUNT; pass++) {
        rt_batch *batch = &host->passes[pass];
        TAKE(ledger->findings[pass], batch->task == RT_TASK_APPLY ? 0 : batch->tile_count);
        batch->spans = ledger->spans[pass];
        batch->findings = ledger->findings[pass];
        batch->constants = ledger->constants;
    }
}

static rt_status build(rt_adam *optimizer, rt_host_ledger *host) {
    const uint64_t count = optimizer->count;
    host->remote.count = host->local.count = count;
    host->remote.group_count = host->local.group_count = optimizer->settings.group_count;
    for (int pass = 0; pass < RT_PASS_COUNT; pass++)
        RT_TRY(rt_size_pass(optimizer, pass, &host->passes[pass]));
    rt_arena whole = {0};
    place_all(host, &whole);

    char *local = calloc(1, host->books_bytes + host->tables_bytes);
    place_books_and_tables(host, &host->local, &(rt_arena){local, 0});
    host->parcels = calloc(host->parcel_count, sizeof *host->parcels);
    host->first_spans = calloc(count + 1, sizeof *host->first_spans);
    host->report = calloc(1, rt_report_bytes(count));
    host->spare_report = calloc(1, rt_report_bytes(count));
    if (!local || !host->parcels || !host->first_spans || !host->report || !host->spare_report)
        return RT_OUT_OF_MEMORY();

    void *remote = NULL, *report = NULL;
    RT_TRY(rt_queue_allocate(&optimizer->queue, RT_ON_DEVICE, whole.used, &remote));
    place_all(host, &(rt_arena){remote, 0});
    RT_TRY(
        rt_queue_allocate(&optimizer->queue, RT_PINNED_ON_HOST, rt_report_bytes(count), &report));
    host->remote.report = report;
    return rt_publish(optimizer);
}

rt_status rt_ledger_open(rt_adam *optimizer) {
    if (!optimizer->queue.backend->launch)
        return RT_REFUSE("only a CUDA GPU can decide a step by itself; use rt_adam_step");
    RT_TRY(rt_check_can_be_captured(optimizer->settings.rule));
    optimizer->ledger = calloc(1, sizeof *optimizer->ledger);
    if (!optimizer->ledger)
        return RT_OUT_OF_MEMORY();
    const bool was_torn = optimizer->queue.write_lost;
    const rt_status status = build(optimizer, optimizer->ledger);
    if (status != RT_OK) {
        rt_ledger_close(optimizer);
        optimizer->queue.write_lost = was_torn; /* the host still has the books */
    }
    return status;
}

void rt_ledger_close(rt_adam *optimizer) {
    rt_host_ledger *host = optimizer->ledger;
    if (!host)
        return;
    rt_queue_release(&optimizer->queue, RT_ON_DEVICE, host->remote.totals);
    rt_queue_release(&optimizer->queue, RT_PINNED_ON_HOST, host->remote.report);
    free(host->local.totals);
    free(host->parcels);
    free(host->first_spans);
    free(host->report);
    free(host->spare_report);
    free(host);
    optimizer->ledger = NULL;
}
