/* Bad arguments are refused by cause, and change nothing. */
#include <math.h>
#include <string.h>

#include "model.h"

#define NULL_REFUSED(call) REFUSED(call, "null")

/* A call that takes an optimizer and a place for its answer. */
#define QUERY(function, type)                                                                      \
    NULL_REFUSED(function(NULL, &(type){0}));                                                      \
    NULL_REFUSED(function(m.optimizer, NULL))

TEST(null_is_refused_by_the_library_and_lists) {
    model m;
    model_init(&m, rt_adam_options_init);
    NULL_REFUSED(rt_backend_is_built(RT_BACKEND_CPU, NULL));
    NULL_REFUSED(rt_backend_is_available(RT_BACKEND_CPU, NULL));
    NULL_REFUSED(rt_instruction_set(NULL));
    NULL_REFUSED(rt_thread_source(NULL));
    NULL_REFUSED(rt_thread_count(NULL));
    NULL_REFUSED(rt_adam_options_init(NULL, sizeof m.options));
    NULL_REFUSED(rt_adamw_options_init(NULL, sizeof m.options));
    NULL_REFUSED(rt_sgd_options_init(NULL, sizeof m.options));
    NULL_REFUSED(rt_rmsprop_options_init(NULL, sizeof m.options));
    NULL_REFUSED(rt_copy((rt_device){0}, NULL, NULL, m.values.b, 8));
    NULL_REFUSED(rt_copy((rt_device){0}, NULL, m.values.b, NULL, 8));
    NULL_REFUSED(rt_schedule_linear_warmup(0, 1, 1, NULL));
    NULL_REFUSED(rt_schedule_warmup_cosine(0, 1, 1, 2, 0, NULL));
    NULL_REFUSED(rt_schedule_warmup_stable_decay(0, 1, 1, 1, 2, 0, NULL));
    NULL_REFUSED(rt_schedule_one_cycle(0, 1, 10, 0.3, 25, 1e4, NULL));
    NULL_REFUSED(rt_schedule_step_decay(0, 1, 1, 0.5, NULL));
    NULL_REFUSED(rt_schedule_exponential_decay(0, 1, 1, 0.5, NULL));
    NULL_REFUSED(rt_parameter_list_create(NULL));
    NULL_REFUSED(rt_parameter_list_release(NULL));

    rt_parameter_list *list = NULL;
    OK(rt_parameter_list_create(&list));
    REFUSED(rt_adam_create(list, &m.options, &m.optimizer), "at least one");
    NULL_REFUSED(rt_parameter_list_add(NULL, m.parameters));
    NULL_REFUSED(rt_parameter_list_add(list, NULL));
    OK(rt_parameter_list_add(list, m.parameters));
    NULL_REFUSED(rt_adam_create(NULL, &m.options, &m.optimizer));
    NULL_REFUSED(rt_adam_create(list, NULL, &m.optimizer));
    NULL_REFUSED(rt_adam_create(list, &m.options, NULL));
    OK(rt_parameter_list_release(list));
}

