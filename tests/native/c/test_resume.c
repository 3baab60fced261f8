/* Replacing an optimizer's options, and setting its count of skipped steps. */
#include "model.h"

static double option(const model *m, int64_t group, const char *name) {
    double value = -1;
    OK(rt_adam_get_option(m->optimizer, group, name, &value));
    return value;
}

TEST(replaced_options_step_as_if_the_optimizer_was_made_with_them) {
    model m, twin;
    model_init(&m, rt_adam_options_init);
    model_init(&twin, rt_adam_options_init);
    m.options.state_precision = twin.options.state_precision = RT_PRECISION_BFLOAT16;
    twin.options.seed = 7;
    twin.options.learning_rate = 0.25;
    OK(model_create(&m));
    OK(model_create(&twin));
    OK(rt_adam_set_option(m.optimizer, 0, "beta1", 0.5));
    OK(rt_adam_replace_options(m.optimizer, &twin.options));
    OK(model_step(&m));
    OK(model_step(&twin));
    CHECK(same_models(&m, &twin));
    OK(rt_adam_set_option(m.optimizer, RT_ALL_GROUPS, "beta1", 0.25));
    CHECK(option(&m, 0, "beta1") == 0.25); /* the group's override has gone */
    model_close(&m);
    model_close(&twin);
}

TEST(refused_options_replace_nothing) {
    model m;
    model_open(&m, rt_sgd_options_init);
    rt_adam_options options = m.options;
    options.learning_rate = 0.5;
    options.momentum = 0.5;
    REFUSED(rt_adam_replace_options(m.optimizer, &options), "momentum_buffer");
    options.momentum = -1;
    REFUSED(rt_adam_replace_options(m.optimizer, &options), "momentum is -1");
    options.momentum = 0;
    options.group_count++;
    REFUSED(rt_adam_replace_options(m.optimizer, &options), "group_count cannot");
    OK(rt_adam_options_init(&options, sizeof options));
    REFUSED(rt_adam_replace_options(m.optimizer, &options), "rule cannot");
    REFUSED(rt_adam_replace_options(m.optimizer, 0), "options");
    CHECK(option(&m, 0, "learning_rate") == m.options.learning_rate);
    model_close(&m);
}

TEST(the_count_of_skipped_steps_can_be_set) {
    model m;
    model_open(&m, rt_sgd_options_init);
    OK(rt_adam_set_skipped_step_count(m.optimizer, 3));
    REFUSED(rt_adam_set_skipped_step_count(m.optimizer, -1), "is -1");
    REFUSED(rt_adam_set_skipped_step_count(m.optimizer, INT64_MAX), "must be in");
    int64_t count = 0;
    OK(rt_adam_skipped_step_count(m.optimizer, &count));
    CHECK(count == 3);
    model_close(&m);
}
