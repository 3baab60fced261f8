/* Gathers spans into a batch, runs it on one device and combines what its tiles found. All work
 * reaches a backend through here. */
#ifndef RT_QUEUE_H
#define RT_QUEUE_H

#include "kernels/backend.h"

typedef struct rt_queue {
    rt_device device;
    const rt_backend_table *backend;
    void *context, *stream;
    rt_span *spans;
    uint64_t span_count, span_capacity;
    const struct rt_tensor_job *reductions; /* NULL, or one for each span of the next batch */
    bool out_of_memory;                     /* a push failed, which the next run reports */
    bool write_in_flight;                   /* the latest write has not been seen to finish */
    bool write_lost;                        /* the device failed while one was in flight */
    bool is_capturing;                      /* the latest series of launches went into a graph */
    bool was_captured;                      /* one did, so a replay may be writing at any time */
} rt_queue;

/* The first result of a rehearsal that does not fit its type. */
typedef struct rt_misfit {
    const void *value; /* the address of the element's value; NULL if all fit */
    int operand;
} rt_misfit;

rt_status rt_queue_open(rt_queue *queue, rt_device device, void *stream);
void rt_queue_close(rt_queue *queue);
void rt_queue_set_stream(rt_queue *queue, void *stream);

/* A queue for one call. The latest ones are kept, since opening one on a GPU takes milliseconds. */
rt_status rt_queue_borrow(rt_device device, void *stream, rt_queue **queue);
void rt_queue_return(rt_queue *queue);

static inline rt_status rt_queue_borrow_host(rt_queue **queue) {
    return rt_queue_borrow((rt_device){RT_BACKEND_CPU, 0}, NULL, queue);
}

/* Turns the outcome of a call to the queue's backend into a status and a message. */
rt_status rt_queue_report(rt_queue *queue, rt_outcome outcome);

/* Zeroed memory from the queue's backend. A failure leaves `*memory` as it was. */
rt_status rt_queue_allocate(rt_queue *queue, rt_residence where, uint64_t bytes, void **memory);

/* Does nothing for NULL. */
void rt_queue_release(const rt_queue *queue, rt_residence where, void *memory);

/* Waits for the queued work, and fails if a write was lost. */
rt_status rt_queue_synchronize(rt_queue *queue);

rt_status rt_queue_copy(rt_queue *queue, void *to, const void *from, uint64_t bytes);

/* A span with the array as its value operand. An absent array gives an empty span, which is
 * skipped. */
static inline rt_span rt_span_of_array(const rt_array *array, unsigned uses) {
    return (rt_span){.operands[RT_VALUE] = array->data,
                     .size = array->data ? array->size : 0,
                     .uses = (uint8_t)uses,
                     .formats[RT_VALUE] = (rt_format)array->dtype};
}

/* The same, with `other` as its gradient operand, for a formula that combines two arrays. */
static inline rt_span rt_span_of_pair(const rt_array *array, const rt_array *other, unsigned uses) {
    rt_span span = rt_span_of_array(array, uses);
    span.operands[RT_GRADIENT] = other->data;
    span.formats[RT_GRADIENT] = (rt_format)other->dtype;
    return span;
}

/* Makes room for a batch of this many spans, so that pushing them cannot fail. */
rt_status rt_queue_reserve(rt_queue *queue, uint64_t span_count);

/* Adds a span to the next batch, which any of the three calls below runs and empties. */
void rt_queue_push(rt_queue *queue, const rt_span *span);
void rt_queue_push_measurement(rt_queue *queue, const rt_array *array, rt_measurement measurement,
                               uint64_t row);

/* Sets `rows[i]` to the extent of all spans whose `row` is i. */
rt_status rt_queue_measure(rt_queue *queue, rt_extent *rows, uint64_t row_count);

/* Runs the formula in double and writes nothing. Finds the first result that does not fit and, for
 * each row, the largest magnitude that would be written to a value. */
rt_status rt_queue_rehearse(rt_queue *queue, rt_formula formula, const rt_constants *rows,
                            uint64_t row_count, rt_misfit *misfit, rt_extent *values);

rt_status rt_queue_apply(rt_queue *queue, rt_formula formula, const rt_constants *rows,
                         uint64_t row_count);

/* These two write only scratch memory, so nothing is torn if the device fails meanwhile. */
rt_status rt_queue_apply_to_scratch(rt_queue *queue, rt_formula formula, const rt_constants *rows,
                                    uint64_t row_count);
rt_status rt_queue_run_matrices(rt_queue *queue, const rt_matrix_job *job);

/* Cuts the spans into tiles for the batch's task, and hands them over without running them. They
 * last until the next push. */
rt_status rt_queue_gather(rt_queue *queue, rt_batch *batch);

/* A series of launches that neither wait nor allocate, for a backend that has them. */
rt_status rt_queue_begin_launches(rt_queue *queue);
rt_status rt_queue_launch(rt_queue *queue, rt_launch kernel, void *argument);
void rt_queue_end_launches(rt_queue *queue);

#endif
