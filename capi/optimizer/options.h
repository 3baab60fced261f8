/* Options by name, their ranges, and the groups that override them. */
#ifndef RT_OPTIONS_H
#define RT_OPTIONS_H

#include "capi/optimizer/guard.h"
#include "capi/rules/rules.h"

typedef struct rt_group {
    double options[RT_OPTION_LIMIT];
    uint32_t overridden; /* a bit per option */
    unsigned slots;      /* the RT_USES_SLOT bits that its parameters have state for */
} rt_group;

typedef struct rt_settings {
    const rt_rule_definition *rule;
    rt_on_nonfinite on_nonfinite;
    rt_validation validation;
    rt_state_storage state_storage;
    rt_state_precision state_precision;
    uint64_t page_size, seed;
    bool is_capturable;
    double options[RT_OPTION_LIMIT]; /* the optimizer's own */
    rt_guard_options guard;
    rt_group *groups;
    uint64_t group_count;
} rt_settings;

/* Checks the caller's options. The caller frees `settings->groups`, also after a failure. */
rt_status rt_read_settings(const rt_adam_options *options, rt_settings *settings);

rt_status rt_get_option(const rt_settings *settings, int64_t group, const char *name,
                        double *value);
rt_status rt_set_option(rt_settings *settings, int64_t group, const char *name, double value);

/* Infinite if the options leave no guard against spikes. */
static inline double rt_spike_factor(const rt_settings *settings) {
    const bool is_guarded = settings->validation != RT_VALIDATION_NONE &&
                            isinf(settings->options[RT_MAXIMUM_GRADIENT_NORM]);
    return is_guarded ? settings->guard.spike_factor : INFINITY;
}

/* How many steps in a row may be skipped. */
static inline double rt_most_skips(const rt_settings *settings) {
    return settings->on_nonfinite == RT_ON_NONFINITE_SKIP ? settings->guard.max_consecutive_skips
                                                          : 0;
}

/* Whether a value that is not finite fails the step. Coupled decay would carry it into the state,
 * and a sum over its tensor into the other values. */
static inline bool rt_checks_values(const rt_settings *settings, double weight_decay) {
    return settings->validation == RT_VALIDATION_FULL || settings->rule->reduces ||
           (!settings->rule->decouples_decay && weight_decay != 0);
}

#endif
