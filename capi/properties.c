/* Reading and setting an optimizer's properties. */
#include <math.h>

#include "capi/optimizer/optimizer.h"
#include "capi/state/start.h"
#include "capi/state/storage.h"

#define RETURN_PROPERTY(result, expression)                                                        \
    RT_REQUIRE(result);                                                                            \
    RT_RETURN_IN_TURN(optimizer, (*(result) = (expression), RT_OK))

#define RETURN_SETTING(result, expression)                                                         \
    RT_REQUIRE(result);                                                                            \
    RT_RETURN_AT_ONCE(optimizer, (*(result) = (expression), RT_OK))

rt_status rt_adam_backend(rt_adam *optimizer, rt_backend *backend) {
    RETURN_SETTING(backend, optimizer->queue.device.backend);
}

rt_status rt_adam_parameter_count(rt_adam *optimizer, uint64_t *count) {
    RETURN_SETTING(count, optimizer->count);
}

rt_status rt_adam_step_count(rt_adam *optimizer, int64_t *count) {
    RETURN_PROPERTY(count, optimizer->step_count);
}

static rt_status copy_step_counts(const rt_adam *optimizer, int64_t *counts, uint64_t count) {
    RT_REQUIRE(counts);
    RT_TRY(rt_check_room_for_each(optimizer, count, "counts"));
    for (uint64_t i = 0; i < count; i++)
        counts[i] = optimizer->tensors[i].step_count;
    return RT_OK;
}

rt_status rt_adam_step_counts(rt_adam *optimizer, int64_t *counts, uint64_t count) {
    RT_RETURN_IN_TURN(optimizer, copy_step_counts(optimizer, counts, count));
}

rt_status rt_adam_skipped_step_count(rt_adam *optimizer, int64_t *count) {
    RETURN_PROPERTY(count, optimizer->skipped_step_count);
}

rt_status rt_adam_slow_step_count(rt_adam *optimizer, int64_t *count) {
    RETURN_PROPERTY(count, optimizer->slow_step_count);
}

rt_status rt_adam_state_storage(rt_adam *optimizer, rt_state_storage *storage) {
    RETURN_SETTING(storage, optimizer->settings.state_storage);
}

rt_status rt_adam_state_page_size(rt_adam *optimizer, uint64_t *elements) {
    RETURN_SETTING(elements, optimizer->settings.page_size);
}

rt_status rt_adam_state_page_count(rt_adam *optimizer, uint64_t *count) {
    RETURN_SETTING(count, optimizer->storage.page_count);
}

rt_status rt_adam_state_payload_bytes(rt_adam *optimizer, uint64_t *bytes) {
    RETURN_SETTING(bytes, rt_storage_payload_bytes(optimizer));
}

static rt_status beta_power(const rt_adam *optimizer, const char *name, double *power) {
    RT_TRY(rt_get_option(&optimizer->settings, RT_ALL_GROUPS, name, power));
    *power = pow(*power, (double)optimizer->step_count);
    return RT_OK;
}

static rt_status beta_powers(const rt_adam *optimizer, double *beta1_power, double *beta2_power) {
    RT_REQUIRE(beta1_power);
    RT_REQUIRE(beta2_power);
    RT_TRY(beta_power(optimizer, "beta1", beta1_power));
    return beta_power(optimizer, "beta2", beta2_power);
}

rt_status rt_adam_beta_powers(rt_adam *optimizer, double *beta1_power, double *beta2_power) {
    RT_RETURN_IN_TURN(optimizer, beta_powers(optimizer, beta1_power, beta2_power));
}

rt_status rt_adam_get_option(rt_adam *optimizer, int64_t group, const char *option, double *value) {
    RT_RETURN_AT_ONCE(optimizer, rt_get_option(&optimizer->settings, group, option, value));
}

/* An option that gives a slot its first value needs the step counts, and so waits for them. */
static rt_status set_start_option(rt_adam *optimizer, int64_t group, const char *name,
                                  double value) {
    RT_TRY(rt_before_reading(optimizer));
    RT_TRY(rt_set_option(&optimizer->settings, group, name, value));
    RT_TRY(rt_start_slots(optimizer));
    return rt_after_writing(optimizer);
}

rt_status rt_adam_set_option(rt_adam *optimizer, int64_t group, const char *option, double value) {
    RT_RETURN_TELLING(optimizer, RT_NEW_OPTIONS,
                      option && rt_is_start_option(optimizer->settings.rule, option)
                          ? set_start_option(optimizer, group, option, value)
                          : rt_set_option(&optimizer->settings, group, option, value));
}

rt_status rt_adam_get_guard(rt_adam *optimizer, rt_guard *guard) {
    RT_RETURN_IN_TURN(optimizer, rt_get_guard(&optimizer->guard, guard));
}

rt_status rt_adam_set_guard(rt_adam *optimizer, const rt_guard *guard) {
    RT_RETURN_CHANGING(optimizer, rt_set_guard(&optimizer->guard, guard));
}

static rt_status set_stream(rt_queue *queue, void *stream) {
    rt_queue_set_stream(queue, stream);
    return RT_OK;
}

rt_status rt_adam_set_stream(rt_adam *optimizer, void *stream) {
    RT_RETURN_AT_ONCE(optimizer, set_stream(&optimizer->queue, stream));
}

rt_status rt_adam_synchronize(rt_adam *optimizer) {
    RT_RETURN_AT_ONCE(optimizer, rt_queue_synchronize(&optimizer->queue));
}
