/* Setting, for a resumed run, what is neither state nor the guard. */
#include <stdlib.h>

#include "capi/optimizer/optimizer.h"
#include "capi/structs.h"

static const char *first_fixed_difference(const rt_settings *old, const rt_settings *next) {
    return next->rule != old->rule                         ? "rule"
           : next->on_nonfinite != old->on_nonfinite       ? "on_nonfinite"
           : next->validation != old->validation           ? "validation"
           : next->state_storage != old->state_storage     ? "state_storage"
           : next->state_precision != old->state_precision ? "state_precision"
           : next->page_size != old->page_size             ? "page_size"
           : next->group_count != old->group_count         ? "group_count"
                                                           : NULL;
}

static rt_status keep_slots(const rt_settings *old, rt_settings *next) {
    for (uint64_t i = 0; i < old->group_count; i++) {
        const unsigned missing = next->groups[i].slots & ~old->groups[i].slots;
        if (missing) {
            const int field = __builtin_ctz(rt_fields_for((rt_layout){.rule = old->rule}, missing));
            return RT_REFUSE("the options need the state slot %s, which group %" PRIu64
                             " was made without",
                             rt_field_name(old->rule, field), i);
        }
        next->groups[i].slots = old->groups[i].slots;
    }
    return RT_OK;
}

static rt_status read_replacement(const rt_settings *old, const rt_adam_options *options,
                                  rt_settings *next) {
    RT_REQUIRE(options);
    rt_adam_options known;
    RT_TRY(rt_read_struct("rt_adam_options", options, RT_SIZE_THROUGH(rt_adam_options, reserved),
                          &known, sizeof known));
    known.capturable = old->is_capturable;
    RT_TRY(rt_read_settings(&known, next));
    const char *difference = first_fixed_difference(old, next);
    if (difference)
        return RT_REFUSE("an optimizer's %s cannot be changed", difference);
    return keep_slots(old, next);
}

static rt_status replace_options(rt_adam *optimizer, const rt_adam_options *options) {
    rt_settings next = {0};
    const rt_status status = read_replacement(&optimizer->settings, options, &next);
    free(status == RT_OK ? optimizer->settings.groups : next.groups);
    if (status == RT_OK)
        optimizer->settings = next;
    return status;
}

rt_status rt_adam_replace_options(rt_adam *optimizer, const rt_adam_options *options) {
    RT_RETURN_CHANGING(optimizer, replace_options(optimizer, options));
}

static rt_status set_skipped_step_count(rt_adam *optimizer, int64_t count) {
    /* The upper limit leaves the count more room than any run can use. */
    if (count < 0 || count > INT64_MAX / 2)
        return RT_REFUSE("the count of skipped steps is %" PRId64 "; it must be in [0, 2^62)",
                         count);
    optimizer->skipped_step_count = count;
    return RT_OK;
}

rt_status rt_adam_set_skipped_step_count(rt_adam *optimizer, int64_t count) {
    RT_RETURN_STEPPING(optimizer, set_skipped_step_count(optimizer, count));
}
