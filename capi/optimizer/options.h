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

#endif
