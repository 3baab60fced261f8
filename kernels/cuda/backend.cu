// The host side of the CUDA backend.
#include "kernels/backend.h"

#include <cuda_runtime.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/devices.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/loss.hpp"
#include "kernels/cuda/matrices.hpp"
#include "kernels/reductions/job.h"

#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        const cudaError_t tried = (call);                                                          \
        if (tried != cudaSuccess)                                                                  \
            return tried;                                                                          \
    } while (0)

namespace {

// A table on the device, with a host copy of its contents. Most steps have the same table as the
// one before, and comparing with the copy saves sending it again.
struct Mirror {
    void *device, *host;
    uint64_t size, capacity;

    cudaError_t reserve(uint64_t bytes) {
        if (bytes <= capacity)
            return cudaSuccess;
        release();
        host = malloc(2 * bytes);
        CUDA_TRY(host ? cudaMalloc(&device, 2 * bytes) : cudaErrorMemoryAllocation);
        capacity = 2 * bytes;
        return cudaSuccess;
    }

    template <class T> cudaError_t send(const T *&table, uint64_t count, cudaStream_t stream) {
        const uint64_t bytes = count * sizeof(T);
        if (bytes != size || memcmp(host, table, bytes) != 0) {
            size = 0;
            CUDA_TRY(reserve(bytes));
            // The caller may reuse `table` at once: CUDA reads pageable memory before it returns.
            CUDA_TRY(cudaMemcpyAsync(device, table, bytes, cudaMemcpyHostToDevice, stream));
            memcpy(host, table, bytes);
            size = bytes;
        }
        table = static_cast<const T *>(device);
        return cudaSuccess;
    }

    void release() {
        if (device)
            (void)cudaFree(device);
        free(host);
        *this = {};
    }
};

struct Context {
    int device;
    cudaStream_t stream;
    // Marks work that was left running. Later work waits for it, on whichever stream.
    cudaEvent_t latest_work;
    bool is_busy;
    bool was_captured; // so a graph may run its work on any stream
    cudaEvent_t other_stream;
    Mirror spans[RT_TASK_COUNT], constants[RT_TASK_COUNT], reductions;
    bool is_half_written; // a write of several launches failed after its first
    rt_finding *findings; // pinned: kernels write them straight to the host
    uint64_t findings_capacity;
    void *loss_scratch;

    // A graph cannot share events with the work outside it: whoever launches it orders the two.
    bool is_capturing() const {
        cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
        (void)cudaStreamIsCapturing(stream, &status);
        return status != cudaStreamCaptureStatusNone;
    }

    // A wait would spoil the capture, and so would a table that is copied from the host's memory.
    cudaError_t check_not_capturing() const {
        return is_capturing() ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
    }

    cudaError_t follow_latest_work() const {
        return is_busy && !is_capturing() ? cudaStreamWaitEvent(stream, latest_work, 0)
                                          : cudaSuccess;
    }

    cudaError_t wait() {
        CUDA_TRY(cudaStreamSynchronize(stream));
        is_busy = false;
        return cudaSuccess;
    }

    // Records that work is still queued. Writing has begun, so an error here must not be reported
    // as a step that changed nothing. If the device is lost, the next call reports it.
    void leave_running() {
        if (is_capturing())
            return;
        if (cudaEventRecord(latest_work, stream) == cudaSuccess)
            is_busy = true;
        else
            (void)wait();
    }

    cudaError_t reserve_findings(uint64_t count) {
        if (count <= findings_capacity)
            return cudaSuccess;
        void *larger = nullptr;
        CUDA_TRY(cudaHostAlloc(&larger, 2 * count * sizeof(rt_finding), cudaHostAllocMapped));
        if (findings)
            (void)cudaFreeHost(findings);
        findings = static_cast<rt_finding *>(larger);
        findings_capacity = 2 * count;
        return cudaSuccess;
    }

