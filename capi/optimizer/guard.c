#include "capi/optimizer/guard.h"

#include <math.h>
#include <string.h>

#include "capi/error.h"
#include "capi/structs.h"

static bool is_spike_factor(const char *name) { return strcmp(name, "spike_factor") == 0; }

bool rt_is_guard_option(const char *name) {
    return name && (is_spike_factor(name) || strcmp(name, "max_consecutive_skips") == 0);
}

double rt_get_guard_option(const rt_guard_options *options, const char *name) {
    return is_spike_factor(name) ? options->spike_factor : options->max_consecutive_skips;
}

rt_status rt_set_guard_option(rt_guard_options *options, const char *name, double value) {
    if (is_spike_factor(name)) {
        if (!(value > 1))
            return RT_REFUSE("spike_factor is %.15g; it must be above 1", value);
        options->spike_factor = value;
    } else {
        if (!(value >= 1 && value == floor(value)))
            return RT_REFUSE(
                "max_consecutive_skips is %.15g; it must be a whole number, at least 1", value);
        options->max_consecutive_skips = value;
    }
    return RT_OK;
}

rt_status rt_read_guard_options(const rt_adam_options *options, rt_guard_options *guard_options) {
    *guard_options = (rt_guard_options){RT_DEFAULT_SPIKE_FACTOR, RT_DEFAULT_MAX_CONSECUTIVE_SKIPS};
    if (options->spike_factor != 0)
        RT_TRY(rt_set_guard_option(guard_options, "spike_factor", options->spike_factor));
    if (options->max_consecutive_skips != 0)
        RT_TRY(rt_set_guard_option(guard_options, "max_consecutive_skips",
                                   options->max_consecutive_skips));
    return RT_OK;
}

#define LEAST_GUARD_SIZE RT_SIZE_THROUGH(rt_guard, consecutive_skips)

rt_status rt_get_guard(const rt_guard *ours, rt_guard *guard) {
    RT_REQUIRE(guard);
    RT_TRY(rt_check_struct_size("rt_guard", guard->struct_size, LEAST_GUARD_SIZE));
    rt_write_struct(guard, ours, sizeof *guard);
    return RT_OK;
}

static rt_status check_count(const char *name, int64_t count) {
    if (count < 0)
        return RT_REFUSE("the guard's %s is %" PRId64 "; it must be at least 0", name, count);
    return RT_OK;
}

rt_status rt_set_guard(rt_guard *ours, const rt_guard *guard) {
    RT_REQUIRE(guard);
    rt_guard known;
    RT_TRY(rt_read_struct("rt_guard", guard, LEAST_GUARD_SIZE, &known, sizeof known));
    RT_TRY(check_count("measured_steps", known.measured_steps));
    RT_TRY(check_count("spike_count", known.spike_count));
    RT_TRY(check_count("consecutive_skips", known.consecutive_skips));
    /* A reference of 0 would scale every step to nothing, and never grow by doubling. */
    const bool is_in_range = known.measured_steps > 0 ? known.reference > 0 : known.reference >= 0;
    if (!is_in_range || !isfinite(known.reference))
        return RT_REFUSE("the guard's reference is %.15g; it must be finite and above 0, or 0 "
                         "while measured_steps is",
                         known.reference);
    *ours = known;
    return RT_OK;
}
