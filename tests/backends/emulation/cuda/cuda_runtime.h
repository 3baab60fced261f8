// Stands in for NVIDIA's header, with as much of CUDA as the backend uses. runtime.cpp has the
// rest.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <tuple>
#include <utility>

#include "tests/backends/emulation/fibres.hpp"

// ---- The language -------------------------------------------------------------------------------

#define __CUDACC__ 1
#define __CUDA_ARCH_LIST__ 750, 800, 900
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static thread_local

// Grids and blocks have one dimension.
struct dim3 {
    unsigned x;
    constexpr dim3(unsigned x) : x(x) {}
};

#define threadIdx dim3(fibres::position.lane)
#define blockDim dim3(fibres::position.lane_count)
#define blockIdx dim3(fibres::position.block)
#define gridDim dim3(fibres::position.block_count)

struct alignas(16) int4 {
    int x, y, z, w;
};

template <class T> void __stcs(T *to, T x) { *to = x; }

inline void __syncthreads() { fibres::barrier(); }
inline int __syncthreads_or(int vote) { return fibres::barrier(vote != 0) > 0; }
inline void __syncwarp(unsigned mask = ~0U) { fibres::exchange(mask, 0); }

// One lane runs at a time, so every store is seen at once.
inline void __threadfence() {}
inline void __threadfence_system() {}

template <class T> T __shfl_sync(unsigned mask, T x, unsigned source) {
    static_assert(sizeof x <= sizeof(uint64_t));
    uint64_t word = 0;
    memcpy(&word, &x, sizeof x);
    memcpy(&x, fibres::exchange(mask, word) + source % fibres::warp_size, sizeof x);
    return x;
}

template <class T> T __shfl_xor_sync(unsigned mask, T x, unsigned distance) {
    return __shfl_sync(mask, x, threadIdx.x ^ distance);
}

// ---- The runtime --------------------------------------------------------------------------------

#define CUDART_VERSION 13020

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidValue,
    cudaErrorMemoryAllocation,
    cudaErrorInvalidConfiguration,
    cudaErrorInsufficientDriver,
    cudaErrorInvalidDevice,
    cudaErrorInvalidResourceHandle,
    cudaErrorLaunchFailure,
    cudaErrorStreamCaptureUnsupported,
    cudaErrorStreamCaptureInvalidated,
    cudaErrorStreamCaptureUnjoined,
    cudaErrorStreamCaptureIsolation,
    cudaErrorStreamCaptureImplicit,
    cudaErrorCapturedEvent,
    cudaErrorUnknown
};

enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };

enum cudaMemcpyKind {
    cudaMemcpyHostToDevice,
    cudaMemcpyDeviceToHost,
    cudaMemcpyDeviceToDevice,
    cudaMemcpyDefault
};

enum cudaStreamCaptureStatus {
    cudaStreamCaptureStatusNone,
    cudaStreamCaptureStatusActive,
    cudaStreamCaptureStatusInvalidated
};

enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };

enum cudaMemoryType {
    cudaMemoryTypeUnregistered,
    cudaMemoryTypeHost,
    cudaMemoryTypeDevice,
    cudaMemoryTypeManaged
};

struct cudaPointerAttributes {
    cudaMemoryType type;
    int device;
};

constexpr unsigned cudaHostAllocMapped = 2, cudaEventDisableTiming = 2;

using cudaStream_t = struct CUstream_st *;
using cudaEvent_t = struct CUevent_st *;

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaDriverGetVersion(int *version);
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);

cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void *memory);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory);
cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaDeviceSynchronize();

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode);

cudaError_t emulated_launch(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                            const std::function<void()> &lane);

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too large for a kernel's arguments");
    // The arguments are copied, since a graph runs the kernel long after this has returned.
    const auto copied = [&]<size_t... i>(std::index_sequence<i...>) {
        return std::tuple(*static_cast<Parameters *>(arguments[i])...);
    }(std::index_sequence_for<Parameters...>());
    return emulated_launch(grid, block, shared_bytes, stream, [=] { std::apply(kernel, copied); });
}

// A kernel whose type has been cast away is taken to be an rt_cuda_kernel.
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream);
