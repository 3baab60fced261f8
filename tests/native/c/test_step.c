/* Steps as a C program takes them. Expected values come from cases that have a closed form. */
#include <math.h>

#include "model.h"

static double norm_of_samples(int seed) {
    double sum = 0;
    for (int i = 0; i < W_SIZE + B_SIZE; i++)
        sum += sample(seed, i) * sample(seed, i);
    return sqrt(sum);
}

/* Each value is now keep * itself - by_gradient * gradient - by_sign * the gradient's sign. */
static void check_moved(const numbers *values, double keep, double by_gradient, double by_sign) {
    for (int i = 0; i < W_SIZE + B_SIZE; i++) {
        const double g = sample(1, i);
        const double expected = keep * sample(0, i) - by_gradient * g - copysign(by_sign, g);
        CHECK(i < W_SIZE ? is_near(values->w[i], expected, 1e-6)
                         : is_near(values->b[i - W_SIZE], expected, 1e-12));
    }
}

static void step_twice_on_one_gradient(model *m) {
    m->options.learning_rate = 0.125;
    m->options.epsilon = m->options.rule == RT_RULE_SGD ? 0 : 1e-17;
    OK(model_create(m));
    for (int step = 1; step <= 2; step++) {
        m->gradients = samples(1);
        OK(model_step(m));
        CHECK(m->stats.step == step && !m->stats.skipped && all_zero(&m->gradients));
        CHECK(is_near(m->stats.gradient_norm, norm_of_samples(1), 1e-12));
    }
    int64_t slow_steps = -1;
    OK(rt_adam_slow_step_count(m->optimizer, &slow_steps));
    CHECK(slow_steps == 0);
    model_close(m);
}

TEST(adam_moves_by_the_rate) {
    model m;
    model_init(&m, rt_adam_options_init);
    step_twice_on_one_gradient(&m);
    check_moved(&m.values, 1, 0, 0.25);
    CHECK(is_near(m.stats.clip_scale, 1 / norm_of_samples(1), 1e-12));
}

TEST(adamw_also_decays) {
    model m;
    model_init(&m, rt_adamw_options_init);
    m.options.amsgrad = 1;
    step_twice_on_one_gradient(&m);
    const double keep = 1 - 0.125 * 0.01;
    check_moved(&m.values, keep * keep, 0, 0.125 * (keep + 1));
}

TEST(sgd_gathers_momentum) {
    model m;
    model_init(&m, rt_sgd_options_init);
    m.options.momentum = 0.5;
    step_twice_on_one_gradient(&m);
    check_moved(&m.values, 1, 0.125 * (1 + 1.5), 0);
    CHECK(m.stats.clip_scale == 1);
}

TEST(rmsprop_divides_by_the_running_root) {
    model m;
    model_init(&m, rt_rmsprop_options_init);
    m.options.alpha = 0.75;
    step_twice_on_one_gradient(&m);
    check_moved(&m.values, 1, 0, 0.125 * (1 / sqrt(1 - 0.75) + 1 / sqrt(1 - 0.75 * 0.75)));
}

TEST(groups_override_options) {
    const rt_override overrides[] = {{1, "learning_rate_scale", 4}, {1, "maximize", 1}};
    model m;
    model_init(&m, rt_sgd_options_init);
    m.parameters[1].group = 1;
    m.options.group_count = 2;
    m.options.overrides = overrides;
    m.options.override_count = LENGTH(overrides);
    OK(model_create(&m));
    OK(rt_adam_set_option(m.optimizer, RT_ALL_GROUPS, "learning_rate", 0.25));
    double rate = 0;
    OK(rt_adam_get_option(m.optimizer, 1, "learning_rate", &rate));
    CHECK(rate == 1);
    REFUSED(rt_adam_set_option(m.optimizer, 1, "momentum", 0.9), "momentum_buffer");
    OK(model_step(&m));
    CHECK(m.values.w[3] == sample(0, 3) - sample(1, 3) / 4);
    CHECK(m.values.b[0] == sample(0, W_SIZE) + sample(1, W_SIZE));
    model_close(&m);
}

TEST(passed_gradients_are_scaled_and_only_read) {
    model m;
    model_init(&m, rt_sgd_options_init);
    m.options.learning_rate = 1;
    m.gradients = samples(2);
    OK(model_create(&m));
    numbers passed = samples(1);
    const numbers passed_before = passed, bound_before = m.gradients;
    OK(rt_adam_step_with(m.optimizer, arrays_of(&passed).of, 2, 0.5, &m.stats));
    check_moved(&m.values, 1, 0.5, 0);
    CHECK(same_numbers(&passed, &passed_before) && same_numbers(&m.gradients, &bound_before));
    OK(rt_adam_zero_gradients(m.optimizer));
    CHECK(all_zero(&m.gradients));
    model_close(&m);
}