TEST(null_is_refused_by_an_optimizer) {
    model m, twin;
    model_open(&m, rt_adam_options_init);
    model_open(&twin, rt_adam_options_init);
    saved_state saved;
    OK(save_state(m.optimizer, &saved));
    const arrays values = arrays_of(&m.values), gradients = arrays_of(&m.gradients);
    rt_state_entry entry = {.struct_size = sizeof entry};
    double x = 0;

    NULL_REFUSED(rt_adam_release(NULL));
    NULL_REFUSED(rt_adam_step(NULL, 1, &m.stats));
    NULL_REFUSED(rt_adam_step(m.optimizer, 1, NULL));
    NULL_REFUSED(rt_adam_step_with(NULL, gradients.of, 2, 1, &m.stats));
    NULL_REFUSED(rt_adam_step_with(m.optimizer, NULL, 2, 1, &m.stats));
    NULL_REFUSED(rt_adam_step_with(m.optimizer, gradients.of, 2, 1, NULL));
    NULL_REFUSED(rt_adam_rebind(NULL, values.of, gradients.of, 2));
    NULL_REFUSED(rt_adam_rebind(m.optimizer, NULL, gradients.of, 2));
    NULL_REFUSED(rt_adam_rebind(m.optimizer, values.of, NULL, 2));
    NULL_REFUSED(rt_adam_zero_gradients(NULL));
    NULL_REFUSED(rt_adam_set_stream(NULL, NULL));
    NULL_REFUSED(rt_adam_synchronize(NULL));
    NULL_REFUSED(rt_adam_get_option(NULL, 0, "beta1", &x));
    NULL_REFUSED(rt_adam_get_option(m.optimizer, 0, NULL, &x));
    NULL_REFUSED(rt_adam_get_option(m.optimizer, 0, "beta1", NULL));
    NULL_REFUSED(rt_adam_set_option(NULL, 0, "beta1", 0));
    NULL_REFUSED(rt_adam_set_option(m.optimizer, 0, NULL, 0));
    NULL_REFUSED(rt_adam_beta_powers(NULL, &x, &x));
    NULL_REFUSED(rt_adam_beta_powers(m.optimizer, NULL, &x));
    NULL_REFUSED(rt_adam_beta_powers(m.optimizer, &x, NULL));
    NULL_REFUSED(rt_adam_state_entry(NULL, 0, &entry));
    NULL_REFUSED(rt_adam_state_entry(m.optimizer, 0, NULL));
    NULL_REFUSED(rt_adam_read_state(NULL, "step", saved.arrays));
    NULL_REFUSED(rt_adam_read_state(m.optimizer, NULL, saved.arrays));
    NULL_REFUSED(rt_adam_read_state(m.optimizer, "step", NULL));
    NULL_REFUSED(rt_adam_read_state(m.optimizer, "step", &(rt_array){NULL, 1, RT_INT64}));
    NULL_REFUSED(rt_adam_load_state(NULL, saved.keys, saved.arrays, saved.count));
    NULL_REFUSED(rt_adam_load_state(m.optimizer, NULL, saved.arrays, saved.count));
    NULL_REFUSED(rt_adam_load_state(m.optimizer, saved.keys, NULL, saved.count));
    QUERY(rt_adam_backend, rt_backend);
    QUERY(rt_adam_parameter_count, uint64_t);
    QUERY(rt_adam_step_count, int64_t);
    QUERY(rt_adam_skipped_step_count, int64_t);
    QUERY(rt_adam_slow_step_count, int64_t);
    QUERY(rt_adam_state_storage, rt_state_storage);
    QUERY(rt_adam_state_page_size, uint64_t);
    QUERY(rt_adam_state_page_count, uint64_t);
    QUERY(rt_adam_state_payload_bytes, uint64_t);
    QUERY(rt_adam_state_entry_count, uint64_t);
    CHECK(same_models(&m, &twin));
    model_close(&m);
    model_close(&twin);
}

TEST(helpers_refuse_bad_arguments) {
    numbers gradients = samples(1), others = samples(2);
    const numbers before = gradients;
    const arrays listed = arrays_of(&gradients), addends = arrays_of(&others);
    const rt_gradients good = gradient_set(listed.of, 2);
    double x = 0;
    NULL_REFUSED(rt_global_gradient_norm(&good, NULL));
    NULL_REFUSED(rt_clip_gradient_norm(&good, 1, NULL));
    NULL_REFUSED(rt_accumulate_gradients(&good, NULL, 1, &x));
    NULL_REFUSED(rt_accumulate_gradients(&good, addends.of, 1, NULL));
    REFUSED(rt_clip_gradient_norm(&good, NAN, &x), "maximum");
    REFUSED(rt_clip_gradient_value(&good, 0), "limit");
    REFUSED(rt_accumulate_gradients(&good, addends.of, -1, &x), "weight");
    REFUSED(rt_accumulate_gradients(&good, listed.of, 1, &x), "share memory");

    rt_gradients set, *given = &set;
    arrays spoiled;
#define WRITERS_REFUSE(change, words)                                                              \
    spoiled = listed;                                                                              \
    set = gradient_set(spoiled.of, 2);                                                             \
    change;                                                                                        \
    REFUSED(rt_clip_gradient_norm(given, 1, &x), words);                                           \
    REFUSED(rt_clip_gradient_value(given, 0.5), words);                                            \
    REFUSED(rt_accumulate_gradients(given, addends.of, 1, &x), words)
#define ALL_REFUSE(change, words)                                                                  \
    WRITERS_REFUSE(change, words);                                                                 \
    REFUSED(rt_global_gradient_norm(given, &x), words)
    WRITERS_REFUSE(spoiled.of[1].data = &gradients.w[2], "share memory");
    ALL_REFUSE(spoiled.of[1].data = (char *)gradients.b + 4, "aligned");
    ALL_REFUSE(spoiled.of[1].dtype = -1, "float32");
    ALL_REFUSE(set.arrays = NULL, "null");
    ALL_REFUSE(set.struct_size = 8, "struct_size");
    ALL_REFUSE(set.count = UINT64_MAX, "at most");
    ALL_REFUSE(set.device.backend = 99, "not a backend");
    ALL_REFUSE(set.device.index = -1, "index");
    ALL_REFUSE(given = NULL, "null");
    CHECK(x == 0 && same_numbers(&gradients, &before));
}

