/* Objective-C without its compiler. We own what a message named alloc, new or retain gives. All
 * else lasts until the autorelease pool is drained, and a caller's thread may have no pool, so each
 * function that is called from outside makes its own. */
#include "kernels/metal/apple.h"

#include <dlfcn.h>
#include <stdio.h>

#include "kernels/metal/messages.h"

enum { THREADS = RT_SIMD_GROUPS * RT_SIMD_WIDTH };
_Static_assert(sizeof(rt_metal_arguments) < 4096, "too long for setBytes");

static void (*send_message)(void);
static id (*class_named)(const char *);

#define DECLARE(name, Class, selector, Result, ...)                                                \
    typedef Result (*name##_method)(id, SEL, ##__VA_ARGS__);                                       \
    static SEL name##_selector;
RT_FOR_EACH_MESSAGE(DECLARE)

/* objc_msgSend has to be called with the method's own signature. Sent to nil, it gives 0. */
#define SEND(receiver, name, ...)                                                                  \
    ((name##_method)send_message)(receiver, name##_selector, ##__VA_ARGS__)

static id gpu, queue, pipelines[RT_KERNEL_COUNT];

static id new_object(const char *class_name) {
    return SEND(SEND(class_named(class_name), alloc), init);
}

static id new_pool(void) { return new_object("NSAutoreleasePool"); }

static rt_outcome drained(id pool, rt_outcome outcome) {
    SEND(pool, drain);
    return outcome;
}

static id string_of(const char *text) {
    return SEND(class_named("NSString"), string, text, NSUTF8StringEncoding);
}

static rt_outcome explained(rt_status status, const char *what, id error) {
    static _Thread_local char reason[RT_MOST_REASON_BYTES];
    const char *details = SEND(SEND(error, description), utf8);
    (void)snprintf(reason, sizeof reason, "%s%s%s", what, details ? ": " : "",
                   details ? details : "");
    return (rt_outcome){status, reason};
}

static rt_outcome unavailable(const char *reason) {
    return (rt_outcome){RT_ERROR_BACKEND_UNAVAILABLE, reason};
}

/* MTLCreateSystemDefaultDevice would find nothing in a program that has not loaded CoreGraphics. */
static rt_outcome choose_gpu(id (*copy_all_devices)(void)) {
    id process = SEND(class_named("NSProcessInfo"), process_info);
    if (!SEND(process, is_at_least, (NSOperatingSystemVersion){13, 0, 0}))
        return unavailable("it needs macOS 13 or later");
    id devices = copy_all_devices();
    for (NSUInteger i = 0; !gpu && i < SEND(devices, count); i++) {
        id device = SEND(devices, object_at, i);
        gpu = SEND(device, has_unified_memory) ? SEND(device, retain) : NULL;
    }
    SEND(devices, release);
    if (!gpu)
        return unavailable("there is no GPU that shares the CPU's memory");
    queue = SEND(gpu, new_queue);
    return queue ? RT_DONE : unavailable("the GPU gave no command queue");
}

static id new_compile_options(void) {
    id options = new_object("MTLCompileOptions");
    SEND(options, set_language, MTLLanguageVersion3_0);
    if (SEND(options, responds_to, set_math_mode_selector)) { /* from macOS 15 */
        SEND(options, set_math_mode, MTLMathModeSafe);
        SEND(options, set_math_functions, MTLMathFloatingPointFunctionsPrecise);
    } else {
        SEND(options, set_fast_math, 0);
    }
    return options;
}

static rt_outcome make_pipeline(id library, const char *name, id *pipeline) {
    id error = NULL;
    id function = SEND(library, new_function, string_of(name));
    *pipeline = function ? SEND(gpu, new_pipeline, function, &error) : NULL;
    SEND(function, release);
    if (!*pipeline)
        return explained(RT_ERROR_BACKEND_UNAVAILABLE, "a kernel could not be built", error);
    if (SEND(*pipeline, simd_width) != RT_SIMD_WIDTH || SEND(*pipeline, most_threads) < THREADS)
        return unavailable("it needs SIMD groups of 32 threads, and threadgroups of 256");
    return RT_DONE;
}

static rt_outcome compile(const char *shaders) {
    id error = NULL;
    id options = new_compile_options();
    id library = SEND(gpu, new_library, string_of(shaders), options, &error);
    SEND(options, release);
    if (!library) /* an error beside a library holds only warnings */
        return explained(RT_ERROR_BACKEND_UNAVAILABLE, "the shaders did not compile", error);
    rt_outcome outcome = make_pipeline(library, "measure", &pipelines[RT_KERNEL_MEASURE]);
    if (outcome.status == RT_OK)
        outcome = make_pipeline(library, "apply", &pipelines[RT_KERNEL_APPLY]);
    SEND(library, release);
    return outcome;
}

rt_outcome rt_apple_start(const char *shaders) {
    /* A handle also finds the symbols of what the library links: the Objective-C runtime here. */
    void *metal = dlopen("/System/Library/Frameworks/Metal.framework/Metal", RTLD_LAZY);
    if (!metal)
        return unavailable("this system has no Metal framework");
    id (*copy_all_devices)(void) = (id (*)(void))dlsym(metal, "MTLCopyAllDevices");
    SEL (*selector_named)(const char *) = (SEL (*)(const char *))dlsym(metal, "sel_registerName");
    class_named = (id (*)(const char *))dlsym(metal, "objc_getClass");
    send_message = (void (*)(void))dlsym(metal, "objc_msgSend");
    if (!copy_all_devices || !selector_named || !class_named || !send_message)
        return unavailable("the Metal framework lacks a function that it needs");
#define LOOK_UP(name, Class, selector, ...) name##_selector = selector_named(selector);
    RT_FOR_EACH_MESSAGE(LOOK_UP)

    id pool = new_pool();
    const rt_outcome chosen = choose_gpu(copy_all_devices);
    return drained(pool, chosen.status == RT_OK ? compile(shaders) : chosen);
}

static rt_outcome describe(id object, rt_buffer *buffer) {
    *buffer = (rt_buffer){object, SEND(object, contents), SEND(object, length)};
    return RT_DONE;
}

static rt_outcome new_buffer(uint64_t bytes, rt_buffer *buffer) {
    if (bytes > SEND(gpu, max_buffer_length))
        return (rt_outcome){RT_ERROR_OUT_OF_MEMORY,
                            "the state is larger than any one MTLBuffer can be; page it"};
    id object = SEND(gpu, new_buffer, bytes, MTLResourceStorageModeShared);
    return object ? describe(object, buffer) : RT_NO_MEMORY;
}

rt_outcome rt_apple_new_buffer(uint64_t bytes, rt_buffer *buffer) {
    id pool = new_pool();
    return drained(pool, new_buffer(bytes, buffer));
}

static rt_outcome retain_buffer(id object, rt_buffer *buffer) {
    if (!SEND(object, responds_to, contents_selector) ||
        !SEND(object, responds_to, storage_mode_selector))
        return (rt_outcome){RT_ERROR_INVALID_ARGUMENT, "the object is not an MTLBuffer"};
    if (SEND(object, storage_mode) != MTLStorageModeShared)
        return (rt_outcome){RT_ERROR_INVALID_ARGUMENT,
                            "the MTLBuffer's storage is private or managed; it must be shared, as "
                            "that of MLX and of torch 2.13 is"};
    if (SEND(SEND(object, device), registry_id) != SEND(gpu, registry_id))
        return (rt_outcome){RT_ERROR_INVALID_ARGUMENT, "the MTLBuffer belongs to another GPU"};
    return describe(SEND(object, retain), buffer);
}

rt_outcome rt_apple_retain_buffer(void *object, rt_buffer *buffer) {
    id pool = new_pool();
    return drained(pool, retain_buffer(object, buffer));
}

void rt_apple_release(void *object) {
    id pool = new_pool();
    SEND(object, release);
    SEND(pool, drain);
}

static void encode(id encoder, const rt_dispatch *work) {
    SEND(encoder, set_bytes, &work->arguments, sizeof work->arguments, 0);
    for (NSUInteger i = 0; i < RT_MOST_ARRAYS && work->arrays[i].buffer; i++)
        SEND(encoder, set_buffer, work->arrays[i].buffer, work->arrays[i].offset, 1 + i);
    const MTLSize groups = {rt_divide_up(work->simd_groups, RT_SIMD_GROUPS), 1, 1};
    SEND(encoder, dispatch, groups, (MTLSize){THREADS, 1, 1});
}

static rt_outcome run(rt_kernel kernel, const rt_dispatch *dispatches, uint64_t count) {
    id commands = SEND(queue, command_buffer);
    id encoder = SEND(commands, encoder, MTLDispatchTypeConcurrent);
    if (!encoder)
        return (rt_outcome){RT_ERROR_DEVICE, "the GPU gave no command buffer or encoder"};
    SEND(encoder, set_pipeline, pipelines[kernel]);
    for (uint64_t i = 0; i < count; i++)
        encode(encoder, &dispatches[i]);
    SEND(encoder, end_encoding);
    SEND(commands, commit);
    SEND(commands, wait);
    if (SEND(commands, status) == MTLCommandBufferStatusCompleted)
        return RT_DONE;
    return explained(kernel == RT_KERNEL_APPLY ? RT_ERROR_TORN : RT_ERROR_DEVICE,
                     "a command buffer failed", SEND(commands, error));
}

/* macOS aborts a command buffer whose arrays cannot all be resident, or that holds the GPU for too
 * long. Either would tear an update, so each touches at most half of the GPU's working set. */
static uint64_t count_that_fit(const rt_dispatch *dispatches, uint64_t count) {
    const uint64_t room = SEND(gpu, working_set) / 2 / (RT_OPERAND_COUNT * sizeof(float));
    uint64_t taken = 1, elements = dispatches[0].arguments.size;
    while (taken < count && (elements += dispatches[taken].arguments.size) <= room)
        taken++;
    return taken;
}

rt_outcome rt_apple_run(rt_kernel kernel, const rt_dispatch *dispatches, uint64_t count) {
    for (uint64_t done = 0; done < count;) {
        id pool = new_pool();
        const uint64_t taken = count_that_fit(dispatches + done, count - done);
        const rt_outcome outcome = drained(pool, run(kernel, dispatches + done, taken));
        if (outcome.status != RT_OK) {
            const bool has_written = kernel == RT_KERNEL_APPLY && done > 0;
            return has_written ? (rt_outcome){RT_ERROR_TORN, outcome.reason} : outcome;
        }
        done += taken;
    }
    return RT_DONE;
}
