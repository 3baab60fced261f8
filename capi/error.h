#ifndef RT_ERROR_H
#define RT_ERROR_H

#include <inttypes.h>

#include "capi/rift.h"

/* Room for a few sentences with three names of 200 bytes. */
typedef struct rt_explanation {
    char text[1024];
} rt_explanation;

__attribute__((cold, format(printf, 1, 2))) void rt_set_error(const char *format, ...);

/* Sets the thread's message and yields the status. Print users' text with %.200s. */
#define RT_FAIL(status, ...) (rt_set_error(__VA_ARGS__), (status))
#define RT_REFUSE(...) RT_FAIL(RT_ERROR_INVALID_ARGUMENT, __VA_ARGS__)
#define RT_OUT_OF_MEMORY() RT_FAIL(RT_ERROR_OUT_OF_MEMORY, "out of memory")

#define RT_TRY(call)                                                                               \
    do {                                                                                           \
        const rt_status tried = (call);                                                            \
        if (tried != RT_OK)                                                                        \
            return tried;                                                                          \
    } while (0)

#define RT_REQUIRE(pointer) RT_TRY((pointer) ? RT_OK : RT_REFUSE("%s is null", #pointer))

#endif
