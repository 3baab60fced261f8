/* The options and the saved form of the guard against spikes, and of the limit on skipped steps. */
#ifndef RT_GUARD_H
#define RT_GUARD_H

#include "kernels/step/guard.h"

#define RT_DEFAULT_SPIKE_FACTOR 20
#define RT_DEFAULT_MAX_CONSECUTIVE_SKIPS 50

/* Checks the caller's two fields, of which a zero stands for the default. */
rt_status rt_read_guard_options(const rt_adam_options *options, rt_guard_options *guard_options);

bool rt_is_guard_option(const char *name);

/* These two take only a name for which rt_is_guard_option holds. */
double rt_get_guard_option(const rt_guard_options *options, const char *name);
rt_status rt_set_guard_option(rt_guard_options *options, const char *name, double value);

/* Copy to and from a caller's struct, which is checked. */
rt_status rt_get_guard(const rt_guard *ours, rt_guard *guard);
rt_status rt_set_guard(rt_guard *ours, const rt_guard *guard);

#endif
