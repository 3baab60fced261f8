// The driver and its devices: which of them can run this build, and how one is made current.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "kernels/backend.h"

namespace {

// A runtime needs a driver of its own major version of CUDA, or a later one.
constexpr const char *no_driver =
    CUDART_VERSION < 13000   ? "there is no NVIDIA driver of version 525 or later (for CUDA 12)"
    : CUDART_VERSION < 14000 ? "there is no NVIDIA driver of version 580 or later (for CUDA 13)"
                             : "there is no NVIDIA driver as new as the nvcc that built librift";

inline rt_outcome outcome_of(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return {RT_OK, nullptr};
    case cudaErrorMemoryAllocation: return {RT_ERROR_OUT_OF_MEMORY, "out of memory"};
    case cudaErrorInvalidDevice: return {RT_ERROR_INVALID_ARGUMENT, "there is no such device"};
    case cudaErrorInsufficientDriver: return {RT_ERROR_BACKEND_UNAVAILABLE, no_driver};
    case cudaErrorStreamCaptureUnsupported:
        return {RT_ERROR_INVALID_ARGUMENT,
                "this call cannot be made while a CUDA graph is being captured; a step can, if the "
                "optimizer is capturable"};
    default: return {RT_ERROR_DEVICE, cudaGetErrorString(error)};
    }
}

// The driver's cuCtxGetCurrent and cuCtxSetCurrent, which the runtime has no equivalent of. They
// are looked up, not linked, so that librift loads where there is no driver.
inline int (*get_driver_context)(void **context);
inline int (*set_driver_context)(void *context);

inline void find_driver_functions() {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver)
        return;
    get_driver_context = reinterpret_cast<int (*)(void **)>(dlsym(driver, "cuCtxGetCurrent"));
    set_driver_context = reinterpret_cast<int (*)(void *)>(dlsym(driver, "cuCtxSetCurrent"));
}

// Runs `body` with `device` current, and then gives the thread back the driver context
// that it had, which may be none. Going back with cudaSetDevice would create a context on the
// caller's device: hundreds of megabytes on GPU 0 for each process that never uses it.
template <class Body> rt_outcome with_device_current(int device, Body body) {
    void *callers = nullptr;
    int current = -1;
    if (get_driver_context(&callers) != 0)
        return {RT_ERROR_DEVICE, "the NVIDIA driver cannot be used in this process"};
    if (callers && cudaGetDevice(&current) == cudaSuccess && current == device)
        return outcome_of(body());
    cudaError_t error = cudaSetDevice(device);
    if (error == cudaSuccess)
        error = body();
    (void)set_driver_context(callers);
    return outcome_of(error);
}

// Whether this build has kernels that the device can run. Asking the runtime about a kernel would
// create a context there, so this applies NVIDIA's rules of compatibility instead.
inline rt_outcome check_code_for(int device) {
    // Such as 750 for sm_75, in rising order. Each has machine code, and the first has PTX too.
    constexpr int built[] = {__CUDA_ARCH_LIST__};
    int major = 0, minor = 0, driver = 0;
    cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    if (error == cudaSuccess)
        error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    if (error == cudaSuccess)
        error = cudaDriverGetVersion(&driver);
    if (error != cudaSuccess)
        return outcome_of(error);

    const int own = 100 * major + 10 * minor;
    for (const int architecture : built)
        if (architecture / 100 == major && architecture <= own)
            return outcome_of(cudaSuccess);
    if (own >= built[0] && driver >= CUDART_VERSION) // no driver compiles PTX newer than itself
        return outcome_of(cudaSuccess);

    static thread_local char reason[192];
    if (own < built[0])
        (void)snprintf(reason, sizeof reason, "GPU %d is sm_%d, and librift needs sm_%d or later",
                       device, own / 10, built[0] / 10);
    else
        (void)snprintf(reason, sizeof reason,
                       "librift has no machine code for GPU %d; build it with "
                       "-Dgpu_architectures=%d, or install a driver for CUDA %d.%d or later",
                       device, own / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    return {RT_ERROR_BACKEND_UNAVAILABLE, reason};
}

// The backend is available if any device can run it. Opening a context checks that one's device.
inline rt_outcome probe() {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess)
        return outcome_of(error);
    pthread_once(&once, find_driver_functions);
    if (!get_driver_context || !set_driver_context)
        return outcome_of(cudaErrorInsufficientDriver);
    rt_outcome outcome = check_code_for(0);
    for (int device = 1; device < count && outcome.status != RT_OK; device++)
        outcome = check_code_for(device);
    return outcome;
}

} // namespace
