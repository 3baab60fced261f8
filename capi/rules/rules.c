#include "capi/rules/rules.h"

#include <string.h>

#include "capi/error.h"

rt_status rt_definition_of(rt_rule rule, const rt_rule_definition **definition) {
    if (rule < 0 || rule >= rt_rules.count)
        return RT_REFUSE("%" PRId32 " is not a rule", rule);
    *definition = &rt_rules.of[rule];
    return RT_OK;
}

int rt_option_named(const rt_rule_definition *rule, const char *name) {
    for (int option = 0; option < rule->option_count; option++)
        if (strcmp(name, rule->options[option].name) == 0)
            return option;
    return RT_NO_OPTION;
}

unsigned rt_needed_slots(const rt_rule_definition *rule, const double *options) {
    unsigned uses = options[RT_EMA_DECAY] != 0 ? RT_KEEPS_AVERAGE : 0;
    for (int slot = 0; slot < rule->slot_count; slot++) {
        const int enabled_by = rule->slots[slot].enabled_by;
        const bool is_factor = rule->slots[slot].averaged_axis != 0;
        if (!is_factor && (enabled_by == RT_NO_OPTION || options[enabled_by] != 0))
            uses |= RT_USES_SLOT_0 << slot;
    }
    return uses;
}

rt_status rt_check_can_be_captured(const rt_rule_definition *rule) {
    if (rule->takes_direction || rule->reduces)
        return RT_REFUSE("%s cannot be capturable: only rules that work element by element can",
                         rule->name);
    return RT_OK;
}