TEST(construction_refuses_bad_parameters_and_options) {
    model m;
#define SPOILED(change, words)                                                                     \
    model_init(&m, rt_adam_options_init);                                                          \
    change;                                                                                        \
    REFUSED(model_create(&m), words);                                                              \
    CHECK(!m.optimizer)
#define OVERRIDDEN(group, option, value, words)                                                    \
    SPOILED((m.options.overrides = &(rt_override){group, option, value},                           \
             m.options.override_count = 1),                                                        \
            words)
    rt_parameter *w = &m.parameters[0], *b = &m.parameters[1];
    SPOILED(b->name = NULL, "name");
    SPOILED(b->name = "w", "named 'w'");
    SPOILED(b->value.data = NULL, "null");
    SPOILED(b->value.dtype = RT_INT64, "float32");
    SPOILED(b->gradient.dtype = 99, "float32");
    SPOILED(b->gradient.size++, "elements");
    SPOILED(b->value.size = b->gradient.size = UINT64_MAX / 4, "elements");
    SPOILED(b->value.data = (char *)m.values.b + 4, "aligned");
    SPOILED(w->gradient.data = (char *)m.gradients.w + 1, "aligned");
    SPOILED(b->gradient = b->value, "share memory");
    SPOILED(b->value.data = &m.values.b[1], "share memory");
    SPOILED(b->gradient.data = &m.gradients.b[1], "share memory");
    const uint64_t size = w->value.size, row[] = {1, size}, gaps[] = {0, 2};
    const uint64_t wrapping[] = {(UINT64_C(1) << 63) + 1, (UINT64_C(1) << 63) + size};
    SPOILED(w->rank = 2, "shape of 'w' is null");
    SPOILED((w->rank = RT_MOST_AXES + 1, w->shape = row), "axes");
    SPOILED((w->rank = 1, w->shape = row), "multiply out");
    SPOILED((w->rank = 2, w->shape = wrapping), "multiply out");
    SPOILED((w->rank = 2, w->shape = row, w->strides = gaps), "gaps");
    SPOILED(b->group = 1, "group");
    SPOILED(b->device.backend = RT_BACKEND_CUDA, "different devices");
    SPOILED(w->device.backend = b->device.backend = -1, "not a backend");
    SPOILED(w->device.index = b->device.index = 1, "index");
    SPOILED(b->struct_size = 0, "struct_size");
    SPOILED(m.options.struct_size = 16, "struct_size");
    SPOILED(m.options.struct_size = UINT64_MAX, "struct_size");
    for (int32_t bad = -1; bad < 100; bad += 100) {
        SPOILED(m.options.rule = bad, "rule");
        SPOILED(m.options.on_nonfinite = bad, "on_nonfinite");
        SPOILED(m.options.validation = bad, "validation");
        SPOILED(m.options.state_storage = bad, "state_storage");
        SPOILED(m.options.amsgrad = bad, "amsgrad");
        REFUSED(rt_backend_is_built(bad, &(int32_t){0}), "not a backend");
        REFUSED(rt_backend_is_available(bad, &(int32_t){0}), "not a backend");
        REFUSED(rt_stream_wait((rt_device){bad, 0}, NULL, NULL), "not a backend");
        CHECK(strcmp(rt_status_string(bad), "unknown status") == 0);
    }
    SPOILED(m.options.page_size = 0, "page_size");
    SPOILED(m.options.learning_rate = NAN, "learning_rate");
    SPOILED(m.options.beta2 = 1, "beta2");
    SPOILED(m.options.momentum = 0.9, "momentum");
    SPOILED(m.options.validation = RT_VALIDATION_NONE, "maximum_gradient_norm");
    SPOILED(m.options.group_count = 0, "group_count");
    SPOILED(m.options.group_count = UINT64_MAX, "group_count");
    SPOILED(m.options.override_count = 1, "null");
    OVERRIDDEN(0, NULL, 0, "null");
    OVERRIDDEN(0, "betta1", 0, "betta1");
    OVERRIDDEN(0, "beta1", -1, "beta1");
    OVERRIDDEN(UINT64_MAX - 1, "beta1", 0, "no group");
}

