#include "capi/error.h"

#include <fenv.h>
#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[1024];

/* In a library that is loaded at run time, glibc allocates a thread's variables at their first use,
 * and ends the process if it cannot. For the loading thread, that use is here and not in a step. */
__attribute__((constructor)) static void claim_thread_variables(void) {
    *(volatile char *)message = 0;
}

void rt_set_error(const char *format, ...) {
    /* printf rounds digits by the x87's mode, which rt_float_mode_enter leaves alone. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fesetenv(&callers);
}

const char *rt_last_error(void) { return message; }

const char *rt_status_string(rt_status status) {
    switch (status) {
    case RT_OK: return "success";
    case RT_ERROR_INVALID_ARGUMENT: return "invalid argument";
    case RT_ERROR_NONFINITE: return "non-finite input";
    case RT_ERROR_OVERFLOW: return "overflow";
    case RT_ERROR_OUT_OF_MEMORY: return "out of memory";
    case RT_ERROR_BACKEND_UNAVAILABLE: return "backend unavailable";
    case RT_ERROR_DEVICE: return "device failure";
    case RT_ERROR_ELSEWHERE: return "another participant failed";
    case RT_ERROR_PRODUCT: return "a matrix product failed";
    default: return "unknown status";
    }
}
