/* Steps random optimizers on random gradients, and checks after each step that the bounds which the
 * proof carries are not below the state. It looks inside the optimizer, which rift.h cannot. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "capi/optimizer/fields.h"
#include "capi/state/convert.h"
#include "tests/native/c/products.h"

enum { TENSORS = 3, SIZE = 70, RUNS_PER_FORMAT = 25, STEPS = 40 };

#define OK(call) ((call) == RT_OK ? (void)0 : (puts(rt_last_error()), exit(1)))

static uint64_t seed = 1;

static double uniform(void) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (double)(seed >> 11) * 0x1p-53;
}

static bool chance(double probability) { return uniform() < probability; }

static double power_of_ten(double least, double most) {
    return pow(10, least + (most - least) * uniform());
}

static double draw_option(const rt_option_definition *option) {
    if (option->range.is_flag)
        return chance(0.5);
    if (chance(0.4))
        return option->default_value;
    if (option->range.most < 1)
        return chance(0.5) ? uniform() : 1 - power_of_ten(-5, 0);
    return power_of_ten(chance(0.2) ? -16 : -3, 0.3);
}

/* A steady gradient of one size is what brings the state closest to its bounds. */
static void draw_numbers(float *numbers, double size, bool is_steady) {
    for (int i = 0; i < SIZE; i++)
        numbers[i] = (float)(is_steady ? size * (i % 2 ? 1 : -1)
                                       : size * power_of_ten(-6, 0) * (chance(0.5) ? 1 : -1));
}

static void convert(rt_stored_slot to, rt_stored_slot from) {
    rt_queue *host = NULL;
    OK(rt_queue_borrow_host(&host));
    OK(rt_convert_slot(host, to, from, 0, false));
    rt_queue_return(host);
}

/* What has been seen of one rule. */
typedef struct record {
    long finite_bounds, violations;
    double closest; /* the largest ratio of a state to its bound */
} record;

static void compare(record *seen, double measured, double bound) {
    if (!isfinite(bound))
        return;
    seen->finite_bounds++;
    seen->violations += !(measured <= bound);
    if (measured != bound) /* an unused slot keeps a bound that was measured */
        seen->closest = fmax(seen->closest, measured / bound);
}

static void check_tensor(const rt_adam *optimizer, uint64_t tensor, record *seen) {
    const rt_rule_definition *rule = optimizer->settings.rule;
    const rt_bounds *bounds = &optimizer->tensors[tensor].bounds;
    const rt_piece *piece = &optimizer->storage.pieces[tensor];
    double slots[RT_SLOT_LIMIT][SIZE] = {{0}};
    for (int slot = 0; slot < rule->slot_count; slot++) {
        if (!rt_has_field(optimizer, tensor, slot))
            continue;
        const rt_array field = rt_field_of(optimizer, tensor, piece, slot);
        convert(
            (rt_stored_slot){.elements = {slots[slot], field.size, RT_FLOAT64}},
            (rt_stored_slot){field, rt_field_of(optimizer, tensor, piece, RT_SCALE_FIELD + slot)});
        /* The first bound stands for all of a matrix's factors. */
        const double bound = fmax(bounds->of[slot], rule->is_factored ? bounds->of[0] : 0);
        for (uint64_t i = 0; i < field.size; i++)
            compare(seen, fabs(slots[slot][i]), bound);
    }
    for (int i = 0; rule->first_moment >= 0 && i < SIZE; i++) {
        const double first = fabs(slots[rule->first_moment][i]);
        const double second = slots[rule->second_moment][i];
        /* Near underflow it is epsilon, and not the ratio, that bounds an update. */
        if (second > 0x1p-100)
            compare(seen, first / sqrt(second), bounds->ratio);
    }
}

/* Each option is tried in turn, and stays as it was if that would conflict with another. */
static void change_options(rt_adam *optimizer, const rt_rule_definition *rule) {
    for (int i = 0; i < rule->option_count; i++)
        (void)rt_adam_set_option(optimizer, rt_is_for_groups(i) ? 0 : RT_ALL_GROUPS,
                                 rule->options[i].name, draw_option(&rule->options[i]));
}