    // All stages are one kernel, so once the first has been launched, only a lost device can stop
    // the others.
    cudaError_t launch_stages(rt_batch batch) {
        const rt_tensor_job last = batch.reductions[batch.span_count - 1];
        CUDA_TRY(reductions.send(batch.reductions, batch.span_count, stream));
        const rt_cuda_staged_kernel kernel = rt_cuda_reduction_kernel(batch.task, batch.formula);
        for (int stage = 0; stage < RT_REDUCTION_STAGES; stage++) {
            const uint64_t tiles = last.first_tile[stage] + last.tile_count[stage];
            void *arguments[] = {&batch, &stage};
            if (tiles > 0)
                CUDA_TRY(cudaLaunchKernel(kernel, unsigned(tiles), rt_cuda_block_threads, arguments,
                                          0, stream));
            is_half_written |= stage == RT_SUM_LINES && tiles > 0 && batch.task == RT_TASK_APPLY;
        }
        is_half_written = false;
        return cudaSuccess;
    }

    cudaError_t launch(rt_batch batch) {
        CUDA_TRY(follow_latest_work());
        CUDA_TRY(spans[batch.task].send(batch.spans, batch.span_count, stream));
        if (batch.constants)
            CUDA_TRY(constants[batch.task].send(batch.constants, batch.constants_count, stream));
        return batch.reductions ? launch_stages(batch) : launch_as_it_is(batch);
    }

