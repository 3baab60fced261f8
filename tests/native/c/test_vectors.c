/* librift against tests/reference/vectors.txt, in both float types. Runs in the repository's root.
 */
#include <string.h>
#include <strings.h>

#include "model.h"
#include "vectors.h"

static const char *const names[] = {"w", "b"};

static bool runs(const char *function) { return strcmp(case_function(), function) == 0; }

static int64_t integer(const char *key) { return (int64_t)number(key); }

static arrays pair(const char *prefix) {
    return (arrays){{floats(key_of("%sw", prefix)), floats(key_of("%sb", prefix))}};
}

static void expect_pair(const char *prefix, const arrays *actual) {
    for (int i = 0; i < 2; i++)
        expect(key_of("%s%s", prefix, names[i]), actual->of[i]);
}

static rt_adam_options options_of_case(rt_override *overrides) {
    rt_rule_info info = {.struct_size = sizeof info};
    for (rt_rule rule = 0; !info.name || strcasecmp(info.name, case_function()) != 0; rule++)
        OK(rt_describe_rule(rule, &info));
    rt_adam_options options;
    OK(rt_rule_options_init(&options, sizeof options, info.name));
    options.overrides = overrides;
    int taken = 0;
#define TAKE(field)                                                                                \
    if (has("option." #field))                                                                     \
    options.field = (__typeof__(options.field))number("option." #field), taken++
    TAKE(maximum_gradient_norm);
    TAKE(learning_rate);
    TAKE(weight_decay);
    TAKE(beta1);
    TAKE(beta2);
    TAKE(epsilon);
    TAKE(momentum);
    TAKE(dampening);
    TAKE(alpha);
    TAKE(maximize);
    TAKE(amsgrad);
    TAKE(nesterov);
    TAKE(centered);
    /* The rest have no field. */
    const char *name = NULL;
    for (int i = 0; (name = name_under("option.", i)); i++)
        if (strcmp(name, "learning_rate_decay") == 0 ||
            strcmp(name, "initial_accumulator_value") == 0)
            overrides[options.override_count++] =
                (rt_override){(uint64_t)RT_ALL_GROUPS, name, number(key_of("option.%s", name))};
    CHECK(!name_under("option.", taken + options.override_count));

    options.group_count = 2;
    for (int i = 0; (name = name_under("override.", i)); i++)
        overrides[options.override_count++] =
            (rt_override){1, name, number(key_of("override.%s", name))};
    return options;
}

static void check_optimizer(void) {
    rt_override overrides[MOST_FIELDS];
    const rt_adam_options options = options_of_case(overrides);
    const arrays values = pair("value.");
    rt_parameter parameters[2];
    for (int i = 0; i < 2; i++)
        parameters[i] = (rt_parameter){
            .struct_size = sizeof *parameters, .name = names[i], .value = values.of[i], .group = i};
    rt_adam *optimizer = NULL;
    OK(create_optimizer(parameters, 2, &options, &optimizer));
    for (int step = 1; step <= integer("steps"); step++) {
        const arrays gradients = pair(key_of("%d.gradient.", step));
        rt_step_stats stats = {.struct_size = sizeof stats};
        const rt_status status =
            rt_adam_step_with(optimizer, gradients.of, 2, number("gradient_scale"), &stats);
        CHECK(status == (integer(key_of("%d.refused", step)) ? RT_ERROR_NONFINITE : RT_OK));
        if (status == RT_OK) {
            expect_number(key_of("%d.norm", step), stats.gradient_norm);
            expect_number(key_of("%d.clip_scale", step), stats.clip_scale);
        }
        expect_pair(key_of("%d.value.", step), &values);
    }
    saved_state state;
    OK(save_state(optimizer, &state));
    CHECK(!name_under("state.", state.count));
    for (uint64_t i = 0; i < state.count; i++)
        expect(key_of("state.%s", state.keys[i]), state.arrays[i]);
    OK(rt_adam_release(optimizer));
}

static void check_gradients(void) {
    const arrays results =
        runs("accumulate") ? (arrays){{blank("result.w"), blank("result.b")}} : pair("");
    const rt_gradients set = gradient_set(results.of, 2);
    if (runs("accumulate")) {
        double total = 0;
        for (int batch = 1; batch <= integer("batches"); batch++) {
            const arrays gradients = pair(key_of("%d.", batch));
            const double weight = number(key_of("%d.weight", batch));
            OK(rt_accumulate_gradients(&set, gradients.of, weight, &total));
        }
    } else if (runs("clip_norm")) {
        double measured = 0, clipped = 0;
        OK(rt_global_gradient_norm(&set, &measured));
        OK(rt_clip_gradient_norm(&set, number("maximum"), &clipped));
        expect_number("norm", measured);
        expect_number("norm", clipped);
    } else {
        OK(rt_clip_gradient_value(&set, number("limit")));
    }
    expect_pair("result.", &results);
}

static rt_status call_schedule(int64_t step, double *rate) {
    if (runs("linear_warmup"))
        return rt_schedule_linear_warmup(step, number("peak"), integer("warmup_steps"), rate);
    if (runs("warmup_cosine"))
        return rt_schedule_warmup_cosine(step, number("peak"), integer("warmup_steps"),
                                         integer("total_steps"), number("final"), rate);
    if (runs("warmup_stable_decay"))
        return rt_schedule_warmup_stable_decay(step, number("peak"), integer("warmup_steps"),
                                               integer("decay_steps"), integer("total_steps"),
                                               number("final"), rate);
    if (runs("one_cycle"))
        return rt_schedule_one_cycle(step, number("peak"), integer("total_steps"),
                                     number("warmup_fraction"), number("initial_divisor"),
                                     number("final_divisor"), rate);
    return (runs("step_decay") ? rt_schedule_step_decay : rt_schedule_exponential_decay)(
        step, number("initial"), integer("every"), number("factor"), rate);
}

static void check_schedule(void) {
    const rt_array steps = integers("step");
    double rates[MOST_NUMBERS];
    for (uint64_t i = 0; i < steps.size; i++)
        OK(call_schedule(((const int64_t *)steps.data)[i], &rates[i]));
    expect("rate", (rt_array){rates, steps.size, RT_FLOAT64});
}

static rt_loss loss_of_case(void) {
    rt_loss loss;
    OK(rt_loss_init(&loss, sizeof loss));
    loss.rows = integer("rows");
    loss.columns = integer("columns");
    return loss;
}

static void ask_for_gradients(rt_loss *loss) {
    loss->gradients[0] = blank("gradient.0");
    loss->gradients[1] = blank("gradient.1");
}

static void expect_gradients(const rt_loss *loss) {
    expect("gradient.0", loss->gradients[0]);
    if (has("gradient.1"))
        expect("gradient.1", loss->gradients[1]);
}

#define INPUT(key) (has(key) ? (rt_array[]){floats(key)} : NULL)

static rt_status call_loss(const rt_loss *loss, double *value) {
    if (runs("cross_entropy")) {
        const rt_array targets = has("classes") ? integers("classes") : floats("targets");
        return rt_loss_cross_entropy(loss, INPUT("logits"), &targets, INPUT("class_weights"),
                                     integer("ignore_index"), number("label_smoothing"), value);
    }
    if (runs("binary_cross_entropy"))
        return rt_loss_binary_cross_entropy(loss, INPUT("logits"), INPUT("targets"),
                                            INPUT("positive_weights"), number("positive_weight"),
                                            value);
    if (runs("huber"))
        return rt_loss_huber(loss, INPUT("predictions"), INPUT("targets"), number("delta"), value);
    if (runs("contrastive"))
        return rt_loss_contrastive(loss, INPUT("a"), INPUT("b"), INPUT("similar"), number("margin"),
                                   value);
    if (runs("info_nce"))
        return rt_loss_info_nce(loss, INPUT("similarities"), number("temperature"), value);
    if (runs("gaussian_kl"))
        return rt_loss_gaussian_kl(loss, INPUT("mean"), INPUT("log_variance"), value);
    return (runs("mse") ? rt_loss_mse : rt_loss_mae)(loss, INPUT("predictions"), INPUT("targets"),
                                                     value);
}

static void check_loss(void) {
    rt_loss mean = loss_of_case(), sum = mean, none = mean;
    double value = 0;
    mean.upstream = number("upstream");
    ask_for_gradients(&mean);
    OK(call_loss(&mean, &value));
    expect_number("result.mean", value);
    expect_gradients(&mean);

    sum.reduction = RT_REDUCTION_SUM;
    OK(call_loss(&sum, &value));
    expect_number("result.sum", value);

    none.reduction = RT_REDUCTION_NONE;
    none.values = blank("result.terms");
    OK(call_loss(&none, NULL));
    expect("result.terms", none.values);
}

static void check_transform(void) {
    rt_loss forward = loss_of_case(), backward = forward;
    ask_for_gradients(&backward);
    const char *key = runs("reparameterize") ? "sample" : "units";
    const rt_array result = blank(key);
    if (runs("reparameterize")) {
        OK(rt_reparameterize(&forward, INPUT("mean"), INPUT("log_variance"), INPUT("noise"),
                             &result));
        OK(rt_reparameterize_backward(&backward, INPUT("log_variance"), INPUT("noise"),
                                      INPUT("sample_gradient")));
    } else {
        OK(rt_normalize_rows(&forward, INPUT("input"), &result));
        OK(rt_normalize_rows_backward(&backward, INPUT("input"), INPUT("unit_gradient")));
    }
    expect(key, result);
    expect_gradients(&backward);
}

TEST(optimizers_match_the_vectors) { for_each_case("optimizer", check_optimizer); }
TEST(gradient_helpers_match_the_vectors) { for_each_case("gradients", check_gradients); }
TEST(schedules_match_the_vectors) { for_each_case("schedule", check_schedule); }
TEST(losses_match_the_vectors) { for_each_case("loss", check_loss); }
TEST(transforms_match_the_vectors) { for_each_case("transform", check_transform); }
