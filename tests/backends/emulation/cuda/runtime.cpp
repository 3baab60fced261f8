// Two emulated CUDA devices. Work is done at once, so a stream is only a number in the trace.
#include <atomic>
#include <mutex>
#include <random>
#include <set>
#include <vector>

#include <cuda_runtime.h>
#include <dlfcn.h>

#include "kernels/cuda/kernels.hpp"
#include "tests/backends/emulation/memory.hpp"

#pragma GCC visibility push(default)
extern "C" {
#include "tests/backends/emulation/cuda/control.h"
}
#pragma GCC visibility pop

struct CUevent_st {
    int device;
};

namespace {

using memory::Kind;
using Lock = std::lock_guard<std::mutex>;

constexpr int device_count = 2;
constexpr size_t cuda_alignment = 256, array_alignment = 16;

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
    bool is_tracing = false;
    std::vector<emulator_call> trace;
};

// Never destroyed: optimizers may be released while the process exits.
Runtime &runtime = *new Runtime;

// As in CUDA, the driver's current context decides which device is current. A thread without one
// gets the device that it last set through this runtime, at the first call that needs a context.
constexpr int no_context = -1;
thread_local int current_device = no_context, last_set_device;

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
    cudaError_t failure = cudaErrorUnknown; // when one is injected; cudaSuccess for never
};

template <class Body> cudaError_t make(const Call &call, Body body) {
    const Lock lock(runtime.turn);
    make_current(device_in_effect());
    if (runtime.is_tracing)
        runtime.trace.push_back(
            {call.name, current_device, uintptr_t(call.stream), uintptr_t(call.event), call.bytes});
    if (call.event && !runtime.events.contains(call.event))
        fibres::fail("%s was given an event that does not exist", call.name);
    if (call.failure != cudaSuccess && runtime.health == Health::lost)
        return cudaErrorLaunchFailure;
    if (call.failure != cudaSuccess && is_due(runtime.calls_to_failure))
        return call.failure;
    return body();
}

cudaError_t wait() {
    if (runtime.health == Health::sound)
        return cudaSuccess;
    runtime.health = Health::lost;
    return cudaErrorLaunchFailure;
}

cudaError_t allocate(const char *name, void **memory, size_t bytes, Kind kind) {
    return make({.name = name, .bytes = bytes, .failure = cudaErrorMemoryAllocation}, [&] {
        *memory = memory::allocate(bytes, cuda_alignment, kind, current_device);
        return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
    });
}

cudaError_t release(const char *name, void *address, Kind kind) {
    return make({.name = name, .failure = cudaSuccess}, [&] {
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

void copy(void *to, const void *from, size_t bytes) {
    const memory::Access writing(to, bytes), reading(from, bytes);
    memcpy(to, from, bytes);
}

} // namespace

// ---- What the backend calls ---------------------------------------------------------------------

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorLaunchFailure ? "unspecified launch failure" : "emulated error";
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

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    return make({.name = __func__, .failure = cudaSuccess}, [&] {
        const memory::Allocation *found = memory::find(address);
        *attributes = {!found                         ? cudaMemoryTypeUnregistered
                       : found->kind == Kind::device  ? cudaMemoryTypeDevice
                       : found->kind == Kind::managed ? cudaMemoryTypeManaged
                                                      : cudaMemoryTypeHost,
                       found ? found->device : -2};
        return runtime.health == Health::lost ? cudaErrorLaunchFailure : cudaSuccess;
    });
}

cudaError_t cudaMemsetAsync(void *address, int byte, size_t bytes, cudaStream_t stream) {
    return make({.name = __func__, .stream = stream, .bytes = bytes}, [&] {
        if (!is_on_a_device(address))
            return cudaErrorInvalidValue;
        const memory::Access writing(address, bytes);
        memset(address, byte, bytes);
        return cudaSuccess;
    });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return make({.name = __func__, .stream = stream, .bytes = bytes}, [&] {
        if (kind != cudaMemcpyDefault &&
            !is_on_a_device(kind == cudaMemcpyHostToDevice ? to : from))
            return cudaErrorInvalidValue;
        copy(to, from, bytes);
        return cudaSuccess;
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
    return make({.name = __func__, .stream = stream, .event = event}, [&] {
        return event->device == current_device ? cudaSuccess : cudaErrorInvalidResourceHandle;
    });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return make({.name = __func__, .stream = stream, .event = event}, [] { return cudaSuccess; });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return make({.name = __func__, .event = event}, wait);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return make({.name = __func__, .stream = stream}, wait);
}

cudaError_t emulated_launch(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                            const std::function<void()> &lane) {
    return make({.name = "cudaLaunchKernel", .stream = stream}, [&] {
        if (shared_bytes > 0)
            fibres::fail("dynamic shared memory is not emulated");
        if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > fibres::most_lanes)
            return cudaErrorInvalidConfiguration;
        if (runtime.health != Health::sound)
            return cudaSuccess;
        const bool faults = is_due(runtime.launches_to_fault);
        const bool backwards = runtime.order ? runtime.order < 0 : runtime.orders() >> 16 & 1;
        const memory::Access access(current_device);
        fibres::run(faults ? grid.x / 2 : grid.x, block.x, backwards, lane);
        runtime.health = faults ? Health::faulted_unseen : Health::sound;
        return cudaSuccess;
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

void emulator_set_order(int order) { runtime.order = order; }

int emulator_fail_after(int64_t calls) {
    return std::exchange(runtime.calls_to_failure, calls) >= 0;
}

void emulator_fault_after(int64_t launches) {
    runtime.launches_to_fault = launches;
    runtime.health = Health::sound;
}

void emulator_start_trace() {
    runtime.trace.clear();
    runtime.is_tracing = true;
}

const emulator_call *emulator_stop_trace(uint64_t *count) {
    runtime.is_tracing = false;
    *count = runtime.trace.size();
    return runtime.trace.data();
}
