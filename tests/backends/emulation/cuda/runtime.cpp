// Two emulated CUDA devices. Work is done at once unless it is being captured, so a stream is only
// a number. A capture follows CUDA's strictest rules: the global mode, on a blocking stream.
#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <vector>

#include <cuda_runtime.h>
#include <dlfcn.h>

#include "kernels/cuda/kernels.hpp"
#include "tests/backends/emulation/cuda/capture.hpp"
#include "tests/backends/emulation/memory.hpp"

#pragma GCC visibility push(default)
extern "C" {
#include "tests/backends/emulation/cuda/control.h"
}
#pragma GCC visibility pop

struct CUevent_st {
    int device;
    bool is_recorded = false;
    uint64_t capture = 0; // the number of the one in which it was last recorded, if any
    Progress progress = {};
};

struct emulator_graph {
    std::vector<Node> nodes;
};

namespace {

using memory::Kind;
using Lock = std::lock_guard<std::mutex>;

constexpr int device_count = 2;
constexpr size_t cuda_alignment = 256, array_alignment = 16;
// CUDA may wait for the stream before it sends more pageable memory than this.
constexpr size_t most_bytes_sent_at_once = 64 << 10;

enum class Health { sound, faulted_unseen, lost };

struct Runtime {
    std::mutex turn;
    std::set<cudaEvent_t> events;
    int driver = CUDART_VERSION, architectures[device_count] = {90, 90};
    std::atomic<unsigned> contexts = 0;
    int order = 0;
    std::minstd_rand orders;
    int64_t calls_to_failure = -1, launches_to_fault = -1;
    Health health = Health::sound;
    int open_traces = 0;
    std::vector<emulator_call> trace;
    std::unique_ptr<Capture> capture;
    uint64_t capture_count = 0;
};

// Never destroyed: optimizers may be released while the process exits.
Runtime &runtime = *new Runtime;

// As in CUDA, the driver's current context decides which device is current. A thread without one
// gets the device that it last set through this runtime, at the first call that needs a context.
constexpr int no_context = -1;
thread_local int current_device = no_context, last_set_device;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

void make_current(int device) {
    current_device = device;
    if (device != no_context)
        runtime.contexts |= 1U << device;
}

int device_in_effect() { return current_device == no_context ? last_set_device : current_device; }

bool is_due(int64_t &countdown) { return countdown >= 0 && countdown-- == 0; }

struct Call {
    const char *name;
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
    size_t bytes = 0;
    bool waits = false;
    cudaError_t failure = cudaErrorUnknown; // when one is injected; cudaSuccess for never
};

void note(const Call &call) {
    if (runtime.open_traces > 0)
        runtime.trace.push_back({call.name, current_device, uintptr_t(call.stream),
                                 uintptr_t(call.event), call.bytes, call.waits});
}

bool is_capturing(cudaStream_t stream) {
    return runtime.capture && runtime.capture->includes(stream);
}

// Makes the capture invalid, as any refusal during one does.
cudaError_t refuse(const char *name, cudaError_t error) {
    if (runtime.capture && runtime.capture->refusal.empty())
        runtime.capture->refusal = std::string(name) + ": " + cudaGetErrorString(error);
    return error;
}

// Calls that wait, allocate or free are forbidden on every stream while one is captured.
cudaError_t check_unsafe_call(const char *name) {
    const bool is_forbidden = runtime.capture && capture_mode != cudaStreamCaptureModeRelaxed;
    return is_forbidden ? refuse(name, cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t check_stream(const char *name, cudaStream_t stream) {
    if (runtime.capture && !stream)
        return refuse(name, cudaErrorStreamCaptureImplicit);
    const bool is_invalid = is_capturing(stream) && !runtime.capture->refusal.empty();
    return is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t enqueue(const char *name, cudaStream_t stream, Node::Kind kind,
                    std::function<void()> work) {
    if (const cudaError_t error = check_stream(name, stream))
        return error;
    if (is_capturing(stream))
        runtime.capture->add(stream, {kind, std::move(work)});
    else
        work();
    return cudaSuccess;
}

template <class Body> cudaError_t make(const Call &call, Body body) {
    const Lock lock(runtime.turn);
    make_current(device_in_effect());
    note(call);
    if (call.event && !runtime.events.contains(call.event))
        fibres::fail("%s was given an event that does not exist", call.name);
    if (call.failure != cudaSuccess && runtime.health == Health::lost)
        return cudaErrorLaunchFailure;
    if (call.failure != cudaSuccess && is_due(runtime.calls_to_failure))
        return call.failure;
    return body();
}

cudaError_t wait(const char *name) {
    if (const cudaError_t error = check_unsafe_call(name))
        return error;
    if (runtime.health == Health::sound)
        return cudaSuccess;
    runtime.health = Health::lost;
    return cudaErrorLaunchFailure;
}

cudaError_t allocate(const char *name, void **memory, size_t bytes, Kind kind) {
    return make({.name = name, .bytes = bytes, .failure = cudaErrorMemoryAllocation}, [&] {
        if (const cudaError_t error = check_unsafe_call(name))
            return error;
        *memory = memory::allocate(bytes, cuda_alignment, kind, current_device);
        return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
    });
}

cudaError_t release(const char *name, void *address, Kind kind) {
    return make({.name = name, .waits = true, .failure = cudaSuccess}, [&] {
        if (const cudaError_t error = check_unsafe_call(name))
            return error;
        const memory::Allocation *allocation = memory::find(address);
        if (allocation && allocation->data == address && allocation->kind == kind)
            memory::release(*allocation);
        else if (address)
            fibres::fail("%s was given memory that it cannot free", name);
        return cudaSuccess;
    });
}

bool is_on_a_device(const void *address) {
    const memory::Allocation *allocation = memory::find(address);
    return allocation && allocation->kind != Kind::pinned;
}

bool is_pageable(const void *address) {
    const Lock lock(runtime.turn);
    return !memory::find(address);
}

void copy(void *to, const void *from, size_t bytes) {
    const memory::Access writing(to, bytes), reading(from, bytes);
    memcpy(to, from, bytes);
}

} // namespace

// ---- What the backend calls ---------------------------------------------------------------------

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorStreamCaptureUnsupported: return "not permitted during a capture";
    case cudaErrorStreamCaptureInvalidated: return "an earlier call made the capture invalid";
    case cudaErrorStreamCaptureUnjoined: return "the capture has work that was not waited for";
    case cudaErrorStreamCaptureIsolation: return "the event was recorded outside the capture";
    case cudaErrorStreamCaptureImplicit: return "the default stream was used during a capture";
    case cudaErrorCapturedEvent: return "the event was recorded inside a capture";
    default: return "emulated error";
    }
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count;
    return runtime.driver / 1000 < CUDART_VERSION / 1000 ? cudaErrorInsufficientDriver
                                                         : cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = runtime.driver;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    if (device < 0 || device >= device_count)
        return cudaErrorInvalidDevice;
    const int architecture = runtime.architectures[device];
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? architecture / 10 : architecture % 10;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = device_in_effect();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= device_count)
        return cudaErrorInvalidDevice;
    make_current(last_set_device = device);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    return allocate(__func__, memory, bytes, Kind::device);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    return allocate(__func__, memory, bytes, Kind::pinned);
}

