/* The calls into Apple's runtime. All are safe on any thread, once rt_apple_start has succeeded. */
#ifndef RT_METAL_APPLE_H
#define RT_METAL_APPLE_H

#include "kernels/backend.h"
#include "kernels/metal/arguments.h"

#define RT_DONE ((rt_outcome){RT_OK, NULL})
#define RT_NO_MEMORY ((rt_outcome){RT_ERROR_OUT_OF_MEMORY, "out of memory"})

#define RT_ATTEMPT(call)                                                                           \
    do {                                                                                           \
        const rt_outcome attempted = (call);                                                       \
        if (attempted.status != RT_OK)                                                             \
            return attempted;                                                                      \
    } while (0)

enum { RT_MOST_REASON_BYTES = 640 };

/* A reference to an MTLBuffer whose memory the CPU shares. */
typedef struct rt_buffer {
    void *object;
    char *contents;
    uint64_t length;
} rt_buffer;

typedef struct rt_place {
    void *buffer; /* an MTLBuffer */
    uint64_t offset;
} rt_place;

typedef enum rt_kernel { RT_KERNEL_MEASURE, RT_KERNEL_APPLY, RT_KERNEL_COUNT } rt_kernel;

/* The elements of each operand, the extras of each, and then the average. */
enum { RT_AVERAGE_ARRAY = 2 * RT_OPERAND_COUNT, RT_MOST_ARRAYS };

typedef struct rt_dispatch {
    rt_metal_arguments arguments;
    rt_place arrays[RT_MOST_ARRAYS]; /* bound up to the first with no buffer */
    uint64_t simd_groups;
} rt_dispatch;

/* Loads Metal, picks the GPU and compiles the shaders, for as long as the process lives. */
rt_outcome rt_apple_start(const char *shaders);

/* Each of these two gives a reference, to be released. A new buffer is zeroed. */
rt_outcome rt_apple_new_buffer(uint64_t bytes, rt_buffer *buffer);
rt_outcome rt_apple_retain_buffer(void *object, rt_buffer *buffer);
void rt_apple_release(void *object);

/* Runs the dispatches, in any order, and waits for them. */
rt_outcome rt_apple_run(rt_kernel kernel, const rt_dispatch *dispatches, uint64_t count);

#endif
