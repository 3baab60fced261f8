#include "capi/state_keys.h"

#include <string.h>

static bool may_have_slot(const rt_adam *optimizer, uint64_t tensor, int slot) {
    const rt_group *group = &optimizer->settings.groups[optimizer->tensors[tensor].group];
    return group->slots & RT_USES_SLOT_0 << slot;
}

bool rt_has_slot(const rt_adam *optimizer, uint64_t tensor, int slot) {
    if (optimizer->settings.state_storage == RT_STATE_BOUND)
        return optimizer->storage.pieces[tensor].slots[slot] != NULL;
    return may_have_slot(optimizer, tensor, slot);
}

const char *rt_field_name(const rt_adam *optimizer, int field) {
    return field == RT_STEP_FIELD ? "step" : optimizer->settings.rule->slots[field].name;
}

rt_status rt_parse_state_key(const rt_adam *optimizer, const char *text, bool binding,
                             rt_state_key *key) {
    RT_REQUIRE(text);
    const size_t length = strcspn(text, ".");
    *key = (rt_state_key){optimizer->count, RT_STEP_FIELD};
    if (strcmp(text, "step") == 0)
        return RT_OK;
    if (text[length] == '.')
        key->tensor = rt_find_tensor(optimizer, text + length + 1);
    for (key->field = 0; key->tensor < optimizer->count && key->field < RT_FIELD_COUNT;
         key->field++) {
        if (key->field != RT_STEP_FIELD &&
            !(binding ? may_have_slot : rt_has_slot)(optimizer, key->tensor, key->field))
            continue;
        const char *name = rt_field_name(optimizer, key->field);
        if (strlen(name) == length && memcmp(name, text, length) == 0)
            return RT_OK;
    }
    return RT_REFUSE("this optimizer has no state '%.200s'", text);
}

rt_status rt_read_count(const char *text, const rt_array *array, int64_t *count) {
    *count = -1;
    if (array->data && array->dtype == RT_INT64 && array->size == 1)
        memcpy(count, array->data, sizeof *count);
    if (*count < 0)
        return RT_REFUSE("the state's '%.200s' must be one int64 of at least 0", text);
    return RT_OK;
}

rt_array rt_state_shape(const rt_adam *optimizer, rt_state_key key) {
    if (key.field == RT_STEP_FIELD)
        return (rt_array){NULL, 1, RT_INT64};
    return (rt_array){NULL, optimizer->values[key.tensor].size,
                      optimizer->values[key.tensor].dtype};
}