TEST(rebinding_moves_the_step) {
    model m;
    model_init(&m, rt_sgd_options_init);
    m.options.learning_rate = 1;
    OK(model_create(&m));
    const numbers old_values = m.values, old_gradients = m.gradients;
    numbers values = old_values, gradients = old_gradients;
    OK(rt_adam_rebind(m.optimizer, arrays_of(&values).of, arrays_of(&gradients).of, 2));
    OK(model_step(&m));
    check_moved(&values, 1, 1, 0);
    CHECK(all_zero(&gradients));
    CHECK(same_numbers(&m.values, &old_values) && same_numbers(&m.gradients, &old_gradients));
    model_close(&m);
}

TEST(a_failed_step_changes_nothing) {
    model m, twin;
    model_open(&m, rt_adam_options_init);
    model_open(&twin, rt_adam_options_init);
    OK(rt_adam_set_option(m.optimizer, RT_ALL_GROUPS, "maximum_gradient_norm", INFINITY));
    m.gradients.b[4] = twin.gradients.b[4] = NAN;
    FAILS(model_step(&m), RT_ERROR_NONFINITE, "element 4 of the gradient of 'b'");
    CHECK(same_models(&m, &twin));
    m.gradients.b[4] = twin.gradients.b[4] = 0;
    m.gradients.w[36] = twin.gradients.w[36] = 1e21F;
    FAILS(model_step(&m), RT_ERROR_OVERFLOW, "element 36 of the exp_avg_sq of 'w'");
    CHECK(same_models(&m, &twin));
    model_close(&m);
    model_close(&twin);
}

TEST(a_skipped_step_only_zeroes_the_gradients) {
    model m;
    model_init(&m, rt_adam_options_init);
    m.options.on_nonfinite = RT_ON_NONFINITE_SKIP;
    OK(model_create(&m));
    m.gradients.w[0] = INFINITY;
    OK(model_step(&m));
    int64_t skipped = 0;
    OK(rt_adam_skipped_step_count(m.optimizer, &skipped));
    CHECK(m.stats.skipped && m.stats.step == 0 && skipped == 1 && all_zero(&m.gradients));
    check_moved(&m.values, 1, 0, 0);
    model_close(&m);
}

TEST(queries_describe_the_optimizer) {
    model m;
    model_init(&m, rt_adam_options_init);
    m.options.state_storage = RT_STATE_PAGED;
    m.options.page_size = 4;
    OK(model_create(&m));
    OK(model_step(&m));
    OK(rt_adam_synchronize(m.optimizer));
    rt_backend backend = -1;
    rt_state_storage storage = -1;
    uint64_t parameters = 0, page_size = 0, pages = 0, bytes = 0;
    int64_t steps = 0;
    double beta1_power = 0, beta2_power = 0;
    OK(rt_adam_backend(m.optimizer, &backend));
    OK(rt_adam_state_storage(m.optimizer, &storage));
    OK(rt_adam_parameter_count(m.optimizer, &parameters));
    OK(rt_adam_state_page_size(m.optimizer, &page_size));
    OK(rt_adam_state_page_count(m.optimizer, &pages));
    OK(rt_adam_state_payload_bytes(m.optimizer, &bytes));
    OK(rt_adam_step_count(m.optimizer, &steps));
    OK(rt_adam_beta_powers(m.optimizer, &beta1_power, &beta2_power));
    CHECK(backend == RT_BACKEND_CPU && storage == RT_STATE_PAGED && parameters == 2);
    CHECK(page_size == 4 && pages == 10 + 2 && bytes == 8 * W_SIZE + 16 * B_SIZE);
    CHECK(steps == 1 && beta1_power == 0.9 && beta2_power == 0.999);
    CHECK(rt_abi_version() == RT_ABI_VERSION);
    model_close(&m);
}

TEST(helpers_measure_clip_and_accumulate) {
    numbers gradients = samples(1), means, others = samples(0);
    const arrays listed = arrays_of(&gradients), listed_means = arrays_of(&means);
    const rt_gradients set = gradient_set(listed.of, 2), mean = gradient_set(listed_means.of, 2);
    double norm = 0, total = 0;
    OK(rt_accumulate_gradients(&mean, listed.of, 1, &total));
    OK(rt_accumulate_gradients(&mean, arrays_of(&others).of, 3, &total));
    CHECK(total == 4);
    check_moved(&means, 0.75, -0.25, 0);

    OK(rt_clip_gradient_norm(&set, 2, &norm));
    CHECK(is_near(norm, norm_of_samples(1), 1e-12));
    check_moved(&gradients, 0, -2 / norm, 0);
    OK(rt_global_gradient_norm(&set, &norm));
    CHECK(is_near(norm, 2, 1e-6));

    OK(rt_clip_gradient_value(&set, 0x1p-16));
    OK(rt_global_gradient_norm(&set, &norm));
    CHECK(is_near(norm * 0x1p16, sqrt(W_SIZE + B_SIZE), 1e-12));
}