static rt_adam *create(const rt_rule_definition *rule, rt_state_precision precision,
                       const rt_array *values) {
    rt_override enabled[RT_SLOT_LIMIT];
    rt_adam_options options;
    OK(rt_rule_options_init(&options, sizeof options, rule->name));
    options.state_precision = precision;
    options.on_nonfinite = RT_ON_NONFINITE_SKIP;
    options.group_count = 2;
    options.overrides = enabled;
    for (int slot = 0; slot < rule->slot_count; slot++)
        if (rule->slots[slot].enabled_by != RT_NO_OPTION)
            enabled[options.override_count++] = (rt_override){
                (uint64_t)RT_ALL_GROUPS, rule->options[rule->slots[slot].enabled_by].name, 1};
    rt_parameter_list *list = NULL;
    OK(rt_parameter_list_create(&list));
    for (int i = 0; i < TENSORS; i++)
        OK(rt_parameter_list_add(list, &(rt_parameter){.struct_size = sizeof(rt_parameter),
                                                       .name = (char[]){(char)('a' + i), 0},
                                                       .value = values[i],
                                                       .rank = 2,
                                                       .shape = (uint64_t[]){2, SIZE / 2},
                                                       .group = i == 0}));
    rt_adam *optimizer = NULL;
    OK(rt_adam_create(list, &options, &optimizer));
    OK(rt_parameter_list_release(list));
    const rt_products products = plain_products();
    if (rule->takes_direction)
        OK(rt_adam_set_products(optimizer, &products));
    return optimizer;
}

static void run(const rt_rule_definition *rule, rt_dtype type, rt_state_precision precision,
                record *seen) {
    double stored[TENSORS][SIZE], sizes[TENSORS];
    float numbers[TENSORS][SIZE];
    rt_array values[TENSORS], gradients[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        values[i] = (rt_array){stored[i], SIZE, type};
        gradients[i] = (rt_array){numbers[i], SIZE, RT_FLOAT32};
        draw_numbers(numbers[i], 1, false);
        convert((rt_stored_slot){.elements = values[i]},
                (rt_stored_slot){.elements = gradients[i]});
    }
    rt_adam *optimizer = create(rule, precision, values);
    const bool is_steady = chance(0.5);
    for (int step = 0; step < STEPS; step++) {
        if (step == 0 || chance(0.05))
            change_options(optimizer, rule);
        for (int i = 0; i < TENSORS; i++) {
            if (step == 0 || chance(0.1))
                sizes[i] = chance(0.7) ? power_of_ten(-3, 3) : power_of_ten(-40, 30);
            draw_numbers(numbers[i], sizes[i], is_steady);
            gradients[i].data = chance(0.02) ? NULL : numbers[i];
        }
        rt_step_stats stats = {.struct_size = sizeof stats};
        OK(rt_adam_step_with(optimizer, gradients, TENSORS, 1, &stats));
        for (uint64_t i = 0; i < TENSORS; i++)
            if (gradients[i].data && !stats.skipped)
                check_tensor(optimizer, i, seen);
    }
    OK(rt_adam_release(optimizer));
}

int main(void) {
    const rt_dtype types[] = {RT_FLOAT32, RT_FLOAT64, RT_BFLOAT16, RT_FLOAT16};
    for (const rt_rule_definition *rule = rt_rules.of; rule < rt_rules.of + rt_rules.count;
         rule++) {
        record seen = {0};
        for (int type = 0; type < 4; type++)
            for (rt_state_precision precision = 0; precision <= RT_PRECISION_INT8; precision++)
                for (int count = 0; count < RUNS_PER_FORMAT; count++)
                    run(rule, types[type], rule->is_factored ? RT_PRECISION_FLOAT32 : precision,
                        &seen);
        printf("%s %ld %ld %.9f\n", rule->name, seen.finite_bounds, seen.violations, seen.closest);
    }
    return 0;
}
