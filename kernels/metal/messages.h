/* All that the backend takes from Apple's headers, which a C compiler cannot read. The tests check
 * both tables against metal-cpp. */
#ifndef RT_METAL_MESSAGES_H
#define RT_METAL_MESSAGES_H

#include <stdint.h>

typedef void *id;
typedef const void *SEL;
typedef unsigned long NSUInteger;
typedef long NSInteger;
typedef signed char BOOL; /* one byte, 0 or 1, on both architectures */

typedef struct MTLSize {
    NSUInteger width, height, depth;
} MTLSize;

typedef struct NSOperatingSystemVersion {
    NSInteger major, minor, patch;
} NSOperatingSystemVersion;

enum {
    NSUTF8StringEncoding = 4,
    MTLLanguageVersion3_0 = 196608,
    MTLMathModeSafe = 0,
    MTLMathFloatingPointFunctionsPrecise = 1,
    MTLStorageModeShared = 0,
    MTLResourceStorageModeShared = 0,
    MTLDispatchTypeConcurrent = 1,
    MTLCommandBufferStatusCompleted = 4
};

/* X(name, the class that declares it, selector, result, arguments...) */
#define RT_FOR_EACH_MESSAGE(X)                                                                     \
    X(alloc, NSObject, "alloc", id)                                                                \
    X(init, NSObject, "init", id)                                                                  \
    X(retain, NSObject, "retain", id)                                                              \
    X(release, NSObject, "release", void)                                                          \
    X(responds_to, NSObject, "respondsToSelector:", BOOL, SEL)                                     \
    X(drain, NSAutoreleasePool, "drain", void)                                                     \
    X(count, NSArray, "count", NSUInteger)                                                         \
    X(object_at, NSArray, "objectAtIndex:", id, NSUInteger)                                        \
    X(string, NSString, "stringWithCString:encoding:", id, const char *, NSUInteger)               \
    X(utf8, NSString, "UTF8String", const char *)                                                  \
    X(description, NSError, "localizedDescription", id)                                            \
    X(process_info, NSProcessInfo, "processInfo", id)                                              \
    X(is_at_least, NSProcessInfo, "isOperatingSystemAtLeastVersion:", BOOL,                        \
      NSOperatingSystemVersion)                                                                    \
    X(has_unified_memory, MTLDevice, "hasUnifiedMemory", BOOL)                                     \
    X(registry_id, MTLDevice, "registryID", uint64_t)                                              \
    X(max_buffer_length, MTLDevice, "maxBufferLength", NSUInteger)                                 \
    X(working_set, MTLDevice, "recommendedMaxWorkingSetSize", uint64_t)                            \
    X(new_queue, MTLDevice, "newCommandQueue", id)                                                 \
    X(new_buffer, MTLDevice, "newBufferWithLength:options:", id, NSUInteger, NSUInteger)           \
    X(new_library, MTLDevice, "newLibraryWithSource:options:error:", id, id, id, id *)             \
    X(new_pipeline, MTLDevice, "newComputePipelineStateWithFunction:error:", id, id, id *)         \
    X(set_language, MTLCompileOptions, "setLanguageVersion:", void, NSUInteger)                    \
    X(set_fast_math, MTLCompileOptions, "setFastMathEnabled:", void, BOOL)                         \
    X(set_math_mode, MTLCompileOptions, "setMathMode:", void, NSInteger)                           \
    X(set_math_functions, MTLCompileOptions, "setMathFloatingPointFunctions:", void, NSInteger)    \
    X(new_function, MTLLibrary, "newFunctionWithName:", id, id)                                    \
    X(simd_width, MTLComputePipelineState, "threadExecutionWidth", NSUInteger)                     \
    X(most_threads, MTLComputePipelineState, "maxTotalThreadsPerThreadgroup", NSUInteger)          \
    X(device, MTLResource, "device", id)                                                           \
    X(storage_mode, MTLResource, "storageMode", NSUInteger)                                        \
    X(contents, MTLBuffer, "contents", void *)                                                     \
    X(length, MTLBuffer, "length", NSUInteger)                                                     \
    X(command_buffer, MTLCommandQueue, "commandBuffer", id)                                        \
    X(encoder, MTLCommandBuffer, "computeCommandEncoderWithDispatchType:", id, NSUInteger)         \
    X(commit, MTLCommandBuffer, "commit", void)                                                    \
    X(wait, MTLCommandBuffer, "waitUntilCompleted", void)                                          \
    X(status, MTLCommandBuffer, "status", NSUInteger)                                              \
    X(error, MTLCommandBuffer, "error", id)                                                        \
    X(set_pipeline, MTLComputeCommandEncoder, "setComputePipelineState:", void, id)                \
    X(set_bytes, MTLComputeCommandEncoder, "setBytes:length:atIndex:", void, const void *,         \
      NSUInteger, NSUInteger)                                                                      \
    X(set_buffer, MTLComputeCommandEncoder, "setBuffer:offset:atIndex:", void, id, NSUInteger,     \
      NSUInteger)                                                                                  \
    X(dispatch, MTLComputeCommandEncoder, "dispatchThreadgroups:threadsPerThreadgroup:", void,     \
      MTLSize, MTLSize)                                                                            \
    X(end_encoding, MTLCommandEncoder, "endEncoding", void)

#endif
