#include "capi/state/keys.h"

#include <float.h>
#include <string.h>

#include "capi/rules/rules.h"

rt_status rt_refuse_state_key(const char *text) {
    return RT_REFUSE("this optimizer has no state '%.200s'", text);
}

/* The index of the tensor with this name, or `count` if there is none. */
static uint64_t find_tensor(const rt_adam *optimizer, const char *name, uint64_t likely) {
    for (uint64_t i = likely; i < likely + 2 && i < optimizer->count; i++)
        if (strcmp(name, optimizer->names[i]) == 0)
            return i;
    const rt_named_tensor *found = bsearch(&(rt_named_tensor){name, 0}, optimizer->by_name,
                                           optimizer->count, sizeof *found, rt_compare_names);
    return found ? found->index : optimizer->count;
}

rt_status rt_parse_state_key(const rt_adam *optimizer, const char *text, uint64_t likely,
                             rt_state_key *key) {
    RT_REQUIRE(text);
    const size_t length = strcspn(text, ".");
    *key = (rt_state_key){optimizer->count, RT_STEP_FIELD};
    if (strcmp(text, "step") == 0)
        return RT_OK;
    if (strcmp(text, "mode") == 0 && rt_has_modes(optimizer->settings.rule)) {
        key->field = RT_MODE_FIELD;
        return RT_OK;
    }
    if (text[length] == '.')
        key->tensor = find_tensor(optimizer, text + length + 1, likely);
    for (key->field = 0; key->tensor < optimizer->count && key->field < RT_FIELD_COUNT;
         key->field++) {
        const char *name = rt_field_name(optimizer->settings.rule, key->field);
        if (name && key->field != RT_MODE_FIELD && strlen(name) == length &&
            memcmp(name, text, length) == 0)
            return RT_OK;
    }
    return rt_refuse_state_key(text);
}

void *rt_number_of(rt_adam *optimizer, rt_state_key key) {
    if (key.tensor == optimizer->count)
        return key.field == RT_MODE_FIELD ? &optimizer->is_evaluating : &optimizer->step_count;
    rt_tensor *tensor = &optimizer->tensors[key.tensor];
    if (key.field == RT_STEP_FIELD)
        return &tensor->step_count;
    return &tensor->running.of[key.field - RT_RUNNING_FIELD];
}

rt_status rt_check_number(const char *text, rt_state_key key, const rt_array *array) {
    int64_t count = -1;
    double number = -1;
    if (array->data && array->size == 1 && array->dtype == RT_INT64)
        memcpy(&count, array->data, sizeof count);
    if (array->data && array->size == 1 && array->dtype == RT_FLOAT64)
        memcpy(&number, array->data, sizeof number);
    if (key.field >= RT_RUNNING_FIELD && !(number >= 0 && number <= DBL_MAX))
        return RT_REFUSE("the state's '%.200s' must be one finite float64 of at least 0", text);
    if (key.field == RT_MODE_FIELD && count != RT_MODE_TRAIN && count != RT_MODE_EVAL)
        return RT_REFUSE("the state's 'mode' must be one int64: 0 to train or 1 to evaluate");
    if (key.field == RT_STEP_FIELD && count < 0)
        return RT_REFUSE("the state's '%.200s' must be one int64 of at least 0", text);
    return RT_OK;
}

rt_array rt_state_shape(const rt_adam *optimizer, rt_state_key key) {
    if (rt_is_number_field(key.field))
        return (rt_array){NULL, 1, key.field >= RT_RUNNING_FIELD ? RT_FLOAT64 : RT_INT64};
    const rt_piece whole = {.size = optimizer->values[key.tensor].size};
    return rt_field_of(optimizer, key.tensor, &whole, key.field);
}

rt_status rt_check_slot_numbers(rt_adam *optimizer, rt_queue *queue, const rt_array *slots) {
    const uint64_t count = optimizer->count * RT_SLOT_LIMIT;
    for (uint64_t row = 0; row < count; row++) {
        const bool is_square = rt_is_square(optimizer->settings.rule, (int)(row % RT_SLOT_LIMIT));
        rt_queue_push_measurement(queue, &slots[row],
                                  is_square ? RT_MEASURE_NONNEGATIVE : RT_MEASURE_LARGEST, row);
    }
    RT_TRY(rt_queue_measure(queue, optimizer->extents, count));
    for (uint64_t row = 0; row < count; row++) {
        const rt_state_key key = {row / RT_SLOT_LIMIT, (int)(row % RT_SLOT_LIMIT)};
        const bool is_wide =
            rt_field_type(rt_layout_of(optimizer, key.tensor), key.field) == RT_FLOAT64;
        const rt_dtype range = is_wide ? RT_FLOAT64 : RT_FLOAT32;
        if (optimizer->extents[row].largest < rt_overflow_threshold(range))
            continue;
        const rt_label label = rt_state_label(optimizer, key);
        if (rt_is_block_type(slots[row].dtype))
            return RT_REFUSE("%s has a scale beyond float32's range", rt_describe(label).text);
        return rt_fail_at_bad_element(queue, &slots[row], range,
                                      rt_is_square(optimizer->settings.rule, key.field), label,
                                      RT_ERROR_INVALID_ARGUMENT);
    }
    return RT_OK;
}
