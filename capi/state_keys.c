#include "capi/state_keys.h"

#include <string.h>

bool rt_has_slot(const rt_adam *optimizer, uint64_t tensor, int slot) {
    const rt_group *group = &optimizer->settings.groups[optimizer->tensors[tensor].group];
    return group->slots & RT_USES_SLOT_0 << slot;
}

const char *rt_field_name(const rt_adam *optimizer, int field) {
    return field == RT_STEP_FIELD ? "step" : optimizer->settings.rule->slots[field].name;
}

rt_status rt_parse_state_key(const rt_adam *optimizer, const char *text, rt_state_key *key) {
    RT_REQUIRE(text);
    const size_t length = strcspn(text, ".");
    *key = (rt_state_key){optimizer->count, RT_STEP_FIELD};
    if (strcmp(text, "step") == 0)
        return RT_OK;
    if (text[length] == '.')
        key->tensor = rt_find_tensor(optimizer, text + length + 1);
    for (key->field = 0; key->tensor < optimizer->count && key->field < RT_FIELD_COUNT;
         key->field++) {
        if (key->field != RT_STEP_FIELD && !rt_has_slot(optimizer, key->tensor, key->field))
            continue;
        const char *name = rt_field_name(optimizer, key->field);
        if (strlen(name) == length && memcmp(name, text, length) == 0)
            return RT_OK;
    }
    return RT_REFUSE("this optimizer has no state '%.200s'", text);
}

rt_array rt_state_shape(const rt_adam *optimizer, rt_state_key key) {
    if (key.field == RT_STEP_FIELD)
        return (rt_array){NULL, 1, RT_INT64};
    return (rt_array){NULL, optimizer->values[key.tensor].size,
                      optimizer->values[key.tensor].dtype};
}
