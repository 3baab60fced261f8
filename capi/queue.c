#include "capi/queue.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "capi/error.h"
#include "capi/runtime.h"
#include "kernels/step/squares.h"

/* Keeps the findings of a span from growing with its size. */
enum { MOST_FINDINGS_PER_SPAN = 4096, TILE_ALIGNMENT = 1024 };

/* After a call has failed, finds out whether the device took a write down with it. */
static void look_for_lost_write(rt_queue *queue) {
    const rt_status finished = queue->backend->finish(queue->context).status;
    if (finished == RT_ERROR_INVALID_ARGUMENT) /* a capture forbids the wait, so nothing is known */
        return;
    queue->write_lost |= finished != RT_OK;
    queue->write_in_flight = false;
}

rt_status rt_queue_report(rt_queue *queue, rt_outcome outcome) {
    if (outcome.status == RT_OK)
        return RT_OK;
    if (outcome.status == RT_ERROR_TORN) {
        outcome.status = RT_ERROR_DEVICE;
        queue->write_lost = true;
    }
    const bool may_be_writing = queue->write_in_flight || queue->was_captured;
    if (may_be_writing && outcome.status != RT_ERROR_INVALID_ARGUMENT)
        look_for_lost_write(queue);
    return RT_FAIL(outcome.status, "%s:%" PRId32 ": %s%s", rt_backend_name(queue->device.backend),
                   queue->device.index, outcome.reason,
                   queue->write_lost ? "; the device failed after writing began" : "");
}

rt_status rt_queue_open(rt_queue *queue, rt_device device, void *stream) {
    *queue = (rt_queue){.device = device};
    RT_TRY(rt_find_backend(device.backend, &queue->backend));
    RT_TRY(rt_queue_report(queue, queue->backend->open(device.index, &queue->context)));
    rt_queue_set_stream(queue, stream);
    return RT_OK;
}

void rt_queue_set_stream(rt_queue *queue, void *stream) {
    queue->stream = stream;
    queue->backend->set_stream(queue->context, stream);
}

void rt_queue_close(rt_queue *queue) {
    if (queue->context)
        queue->backend->close(queue->context);
    free(queue->spans);
}

enum { SPARE_QUEUES = 8 };
static rt_queue *_Atomic spares[RT_BACKEND_COUNT][SPARE_QUEUES];

static rt_queue *swap_spare(rt_device device, rt_queue *queue) {
    const uint32_t slot = (uint32_t)device.index % SPARE_QUEUES;
    return atomic_exchange(&spares[device.backend][slot], queue);
}

static void discard(rt_queue *queue) {
    if (queue)
        rt_queue_close(queue);
    free(queue);
}

rt_status rt_queue_borrow(rt_device device, void *stream, rt_queue **queue) {
    const rt_backend_table *backend = NULL;
    RT_TRY(rt_find_backend(device.backend, &backend));
    *queue = swap_spare(device, NULL);
    if (*queue && (*queue)->device.index == device.index && !(*queue)->write_lost) {
        rt_queue_set_stream(*queue, stream);
        return RT_OK;
    }
    discard(*queue);
    *queue = malloc(sizeof **queue);
    if (!*queue)
        return RT_OUT_OF_MEMORY();
    const rt_status status = rt_queue_open(*queue, device, stream);
    if (status != RT_OK)
        discard(*queue);
    return status;
}

void rt_queue_return(rt_queue *queue) { discard(swap_spare(queue->device, queue)); }

rt_status rt_stream_wait(rt_device device, void *stream, void *other) {
    rt_queue *queue = NULL;
    RT_TRY(rt_queue_borrow(device, stream, &queue));
    const rt_status status =
        rt_queue_report(queue, queue->backend->stream_wait(queue->context, other));
    rt_queue_return(queue);
    return status;
}

rt_status rt_queue_allocate(rt_queue *queue, rt_residence where, uint64_t bytes, void **memory) {
    void *made = NULL;
    RT_TRY(rt_queue_report(queue, queue->backend->allocate(queue->context, where, bytes, &made)));
    *memory = made;
    return RT_OK;
}

