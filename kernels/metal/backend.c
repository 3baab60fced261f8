/* The host side of the Metal backend. Every call waits for the GPU, so none is ever in flight. */
#include "kernels/backend.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/float_mode.h"
#include "kernels/forks.h"
#include "kernels/metal/buffers.h"
#include "kernels/metal/self_check.h"

extern const char rt_metal_shaders[]; /* made by embed.py */

static rt_outcome started;

/* Metal's threads and its connection to the driver stay with the parent. */
static rt_outcome check_process(void) {
    return rt_is_forked_child()
               ? (rt_outcome){RT_ERROR_BACKEND_UNAVAILABLE, "a forked child cannot use Metal"}
               : RT_DONE;
}

static rt_outcome open_context(int32_t device, void **opened) {
    if (device != 0)
        return (rt_outcome){RT_ERROR_INVALID_ARGUMENT, "the device index must be 0"};
    rt_metal_context *context = calloc(1, sizeof *context);
    const rt_outcome outcome = context ? rt_cpu_backend.open(0, &context->cpu) : RT_NO_MEMORY;
    if (outcome.status == RT_OK)
        *opened = context;
    else
        free(context);
    return outcome;
}

static void close_context(void *opaque) {
    rt_metal_context *context = opaque;
    if (!rt_is_forked_child())
        rt_apple_release(context->partials.object);
    rt_cpu_backend.close(context->cpu);
    free(context->cpu_spans.memory);
    free(context->dispatches.memory);
    free(context->findings.memory);
    free(context);
}

static rt_outcome start_and_check(void) {
    RT_ATTEMPT(rt_cpu_backend.probe());
    RT_ATTEMPT(rt_apple_start(rt_metal_shaders));
    void *context = NULL;
    RT_ATTEMPT(open_context(0, &context));
    const rt_outcome outcome = rt_metal_self_check(context);
    close_context(context);
    return outcome;
}

static void start(void) {
    static char reason[RT_MOST_REASON_BYTES];
    const rt_float_mode callers = rt_float_mode_enter();
    const rt_outcome outcome = start_and_check();
    rt_float_mode_leave(callers);
    if (outcome.status != RT_OK) {
        (void)snprintf(reason, sizeof reason, "%s", outcome.reason);
        started = (rt_outcome){RT_ERROR_BACKEND_UNAVAILABLE, reason};
    }
}

static rt_outcome probe(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RT_ATTEMPT(check_process());
    pthread_once(&once, start);
    return started;
}

static void set_stream(void *context, void *stream) { (void)context, (void)stream; }

static rt_outcome finish(void *context) {
    (void)context;
    return RT_DONE;
}

static rt_outcome stream_wait(void *context, void *other) {
    (void)other;
    return finish(context);
}

/* The host's memory is the GPU's, so spilled state is allocated as any other. */
static rt_outcome allocate(void *context, rt_residence where, uint64_t bytes, void **memory) {
    (void)context, (void)where;
    rt_buffer buffer;
    RT_ATTEMPT(rt_apple_new_buffer(bytes, &buffer));
    RT_ATTEMPT(rt_hold_buffer(buffer));
    *memory = buffer.contents;
    return RT_DONE;
}

static void release(void *context, rt_residence where, void *memory) {
    (void)context, (void)where;
    if (!rt_is_forked_child())
        (void)rt_drop_buffer(rt_locate(memory, 1).buffer);
}

static rt_residence residence_of(void *context, const void *memory) {
    (void)context;
    return rt_is_forked_child() || rt_locate(memory, 1).buffer ? RT_ON_DEVICE : RT_OUT_OF_REACH;
}

static rt_outcome copy(void *context, void *to, const void *from, uint64_t bytes) {
    (void)context;
    RT_ATTEMPT(check_process());
    memmove(to, from, bytes);
    return RT_DONE;
}

static rt_outcome run(void *context, rt_batch *batch) {
    RT_ATTEMPT(check_process());
    return rt_metal_run(context, batch);
}

static rt_outcome register_buffer(void *object, void **contents) {
    rt_buffer buffer;
    RT_ATTEMPT(rt_apple_retain_buffer(object, &buffer));
    RT_ATTEMPT(rt_hold_buffer(buffer));
    *contents = buffer.contents;
    return RT_DONE;
}

static rt_outcome unregister_buffer(void *object) {
    return rt_drop_buffer(object)
               ? RT_DONE
               : (rt_outcome){RT_ERROR_INVALID_ARGUMENT, "the MTLBuffer is not registered"};
}

const rt_backend_table rt_metal_backend = {
    .probe = probe,
    /* Only the CPU's share of a batch is cut into tiles. */
    .apply_tile_size = 1 << 16,
    .least_finding_tile_size = 1 << 16,
    .open = open_context,
    .close = close_context,
    .set_stream = set_stream,
    .stream_wait = stream_wait,
    .finish = finish,
    .allocate = allocate,
    .release = release,
    .residence_of = residence_of,
    .copy = copy,
    .run = run,
    .register_buffer = register_buffer,
    .unregister_buffer = unregister_buffer,
};
