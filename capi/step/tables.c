#include "capi/step/tables.h"

#include "capi/optimizer/fields.h"
#include "capi/step/step.h"

static rt_array unplaced(uint64_t size, rt_dtype type) { return (rt_array){NULL, size, type}; }

/* Unlike rt_queue_push_measurement, this keeps a place for an array that is absent now. */
static void push_measurement(rt_queue *queue, rt_array array, rt_measurement measurement,
                             uint64_t row) {
    rt_span span = rt_span_of_array(&array, 0);
    span.size = array.size;
    span.row = (uint32_t)row;
    span.measurement = (uint8_t)measurement;
    rt_queue_push(queue, &span);
}

/* A CUDA graph fixes the number of spans, so that must not depend on any option that can change. */
static void push_spans(rt_adam *optimizer, int pass, uint64_t i) {
    rt_queue *queue = &optimizer->queue;
    const rt_settings *settings = &optimizer->settings;
    const rt_array *value = &optimizer->values[i];
    const bool is_float16 = value->dtype == RT_FLOAT16;
    if (pass == RT_PASS_SURVEY) {
        push_measurement(queue, unplaced(value->size, value->dtype), RT_MEASURE_SQUARES, i);
        if (is_float16 || rt_checks_values(settings, 1) /* decay can be turned on */)
            push_measurement(queue, *value, RT_MEASURE_LARGEST, i);
        return;
    }
    RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
        if (pass == RT_PASS_SLOTS) {
            for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
                if (rt_group_of(optimizer, i)->slots & RT_USES_SLOT_0 << slot)
                    push_measurement(queue, rt_measurable_slot(optimizer, i, piece, slot),
                                     RT_MEASURE_LARGEST, (uint64_t)slot);
        } else if (pass != RT_PASS_RATIOS) {
            rt_span span;
            rt_span_of_piece(optimizer, i, piece, &span);
            span.row = (uint32_t)i;
            rt_queue_push(queue, &span);
        } else if (is_float16 && settings->rule->first_moment >= 0) {
            const rt_span span = rt_span_of_ratio(optimizer, i, piece);
            rt_queue_push(queue, &span);
        }
}

/* Notes where each tensor's spans begin, unless `first_spans` is NULL. */
static rt_status gather(rt_adam *optimizer, int pass, rt_batch *batch, uint64_t *first_spans) {
    static const rt_task tasks[RT_PASS_COUNT] = {RT_TASK_MEASURE, RT_TASK_MEASURE, RT_TASK_REHEARSE,
                                                 RT_TASK_REHEARSE, RT_TASK_APPLY};
    *batch = (rt_batch){.task = tasks[pass],
                        .formula = pass == RT_PASS_RATIOS ? RT_FORMULA_MOMENT_RATIO
                                                          : optimizer->settings.rule->formula};
    for (uint64_t i = 0; i < optimizer->count; i++) {
        if (first_spans)
            first_spans[i] = optimizer->queue.span_count;
        if (pass == RT_PASS_UPDATE || rt_is_checked(optimizer))
            push_spans(optimizer, pass, i);
    }
    return rt_queue_gather(&optimizer->queue, batch);
}

rt_status rt_size_pass(rt_adam *optimizer, int pass, rt_batch *batch) {
    RT_TRY(gather(optimizer, pass, batch, NULL));
    return batch->tile_count > INT32_MAX ? RT_REFUSE("too many elements for one launch") : RT_OK;
}