    cudaError_t launch_as_it_is(rt_batch &batch) const {
        const rt_cuda_kernel kernel = batch.task == RT_TASK_MEASURE
                                          ? rt_cuda_measure_kernel()
                                          : rt_cuda_formula_kernel(batch.task, batch.formula);
        void *arguments[] = {&batch};
        return cudaLaunchKernel(reinterpret_cast<const void *>(kernel), unsigned(batch.tile_count),
                                rt_cuda_block_threads, arguments, 0, stream);
    }
};

template <class Body> rt_outcome on_device(void *opaque, Body body) {
    Context &context = *static_cast<Context *>(opaque);
    return with_device_current(context.device, [&] { return body(context); });
}

// A garbage collector may destroy an optimizer while a graph of other work is being captured. In
// the default mode of capture, waiting for an event or freeing memory would spoil that graph.
template <class Body> rt_outcome beside_captures(void *opaque, Body body) {
    return on_device(opaque, [&](Context &context) {
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        CUDA_TRY(cudaThreadExchangeStreamCaptureMode(&mode));
        const cudaError_t error = body(context);
        (void)cudaThreadExchangeStreamCaptureMode(&mode);
        return error;
    });
}

void close_context(void *opaque) {
    beside_captures(opaque, [](Context &context) {
        for (int task = 0; task < RT_TASK_COUNT; task++) {
            context.spans[task].release();
            context.constants[task].release();
        }
        context.reductions.release();
        if (context.findings)
            (void)cudaFreeHost(context.findings);
        if (context.loss_scratch)
            (void)cudaFree(context.loss_scratch);
        if (context.latest_work)
            (void)cudaEventDestroy(context.latest_work);
        if (context.other_stream)
            (void)cudaEventDestroy(context.other_stream);
        return cudaSuccess;
    });
    free(opaque);
}

rt_outcome open_context(int32_t device, void **opened) {
    if (const rt_outcome code = check_code_for(device); code.status != RT_OK)
        return code;
    Context *made = static_cast<Context *>(calloc(1, sizeof(Context)));
    if (!made)
        return outcome_of(cudaErrorMemoryAllocation);
    made->device = device;
    const rt_outcome outcome = on_device(made, [](Context &context) {
        CUDA_TRY(cudaEventCreateWithFlags(&context.latest_work, cudaEventDisableTiming));
        return cudaEventCreateWithFlags(&context.other_stream, cudaEventDisableTiming);
    });
    if (outcome.status == RT_OK)
        *opened = made;
    else
        close_context(made);
    return outcome;
}

void set_stream(void *opaque, void *stream) {
    static_cast<Context *>(opaque)->stream = static_cast<cudaStream_t>(stream);
}

rt_outcome stream_wait(void *opaque, void *other) {
    return on_device(opaque, [&](Context &context) {
        const cudaStream_t earlier = static_cast<cudaStream_t>(other);
        if (cudaEventRecord(context.other_stream, earlier) == cudaSuccess &&
            cudaStreamWaitEvent(context.stream, context.other_stream, 0) == cudaSuccess)
            return cudaSuccess;
        // A step may already have written, so avoid failing: waiting on the host also orders them.
        return cudaStreamSynchronize(earlier);
    });
}

rt_outcome finish(void *opaque) {
    return beside_captures(opaque, [](Context &context) {
        CUDA_TRY(context.check_not_capturing());
        CUDA_TRY(context.was_captured ? cudaDeviceSynchronize()
                                      : cudaEventSynchronize(context.latest_work));
        context.is_busy = false;
        return cudaSuccess;
    });
}

rt_outcome allocate(void *opaque, rt_residence where, uint64_t bytes, void **memory) {
    return on_device(opaque, [&](Context &context) {
        CUDA_TRY(context.check_not_capturing());
        if (where == RT_PINNED_ON_HOST) {
            CUDA_TRY(cudaHostAlloc(memory, bytes, cudaHostAllocMapped));
            memset(*memory, 0, bytes);
            return cudaSuccess;
        }
        CUDA_TRY(cudaMalloc(memory, bytes));
        cudaError_t error = context.follow_latest_work();
        if (error == cudaSuccess)
            error = cudaMemsetAsync(*memory, 0, bytes, context.stream);
        if (error == cudaSuccess)
            context.leave_running();
        else
            (void)cudaFree(*memory);
        return error;
    });
}

void release(void *opaque, rt_residence where, void *memory) {
    beside_captures(opaque, [&](Context &) {
        return where == RT_PINNED_ON_HOST ? cudaFreeHost(memory) : cudaFree(memory);
    });
}

rt_residence residence_of(void *opaque, const void *memory) {
    cudaPointerAttributes attributes = {};
    const rt_outcome asked =
        on_device(opaque, [&](Context &) { return cudaPointerGetAttributes(&attributes, memory); });
    // This fails only on a lost device. Accept the pointer, so that the launch reports that cause.
    if (asked.status != RT_OK || attributes.type == cudaMemoryTypeManaged)
        return RT_ON_DEVICE;
    if (attributes.type == cudaMemoryTypeHost)
        return RT_PINNED_ON_HOST;
    const bool is_ours = attributes.type == cudaMemoryTypeDevice &&
                         attributes.device == static_cast<Context *>(opaque)->device;
    return is_ours ? RT_ON_DEVICE : RT_OUT_OF_REACH;
}

rt_outcome copy(void *opaque, void *to, const void *from, uint64_t bytes) {
    return on_device(opaque, [&](Context &context) {
        CUDA_TRY(context.check_not_capturing());
        CUDA_TRY(context.follow_latest_work());
        CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context.stream));
        return context.wait();
    });
}

rt_outcome run(void *opaque, rt_batch *batch) {
    if (batch->tile_count > INT32_MAX)
        return {RT_ERROR_INVALID_ARGUMENT, "too many elements for one launch"};
    rt_outcome outcome = on_device(opaque, [&](Context &context) {
        CUDA_TRY(context.check_not_capturing());
        const bool writes = batch->task == RT_TASK_APPLY;
        CUDA_TRY(context.reserve_findings(writes ? 0 : batch->tile_count));
        batch->findings = context.findings;
        const cudaError_t error = context.launch(*batch);
        if (error == cudaSuccess && !writes)
            return context.wait();
        // Even if the launch failed, the copy of a table may still be queued.
        if (error == cudaSuccess || context.follow_latest_work() == cudaSuccess)
            context.leave_running();
        return error;
    });
    bool &is_half_written = static_cast<Context *>(opaque)->is_half_written;
    if (is_half_written)
        outcome.status = RT_ERROR_TORN, is_half_written = false;
    return outcome;
}

