#include "capi/rules/rules.h"

#include <stddef.h>

#include "capi/step/proof.h"

static const rt_rule_row *const rules[] = {
    [RT_RULE_ADAM] = &rt_adam_rule,
    [RT_RULE_ADAMW] = &rt_adamw_rule,
    [RT_RULE_SGD] = &rt_sgd_rule,
    [RT_RULE_RMSPROP] = &rt_rmsprop_rule,
};

const rt_rule_row *rt_find_rule(rt_rule rule) {
    return rule >= 0 && (size_t)rule < sizeof rules / sizeof *rules ? rules[rule] : NULL;
}

unsigned rt_needed_slots(const rt_rule_row *rule, const double *options) {
    unsigned uses = 0;
    for (int slot = 0; slot < RT_SLOT_LIMIT && rule->slots[slot].name; slot++)
        if (rule->slots[slot].needed_by == RT_ALWAYS || options[rule->slots[slot].needed_by] != 0)
            uses |= RT_USES_SLOT_0 << slot;
    return uses;
}

unsigned rt_all_slots(const rt_rule_row *rule) {
    unsigned uses = 0;
    for (int slot = 0; slot < RT_SLOT_LIMIT && rule->slots[slot].name; slot++)
        uses |= RT_USES_SLOT_0 << slot;
    return uses;
}

rt_constants rt_rule_constants(const rt_rule_row *rule, const double *options, int64_t count,
                               double gradient_scale) {
    const double rate = options[RT_LEARNING_RATE] * options[RT_LEARNING_RATE_SCALE];
    const double decay = options[RT_WEIGHT_DECAY];
    rt_constants k = {
        .gradient_scale = options[RT_MAXIMIZE] != 0 ? -gradient_scale : gradient_scale,
        .coupled_decay = rule->decouples_decay ? 0 : decay,
        .decoupled_decay = rule->decouples_decay ? rate * decay : 0,
        .learning_rate = rate,
        .epsilon = options[RT_EPSILON],
    };
    rule->prepare(options, count, &k);
    k.root_headroom = rt_root_headroom(&k);
    return k;
}