cudaError_t cudaFree(void *memory) { return release(__func__, memory, Kind::device); }
cudaError_t cudaFreeHost(void *memory) { return release(__func__, memory, Kind::pinned); }

static bool manages_host_memory = false;

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    return make({.name = __func__, .failure = cudaSuccess}, [&] {
        const memory::Allocation *found = memory::find(address);
        const auto unknown =
            manages_host_memory ? cudaMemoryTypeManaged : cudaMemoryTypeUnregistered;
        *attributes = {!found                         ? unknown
                       : found->kind == Kind::device  ? cudaMemoryTypeDevice
                       : found->kind == Kind::managed ? cudaMemoryTypeManaged
                                                      : cudaMemoryTypeHost,
                       found ? found->device : -2};
        return runtime.health == Health::lost ? cudaErrorLaunchFailure : cudaSuccess;
    });
}

cudaError_t cudaMemsetAsync(void *address, int byte, size_t bytes, cudaStream_t stream) {
    const char *name = __func__;
    return make({.name = name, .stream = stream, .bytes = bytes}, [&] {
        if (!is_on_a_device(address))
            return cudaErrorInvalidValue;
        return enqueue(name, stream, Node::transfer, [=] {
            const memory::Access writing(address, bytes);
            memset(address, byte, bytes);
        });
    });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const char *name = __func__;
    const bool is_staged = is_pageable(to) || is_pageable(from);
    const bool waits = is_pageable(to) || (is_staged && bytes > most_bytes_sent_at_once);
    return make({.name = name, .stream = stream, .bytes = bytes, .waits = waits}, [&] {
        if (kind != cudaMemcpyDefault &&
            !is_on_a_device(kind == cudaMemcpyHostToDevice ? to : from))
            return cudaErrorInvalidValue;
        // A graph would keep only the address, and use it at each replay, long after it is gone.
        if (is_staged && is_capturing(stream))
            return refuse("a copy with pageable memory", cudaErrorStreamCaptureUnsupported);
        return enqueue(name, stream, Node::transfer, [=] { copy(to, from, bytes); });
    });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    return make({.name = __func__, .failure = cudaErrorMemoryAllocation}, [&] {
        runtime.events.insert(*event = new CUevent_st{current_device});
        return cudaSuccess;
    });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return make({.name = __func__, .event = event, .failure = cudaSuccess}, [&] {
        runtime.events.erase(event);
        delete event;
        return cudaSuccess;
    });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    const char *name = __func__;
    return make({.name = name, .stream = stream, .event = event}, [&] {
        if (event->device != current_device)
            return cudaErrorInvalidResourceHandle;
        if (const cudaError_t error = check_stream(name, stream))
            return error;
        event->is_recorded = true;
        event->capture = is_capturing(stream) ? runtime.capture_count : 0;
        if (event->capture)
            event->progress = runtime.capture->progress_of(stream);
        return cudaSuccess;
    });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    const char *name = __func__;
    return make({.name = name, .stream = stream, .event = event}, [&] {
        if (const cudaError_t error = check_stream(name, stream))
            return error;
        if (!event->capture)
            return event->is_recorded && is_capturing(stream)
                       ? refuse(name, cudaErrorStreamCaptureIsolation)
                       : cudaSuccess;
        if (!runtime.capture || event->capture != runtime.capture_count)
            return refuse(name, cudaErrorCapturedEvent);
        runtime.capture->follow(stream, event->progress);
        return cudaSuccess;
    });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    const char *name = __func__;
    return make({.name = name, .event = event, .waits = true},
                [&] { return event->capture ? refuse(name, cudaErrorCapturedEvent) : wait(name); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const char *name = __func__;
    return make({.name = name, .stream = stream, .waits = true}, [&] {
        if (is_capturing(stream))
            return refuse(name, cudaErrorStreamCaptureUnsupported);
        const cudaError_t error = check_stream(name, stream);
        return error ? error : wait(name);
    });
}

cudaError_t cudaDeviceSynchronize() {
    const char *name = __func__;
    return make({.name = name, .waits = true}, [&] {
        return runtime.capture ? refuse(name, cudaErrorStreamCaptureUnsupported) : wait(name);
    });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return make({.name = __func__, .stream = stream, .failure = cudaSuccess}, [&] {
        if (runtime.capture && !stream)
            return cudaErrorStreamCaptureImplicit; // which leaves the capture valid
        *status = !is_capturing(stream)              ? cudaStreamCaptureStatusNone
                  : runtime.capture->refusal.empty() ? cudaStreamCaptureStatusActive
                                                     : cudaStreamCaptureStatusInvalidated;
        return cudaSuccess;
    });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}

cudaError_t emulated_launch(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                            const std::function<void()> &lane) {
    const char *name = "cudaLaunchKernel";
    return make({.name = name, .stream = stream}, [&] {
        if (shared_bytes > 0)
            fibres::fail("dynamic shared memory is not emulated");
        if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > fibres::most_lanes)
            return cudaErrorInvalidConfiguration;
        return enqueue(name, stream, Node::launch, [=, device = current_device] {
            if (runtime.health != Health::sound)
                return;
            const bool faults = is_due(runtime.launches_to_fault);
            const bool backwards = runtime.order ? runtime.order < 0 : runtime.orders() >> 16 & 1;
            const memory::Access access(device);
            fibres::run(faults ? grid.x / 2 : grid.x, block.x, backwards, lane);
            runtime.health = faults ? Health::faulted_unseen : Health::sound;
        });
    });
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    return cudaLaunchKernel(reinterpret_cast<rt_cuda_kernel>(const_cast<void *>(kernel)), grid,
                            block, arguments, shared_bytes, stream);
}

// The driver is this library itself. A context is the address of its device's architecture.
extern "C" {
void *__real_dlopen(const char *path, int mode);

void *__wrap_dlopen(const char *path, int mode) {
    Dl_info own;
    dladdr(reinterpret_cast<void *>(__wrap_dlopen), &own);
    return __real_dlopen(strcmp(path, "libcuda.so.1") == 0 ? own.dli_fname : path, mode);
}

[[gnu::visibility("default")]] int cuCtxGetCurrent(void **context) {
    *context = current_device == no_context ? nullptr : &runtime.architectures[current_device];
    return 0;
}

[[gnu::visibility("default")]] int cuCtxSetCurrent(void *context) {
    make_current(context ? int(static_cast<int *>(context) - runtime.architectures) : no_context);
    return 0;
}
}

// ---- What tests call ----------------------------------------------------------------------------

void *emulator_allocate(uint64_t bytes, int device, int managed) {
    const Lock lock(runtime.turn);
    return memory::allocate(bytes, array_alignment, managed ? Kind::managed : Kind::device, device);
}

void emulator_free(void *address) {
    const Lock lock(runtime.turn);
    memory::release(*memory::find(address));
}

void emulator_copy(void *to, const void *from, uint64_t bytes) {
    const Lock lock(runtime.turn);
    copy(to, from, bytes);
}

void emulator_wait(void) {
    const Lock lock(runtime.turn);
    note({.name = "reading an array", .waits = true});
    (void)check_unsafe_call("reading an array");
}

int emulator_current_device() { return current_device; }
void emulator_set_current_device(int device) { make_current(device); }
unsigned emulator_take_contexts() { return runtime.contexts.exchange(0); }

void emulator_set_machine(int driver, int first_device, int second_device) {
    runtime.driver = driver;
    runtime.architectures[0] = first_device;
    runtime.architectures[1] = second_device;
}

uint64_t emulator_live_count() {
    const Lock lock(runtime.turn);
    return memory::live_count() + runtime.events.size();
}

void emulator_manage_host_memory(int manages) { manages_host_memory = manages; }

void emulator_set_order(int order) { runtime.order = order; }

int emulator_fail_after(int64_t calls) {
    return std::exchange(runtime.calls_to_failure, calls) >= 0;
}

void emulator_fault_after(int64_t launches) {
    runtime.launches_to_fault = launches;
    runtime.health = Health::sound;
}

uint64_t emulator_start_trace() {
    const Lock lock(runtime.turn);
    if (runtime.open_traces++ == 0)
        runtime.trace.clear();
    return runtime.trace.size();
}

const emulator_call *emulator_stop_trace(uint64_t *count) {
    const Lock lock(runtime.turn);
    runtime.open_traces--;
    *count = runtime.trace.size();
    return runtime.trace.data();
}

void emulator_begin_capture(uintptr_t stream) {
    const Lock lock(runtime.turn);
    if (runtime.capture || !stream)
        fibres::fail("one stream at a time can begin a capture, and not the default stream");
    runtime.capture = std::make_unique<Capture>(cudaStream_t(stream));
    runtime.capture_count++;
}

void emulator_capture_work(uintptr_t stream, void (*work)(void)) {
    const Lock lock(runtime.turn);
    if (!is_capturing(cudaStream_t(stream)))
        fibres::fail("work was recorded on a stream that is not being captured");
    runtime.capture->add(cudaStream_t(stream), {Node::callers_own, work});
}

emulator_graph *emulator_end_capture(const char **refusal) {
    const Lock lock(runtime.turn);
    static std::string reason;
    if (!runtime.capture->is_joined())
        refuse("ending the capture", cudaErrorStreamCaptureUnjoined);
    const std::unique_ptr<Capture> ended = std::move(runtime.capture);
    reason = ended->refusal;
    *refusal = reason.c_str();
    return reason.empty() ? new emulator_graph{std::move(ended->nodes)} : nullptr;
}

uint64_t emulator_launch_count(const emulator_graph *graph) {
    return std::ranges::count(graph->nodes, Node::launch, &Node::kind);
}

void emulator_replay(const emulator_graph *graph) {
    for (const Node &node : graph->nodes) {
        std::unique_lock lock(runtime.turn);
        if (node.kind == Node::callers_own) // which calls the runtime in its turn
            lock.unlock();
        node.run();
    }
}

void emulator_free_graph(emulator_graph *graph) { delete graph; }