void rt_queue_release(const rt_queue *queue, rt_residence where, void *memory) {
    if (memory)
        queue->backend->release(queue->context, where, memory);
}

rt_status rt_queue_synchronize(rt_queue *queue) {
    RT_TRY(rt_queue_report(queue, queue->backend->finish(queue->context)));
    queue->write_in_flight = false;
    return queue->write_lost ? RT_FAIL(RT_ERROR_DEVICE, "the device failed after writing began")
                             : RT_OK;
}

rt_status rt_queue_copy(rt_queue *queue, void *to, const void *from, uint64_t bytes) {
    RT_TRY(rt_queue_report(queue, queue->backend->copy(queue->context, to, from, bytes)));
    queue->write_in_flight = false;
    return RT_OK;
}

rt_status rt_copy(rt_device device, void *stream, void *to, const void *from, uint64_t bytes) {
    RT_REQUIRE(to);
    RT_REQUIRE(from);
    rt_queue *queue = NULL;
    RT_TRY(rt_queue_borrow(device, stream, &queue));
    const rt_status status = rt_queue_copy(queue, to, from, bytes);
    rt_queue_return(queue);
    return status;
}

static bool grow(rt_queue *queue, uint64_t capacity) {
    rt_span *larger = realloc(queue->spans, capacity * sizeof *larger);
    if (!larger)
        return false;
    queue->spans = larger;
    queue->span_capacity = capacity;
    return true;
}

rt_status rt_queue_reserve(rt_queue *queue, uint64_t span_count) {
    const bool has_room = span_count <= queue->span_capacity || grow(queue, span_count);
    return has_room ? RT_OK : RT_OUT_OF_MEMORY();
}

/* The place of one more span, or NULL if there is no memory for it. */
static rt_span *append(rt_queue *queue) {
    if (queue->span_count == queue->span_capacity && !grow(queue, 2 * queue->span_capacity + 32)) {
        queue->out_of_memory = true;
        return NULL;
    }
    return &queue->spans[queue->span_count++];
}

void rt_queue_push(rt_queue *queue, const rt_span *span) {
    rt_span *place = span->size > 0 ? append(queue) : NULL;
    if (place)
        *place = *span;
}

/* Fills the span in where it is to stay: copying fields that were just written stalls the CPU. */
void rt_queue_push_measurement(rt_queue *queue, const rt_array *array, rt_measurement measurement,
                               uint64_t row) {
    rt_span *span = array->data && array->size > 0 ? append(queue) : NULL;
    if (!span)
        return;
    *span = (rt_span){0};
    span->operands[RT_VALUE] = array->data;
    span->formats[RT_VALUE] = (rt_format)array->dtype;
    span->size = array->size;
    span->row = (uint32_t)row;
    span->measurement = (uint8_t)measurement;
}

/* Tiles fix the order in which a norm is summed, so their size depends only on the span's. */
static uint64_t finding_tile_size(const rt_backend_table *backend, uint64_t span_size) {
    const uint64_t size =
        (span_size / MOST_FINDINGS_PER_SPAN / TILE_ALIGNMENT + 1) * TILE_ALIGNMENT;
    return size > backend->least_finding_tile_size ? size : backend->least_finding_tile_size;
}

rt_status rt_queue_gather(rt_queue *queue, rt_batch *batch) {
    const bool out_of_memory = queue->out_of_memory, writes = batch->task == RT_TASK_APPLY;
    batch->spans = queue->spans;
    batch->span_count = queue->span_count;
    batch->reductions = queue->reductions;
    queue->span_count = 0;
    queue->reductions = NULL;
    queue->out_of_memory = false;
    if (out_of_memory)
        return RT_OUT_OF_MEMORY();
    for (uint64_t i = 0; i < batch->span_count; i++) {
        rt_span *span = &queue->spans[i];
        span->tile_size = writes || batch->reductions
                              ? queue->backend->apply_tile_size
                              : finding_tile_size(queue->backend, span->size);
        span->first_tile = batch->tile_count;
        batch->tile_count += rt_tile_count(span);
        batch->element_count += span->size;
    }
    return RT_OK;
}

