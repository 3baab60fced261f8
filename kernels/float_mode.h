/* The thread's floating-point mode. Callers may run with any rounding, traps or flushing, so
 * arithmetic is bracketed by rt_float_mode_enter and rt_float_mode_leave. */
#ifndef RT_FLOAT_MODE_H
#define RT_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)
typedef uint32_t rt_float_mode;
enum { RT_FLOAT_MODE_IEEE = 0x1f80, RT_FLOAT_MODE_FLUSH = 0x9fc0 };
#define RT_READ_FLOAT_MODE(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode) : : "memory")
#define RT_WRITE_FLOAT_MODE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")
#elif defined(__aarch64__)
typedef uint64_t rt_float_mode; /* FPCR, and in the upper half the exception flags of FPSR */
enum { RT_FLOAT_MODE_IEEE = 0, RT_FLOAT_MODE_FLUSH = 1 << 24 };
#define RT_READ_FLOAT_MODE(mode)                                                                   \
    __asm__ volatile("mrs %0, fpcr\n mrs x9, fpsr\n orr %0, %0, x9, lsl #32"                       \
                     : "=r"(mode)                                                                  \
                     :                                                                             \
                     : "x9", "memory")
#define RT_WRITE_FLOAT_MODE(mode)                                                                  \
    __asm__ volatile("msr fpcr, %0\n msr fpsr, %1"                                                 \
                     :                                                                             \
                     : "r"((mode) & UINT32_MAX), "r"((mode) >> 32)                                 \
                     : "memory")
#else
#error "librift runs on x86-64 and AArch64"
#endif

/* Rounds to nearest without traps. Flushing subnormals keeps them from slowing a loop down. */
static inline void rt_float_mode_set(bool flush) {
    const rt_float_mode mode = flush ? RT_FLOAT_MODE_FLUSH : RT_FLOAT_MODE_IEEE;
    RT_WRITE_FLOAT_MODE(mode);
}

static inline rt_float_mode rt_float_mode_enter(void) {
    rt_float_mode callers;
    RT_READ_FLOAT_MODE(callers);
    rt_float_mode_set(false);
    return callers;
}

static inline void rt_float_mode_leave(rt_float_mode callers) { RT_WRITE_FLOAT_MODE(callers); }

#endif