// Runs a loss in the context's scratch memory. Calls share it, so each is queued after the last.
cudaError_t run_loss_in_turn(Context &context, rt_loss_job &job, rt_loss_tally *total) {
    static_assert(sizeof(rt_loss_tally) <= sizeof(rt_finding));
    CUDA_TRY(context.reserve_findings(rt_cuda_most_loss_tiles));
    if (!context.loss_scratch)
        CUDA_TRY(cudaMalloc(&context.loss_scratch, sizeof(rt_cuda_loss_scratch)));
    static_cast<rt_cuda_loss_scratch *>(context.loss_scratch)->lend_to(job);
    if (total)
        job.tallies = reinterpret_cast<rt_loss_tally *>(context.findings);
    CUDA_TRY(context.follow_latest_work());
    const cudaError_t error = rt_cuda_launch_loss(job, context.stream);
    if (error != cudaSuccess || !total) {
        context.leave_running();
        return error;
    }
    CUDA_TRY(context.wait());
    *total = rt_combine_tallies(&job);
    return cudaSuccess;
}

// A graph cannot use the context's scratch memory, since librift cannot order its replays.
rt_outcome run_loss(void *opaque, rt_loss_job job, rt_loss_tally *total) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const rt_outcome outcome = on_device(opaque, [&](Context &context) {
        if (job.scratch)
            static_cast<rt_cuda_loss_scratch *>(job.scratch)->lend_to(job);
        if (!total && (job.scratch || !rt_cuda_needs_scratch(job)))
            return rt_cuda_launch_loss(job, context.stream);
        CUDA_TRY(cudaStreamIsCapturing(context.stream, &capture));
        return capture == cudaStreamCaptureStatusNone ? run_loss_in_turn(context, job, total)
                                                      : cudaSuccess;
    });
    if (capture == cudaStreamCaptureStatusNone)
        return outcome;
    return {RT_ERROR_INVALID_ARGUMENT,
            "a CUDA graph can capture a loss only with wait=False (never_waits in C)"};
}

rt_outcome run_matrices(void *opaque, const rt_matrix_job *job) {
    return on_device(opaque, [&](Context &context) {
        CUDA_TRY(context.follow_latest_work());
        CUDA_TRY(rt_cuda_launch_matrix_job(*job, context.stream));
        context.leave_running();
        return cudaSuccess;
    });
}

rt_outcome begin_launches(void *opaque, bool *is_capturing) {
    return on_device(opaque, [&](Context &context) {
        *is_capturing = context.is_capturing();
        context.was_captured |= *is_capturing;
        return context.follow_latest_work();
    });
}

rt_outcome launch(void *opaque, rt_launch kernel, void *argument) {
    return on_device(opaque, [&](Context &context) {
        switch (kernel) {
        case RT_LAUNCH_DELIVERY:
            return rt_cuda_deliver(static_cast<rt_parcel *>(argument), context.stream);
        case RT_LAUNCH_POSTING:
            return rt_cuda_post(static_cast<rt_posting *>(argument), context.stream);
        case RT_LAUNCH_CLERK:
            return rt_cuda_send_clerk(static_cast<rt_errand *>(argument), context.stream);
        default: return context.launch_as_it_is(*static_cast<rt_batch *>(argument));
        }
    });
}

void end_launches(void *opaque) {
    on_device(opaque, [](Context &context) {
        context.leave_running();
        return cudaSuccess;
    });
}

} // namespace

extern "C" const rt_backend_table rt_cuda_backend = {
    .probe = probe,
    .apply_tile_size = 4096,
    .least_finding_tile_size = 1 << 15,
    .lines_side_by_side = 32,
    .least_size_in_turn = 0,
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
    .run_loss = run_loss,
    .run_matrices = run_matrices,
    .begin_launches = begin_launches,
    .launch = launch,
    .end_launches = end_launches,
    .register_buffer = nullptr,
    .unregister_buffer = nullptr,
};