TEST(a_refused_call_leaves_the_optimizer_as_it_was) {
    model m, twin;
    model_open(&m, rt_adam_options_init);
    model_open(&twin, rt_adam_options_init);
    numbers other_values = samples(4), other_gradients = samples(5);
    arrays values, gradients;
    uint64_t count = 0;
#define REBIND_REFUSES(change, words)                                                              \
    values = arrays_of(&other_values);                                                             \
    gradients = arrays_of(&other_gradients);                                                       \
    count = 2;                                                                                     \
    change;                                                                                        \
    REFUSED(rt_adam_rebind(m.optimizer, values.of, gradients.of, count), words)
#define BOTH_REFUSE(change, words)                                                                 \
    REBIND_REFUSES((values = arrays_of(&m.values), change), words);                                \
    REFUSED(rt_adam_step_with(m.optimizer, gradients.of, count, 1, &m.stats), words)
    REBIND_REFUSES(values.of[1].data = NULL, "null");
    REBIND_REFUSES(values.of[1].dtype = RT_FLOAT32, "type");
    REBIND_REFUSES(values.of[1].size--, "elements");
    REBIND_REFUSES(gradients.of[1].data = &other_gradients.b[1], "share memory");
    BOTH_REFUSE(count = 1, "1 arrays");
    BOTH_REFUSE(gradients.of[1].size--, "elements");
    BOTH_REFUSE(gradients.of[1].dtype = RT_INT64, "float32");
    BOTH_REFUSE(gradients.of[1].data = (char *)other_gradients.b + 4, "aligned");
    BOTH_REFUSE(gradients.of[1].data = &m.values.b[1], "share memory");
    REFUSED(rt_adam_step(m.optimizer, 0, &m.stats), "gradient_scale");
    REFUSED(rt_adam_step(m.optimizer, NAN, &m.stats), "gradient_scale");
    REFUSED(rt_adam_step(m.optimizer, 1, &(rt_step_stats){0}), "struct_size");
    REFUSED(rt_adam_state_entry(m.optimizer, 0, &(rt_state_entry){0}), "struct_size");
    REFUSED(rt_adam_set_option(m.optimizer, -2, "beta1", 0), "no group");
    REFUSED(rt_adam_set_option(m.optimizer, 0, "epsilon", 0), "epsilon");
    REFUSED(rt_adam_options_init(&m.options, 8), "struct_size");
    REFUSED(rt_set_thread_count(-1), "thread count");
    OK(model_step(&m));
    OK(model_step(&twin));
    CHECK(same_models(&m, &twin));
    model_close(&m);
    model_close(&twin);
}

#define LONGER(type)                                                                               \
    struct {                                                                                       \
        type known;                                                                                \
        uint64_t later;                                                                            \
    }

/* As from a program built against a later header. */
TEST(longer_structs_work_unless_they_ask_for_more) {
    model m;
    model_init(&m, rt_adam_options_init);
    LONGER(rt_adam_options) options = {.later = 1};
    LONGER(rt_parameter) parameter = {m.parameters[0], 1};
    LONGER(rt_step_stats) stats = {{.struct_size = sizeof stats}, 1};
    LONGER(rt_state_entry) entry = {{.struct_size = sizeof entry}, 1};
    LONGER(rt_gradients) set = {gradient_set(&m.parameters[0].gradient, 1), 1};
    parameter.known.struct_size = sizeof parameter;
    set.known.struct_size = sizeof set;
    OK(rt_adam_options_init(&options.known, sizeof options));
    CHECK(options.known.struct_size == sizeof options && options.later == 0);

    double norm = 0;
    REFUSED(rt_global_gradient_norm(&set.known, &norm), "does not have");
    REFUSED(create_optimizer(&parameter.known, 1, &options.known, &m.optimizer), "does not have");
    parameter.later = set.later = 0;
    options.later = 1;
    REFUSED(create_optimizer(&parameter.known, 1, &options.known, &m.optimizer), "does not have");
    options.later = 0;

    OK(rt_global_gradient_norm(&set.known, &norm));
    OK(create_optimizer(&parameter.known, 1, &options.known, &m.optimizer));
    OK(rt_adam_step(m.optimizer, 1, &stats.known));
    OK(rt_adam_state_entry(m.optimizer, 0, &entry.known));
    CHECK(stats.known.struct_size == sizeof stats && stats.later == 0 && entry.later == 0);
    CHECK(stats.known.gradient_norm == norm && strcmp(entry.known.key, "step") == 0);
    model_close(&m);
}

TEST(each_limit_is_taken_and_one_more_is_refused) {
    static char name[RT_MOST_NAME_BYTES + 2];
    model m;
    model_init(&m, rt_adam_options_init);
    m.parameters[0].name = memset(name, 'n', RT_MOST_NAME_BYTES);
    m.options.state_storage = RT_STATE_PAGED;
    m.options.page_size = UINT64_MAX;
    OK(model_create(&m));
    OK(model_step(&m));
    model_close(&m);
    name[RT_MOST_NAME_BYTES] = 'n';
    REFUSED(model_create(&m), "is longer than 4096 bytes");

    model_init(&m, rt_adam_options_init);
    m.options.group_count = RT_MOST_PARAMETERS + 1;
    REFUSED(model_create(&m), "group_count is 16777217");
    m.options.group_count = 1;
    m.parameters[0].value.size = (UINT64_C(1) << 48) + 1;
    REFUSED(model_create(&m), "more than 2^48 elements");

    OK(rt_set_thread_count(RT_MOST_THREADS));
    REFUSED(rt_set_thread_count(RT_MOST_THREADS + 1), "[0, 1024]");
    OK(rt_set_thread_count(0));
}