/* Writes into the host's copy of the tables, and notes the parcels that this changes. */
static void put(rt_host_ledger *host, void *to, const void *from, uint64_t bytes) {
    if (memcmp(to, from, bytes) == 0)
        return;
    memcpy(to, from, bytes);
    const uint64_t offset = (uint64_t)((char *)to - (char *)host->local.policy);
    const uint64_t parcel_bytes = RT_PARCEL_WORDS * sizeof(uint64_t);
    for (uint64_t i = offset / parcel_bytes; i <= (offset + bytes - 1) / parcel_bytes; i++)
        host->parcels[i] = (rt_parcel_record){host->parcels[i].version + 1, false};
    host->has_undelivered = true;
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `type` is a type */
#define PUT(place, type, value) put(host, &(place), (type[]){value}, sizeof(type))

static void write_options(const rt_adam *optimizer, rt_host_ledger *host) {
    const rt_settings *settings = &optimizer->settings;
    const rt_rule_definition *rule = settings->rule;
    const rt_policy policy = {.maximum_norm = settings->options[RT_MAXIMUM_GRADIENT_NORM],
                              .spike_factor = rt_spike_factor(settings),
                              .most_skips = rt_most_skips(settings),
                              .seed = settings->seed,
                              .formula = rule->formula,
                              .precision = settings->state_precision,
                              .first_moment = rule->first_moment,
                              .is_checked = rt_is_checked(optimizer),
                              .decouples_decay = rule->decouples_decay};
    put(host, host->local.policy, &policy, sizeof policy);
    for (uint64_t i = 0; i < settings->group_count; i++) {
        const double *options = settings->groups[i].options;
        rt_terms terms = {.uses = rt_needed_slots(rule, options),
                          .checks_values = rt_checks_values(settings, options[RT_WEIGHT_DECAY])};
        memcpy(terms.options, options, sizeof terms.options);
        put(host, &host->local.terms[i], &terms, sizeof terms);
    }
}

static rt_status write_arrays(rt_adam *optimizer, rt_host_ledger *host) {
    const rt_ledger *local = &host->local;
    const uint64_t count = optimizer->count;
    for (uint64_t i = 0; i < count; i++) {
        const rt_tensor *tensor = &optimizer->tensors[i];
        PUT(local->entries[i].group, uint32_t, (uint32_t)tensor->group);
        PUT(local->entries[i].is_float16, bool, optimizer->values[i].dtype == RT_FLOAT16);
        PUT(local->entries[i].is_replica, bool, tensor->shared->parameter.is_replica != 0);
    }
    for (int pass = 0; pass < RT_PASS_COUNT; pass++) {
        rt_batch batch;
        RT_TRY(gather(optimizer, pass, &batch, host->first_spans));
        host->first_spans[count] = batch.span_count;
        for (uint64_t i = 0; i <= count; i++)
            PUT(local->entries[i].first_span[pass], uint32_t, (uint32_t)host->first_spans[i]);
        for (uint64_t i = 0; i < batch.span_count; i++)
            put(host, &local->spans[pass][i], &batch.spans[i], sizeof(rt_span));
    }
    return RT_OK;
}

static rt_status deliver(rt_queue *queue, rt_host_ledger *host) {
    const uint64_t words = host->tables_bytes / sizeof(uint64_t);
    for (uint64_t i = 0; i < host->parcel_count; i++) {
        rt_parcel_record *record = &host->parcels[i];
        if (record->is_delivered || record->version == 0)
            continue;
        const uint64_t first = i * RT_PARCEL_WORDS, left = words - first;
        rt_parcel parcel = {.to = (uint64_t *)host->remote.policy + first,
                            .delivered_version = host->delivered_versions + i,
                            .version = record->version,
                            .count = left < RT_PARCEL_WORDS ? left : RT_PARCEL_WORDS};
        memcpy(parcel.words, (uint64_t *)host->local.policy + first,
               parcel.count * sizeof(uint64_t));
        RT_TRY(rt_queue_launch(queue, RT_LAUNCH_DELIVERY, &parcel));
        record->is_delivered = !queue->is_capturing;
    }
    host->has_undelivered = queue->is_capturing;
    return RT_OK;
}

rt_status rt_begin_with_tables(rt_adam *optimizer) {
    rt_host_ledger *host = optimizer->ledger;
    if (host->have_options_changed)
        write_options(optimizer, host);
    if (host->have_arrays_moved)
        RT_TRY(write_arrays(optimizer, host));
    host->have_options_changed = host->have_arrays_moved = false;
    RT_TRY(rt_queue_begin_launches(&optimizer->queue));
    const rt_status status = host->has_undelivered ? deliver(&optimizer->queue, host) : RT_OK;
    if (status != RT_OK)
        rt_queue_end_launches(&optimizer->queue);
    return status;
}

rt_status rt_tell_device(rt_adam *optimizer, unsigned changes) {
    rt_host_ledger *host = optimizer->ledger;
    if (!host)
        return RT_OK;
    host->have_options_changed |= (changes & RT_NEW_OPTIONS) != 0;
    host->have_arrays_moved |= (changes & RT_NEW_ARRAYS) != 0;
    /* The next step that is queued sends them, but a graph's next replay would not. */
    if (!optimizer->queue.was_captured)
        return RT_OK;
    RT_TRY(rt_begin_with_tables(optimizer));
    rt_queue_end_launches(&optimizer->queue);
    return RT_OK;
}