static rt_status run(rt_queue *queue, rt_batch *batch) {
    RT_TRY(rt_queue_gather(queue, batch));
    if (batch->span_count == 0)
        return RT_OK;
    RT_TRY(rt_queue_report(queue, queue->backend->run(queue->context, batch)));
    queue->write_in_flight = batch->task == RT_TASK_APPLY;
    return RT_OK;
}

rt_status rt_queue_measure(rt_queue *queue, rt_extent *rows, uint64_t row_count) {
    rt_batch batch = {.task = RT_TASK_MEASURE};
    RT_TRY(run(queue, &batch));
    memset(rows, 0, row_count * sizeof *rows);
    for (uint64_t i = 0; i < batch.span_count; i++) {
        const rt_span *span = &batch.spans[i];
        rt_extent *row = &rows[span->row];
        const rt_extent own =
            rt_join_extents(&batch.findings[span->first_tile].extent, rt_tile_count(span));
        *row = row->largest == 0 ? own : rt_join_extents((rt_extent[]){*row, own}, 2);
    }
    return RT_OK;
}

static rt_misfit misfit_at(const rt_span *span, uint64_t found) {
    const uint64_t offset = found / RT_OPERAND_COUNT * rt_dtype_size(span->formats[RT_VALUE]);
    return (rt_misfit){(char *)span->operands[RT_VALUE] + offset, (int)(found % RT_OPERAND_COUNT)};
}

rt_status rt_queue_rehearse(rt_queue *queue, rt_formula formula, const rt_constants *rows,
                            uint64_t row_count, rt_misfit *misfit, rt_extent *values) {
    rt_batch batch = {.task = RT_TASK_REHEARSE,
                      .formula = formula,
                      .constants = rows,
                      .constants_count = row_count};
    RT_TRY(run(queue, &batch));
    *misfit = (rt_misfit){0};
    bool all_fit = true;
    memset(values, 0, row_count * sizeof *values);
    const rt_finding *finding = batch.findings;
    for (uint64_t i = 0; i < batch.span_count; i++)
        for (uint64_t left = rt_tile_count(&batch.spans[i]); left > 0; left--, finding++) {
            const rt_span *span = &batch.spans[i];
            double *largest = &values[span->row].largest;
            *largest = fmax(*largest, finding->rehearsal.largest_value);
            if (all_fit && finding->rehearsal.misfit != RT_NO_MISFIT) {
                *misfit = misfit_at(span, finding->rehearsal.misfit);
                all_fit = false;
            }
        }
    return RT_OK;
}

rt_status rt_queue_apply(rt_queue *queue, rt_formula formula, const rt_constants *rows,
                         uint64_t row_count) {
    return run(queue, &(rt_batch){.task = RT_TASK_APPLY,
                                  .formula = formula,
                                  .constants = rows,
                                  .constants_count = row_count});
}

rt_status rt_queue_apply_to_scratch(rt_queue *queue, rt_formula formula, const rt_constants *rows,
                                    uint64_t row_count) {
    const bool was_in_flight = queue->write_in_flight;
    RT_TRY(rt_queue_apply(queue, formula, rows, row_count));
    queue->write_in_flight = was_in_flight;
    return RT_OK;
}

rt_status rt_queue_run_matrices(rt_queue *queue, const rt_matrix_job *job) {
    return rt_queue_report(queue, queue->backend->run_matrices(queue->context, job));
}

rt_status rt_queue_begin_launches(rt_queue *queue) {
    const rt_outcome outcome = queue->backend->begin_launches(queue->context, &queue->is_capturing);
    queue->was_captured |= queue->is_capturing;
    return rt_queue_report(queue, outcome);
}

rt_status rt_queue_launch(rt_queue *queue, rt_launch kernel, void *argument) {
    return rt_queue_report(queue, queue->backend->launch(queue->context, kernel, argument));
}

void rt_queue_end_launches(rt_queue *queue) { queue->backend->end_launches(queue->context); }
