/* Exporting and loading state, and how long parameters are held. */
#include <math.h>
#include <string.h>

#include "model.h"

TEST(a_resumed_run_matches_one_that_never_stopped) {
    model m, resumed;
    model_open(&m, rt_adamw_options_init);
    OK(model_step(&m));
    numbers passed = samples(2);
    const rt_array only_w[2] = {arrays_of(&passed).of[0]};
    OK(rt_adam_step_with(m.optimizer, only_w, 2, 1, &m.stats));

    saved_state saved;
    OK(save_state(m.optimizer, &saved));
    const char *keys[] = {"step",         "exp_avg.w",    "exp_avg.b",
                          "exp_avg_sq.w", "exp_avg_sq.b", "step.b"};
    CHECK(saved.count == LENGTH(keys));
    for (uint64_t i = 0; i < saved.count; i++)
        CHECK(strcmp(saved.keys[i], keys[i]) == 0);

    model_init(&resumed, rt_adamw_options_init);
    resumed.options.state_storage = RT_STATE_PAGED;
    resumed.options.page_size = 3;
    resumed.values = m.values;
    OK(model_create(&resumed));
    OK(load_state(resumed.optimizer, &saved));
    m.gradients = resumed.gradients = samples(3);
    OK(model_step(&m));
    OK(model_step(&resumed));
    CHECK(resumed.stats.step == 3 && same_models(&m, &resumed));
    model_close(&m);
    model_close(&resumed);
}

/* Both keys and data then point into the optimizer. */
TEST(state_loads_from_its_own_entries) {
    model m;
    model_init(&m, rt_adam_options_init);
    m.options.amsgrad = 1;
    m.options.beta2 = 0.5;
    OK(model_create(&m));
    OK(model_step(&m));
    OK(model_step(&m));
    saved_state before, borrowed, after;
    OK(save_state(m.optimizer, &before));
    borrowed = before;
    for (uint64_t i = 0; i < before.count; i++) {
        rt_state_entry entry = {.struct_size = sizeof entry};
        OK(rt_adam_state_entry(m.optimizer, i, &entry));
        borrowed.keys[i] = entry.key;
        borrowed.arrays[i] = entry.array;
    }
    OK(load_state(m.optimizer, &borrowed));
    OK(save_state(m.optimizer, &after));
    CHECK(memcmp(before.data, after.data, sizeof after.data) == 0);
    model_close(&m);
}

TEST(bad_state_is_refused_and_changes_nothing) {
    model m, twin, source;
    model_open(&m, rt_adam_options_init);
    model_open(&twin, rt_adam_options_init);
    model_open(&source, rt_adam_options_init);
    OK(model_step(&source));
    saved_state s;
#define SPOILED(change, words)                                                                     \
    OK(save_state(source.optimizer, &s));                                                          \
    change;                                                                                        \
    REFUSED(load_state(m.optimizer, &s), words);                                                   \
    CHECK(same_models(&m, &twin))
    SPOILED(s.count--, "lacks 'exp_avg_sq.b'");
    SPOILED(s.count = 0, "lacks 'step'");
    SPOILED(s.keys[4] = NULL, "null");
    SPOILED(s.keys[4] = "exp_avg.b", "twice");
    SPOILED(s.keys[4] = "exp_avg_sq.c", "exp_avg_sq.c");
    SPOILED(s.keys[4] = "max_exp_avg_sq.b", "max_exp_avg_sq.b");
    SPOILED(s.keys[4] = "", "no state");
    SPOILED(s.arrays[4].data = NULL, "null");
    SPOILED(s.arrays[4].data = (char *)s.data[4] + 4, "aligned");
    SPOILED(s.arrays[4].size--, "elements");
    SPOILED(s.arrays[4].dtype = RT_INT64, "float32");
    SPOILED(s.arrays[0].dtype = RT_FLOAT64, "int64");
    SPOILED(memset(s.data[0], 0xff, 8), "at least 0");
    SPOILED(s.data[4][2] = NAN, "element 2");
    SPOILED(s.data[4][2] = -1, "negative");
    SPOILED((s.arrays[1].dtype = RT_FLOAT64, s.data[1][36] = 1e39), "does not fit float32");

    REFUSED(rt_adam_read_state(m.optimizer, "exp_avg.w", &s.arrays[2]), "wrong size or type");
    REFUSED(rt_adam_state_entry(m.optimizer, 5,
                                &(rt_state_entry){.struct_size = sizeof(rt_state_entry)}),
            "no state entry 5");
    model_close(&m);
    model_close(&twin);
    model_close(&source);
}

TEST(the_step_count_does_not_wrap) {
    model m;
    model_open(&m, rt_sgd_options_init);
    int64_t count = INT64_MAX - 1;
    OK(rt_adam_load_state(m.optimizer, &(const char *){"step"}, &(rt_array){&count, 1, RT_INT64},
                          1));
    OK(model_step(&m));
    CHECK(m.stats.step == INT64_MAX);
    FAILS(model_step(&m), RT_ERROR_OVERFLOW, "step count");
    model_close(&m);
}

static void count_release(void *count) { ++*(int *)count; }

TEST(the_last_holder_releases_a_parameter_once) {
    for (int last = 0; last < 3; last++) {
        model m;
        model_init(&m, rt_adam_options_init);
        int releases = 0;
        char name[] = "w";
        rt_parameter parameter = m.parameters[0];
        parameter.name = name;
        parameter.release = count_release;
        parameter.owner = &releases;

        rt_parameter_list *list = NULL;
        rt_adam *optimizers[2], *refused = NULL;
        OK(rt_parameter_list_create(&list));
        OK(rt_parameter_list_add(list, &parameter));
        name[0] = '\0';
        REFUSED(rt_parameter_list_add(list, &parameter), "empty name");
        OK(rt_adam_create(list, &m.options, &optimizers[0]));
        OK(rt_adam_create(list, &m.options, &optimizers[1]));
        m.values.w[0] = NAN;
        FAILS(rt_adam_create(list, &m.options, &refused), RT_ERROR_NONFINITE, "'w'");
        CHECK(!refused);
        for (int turn = 1; turn <= 3; turn++) {
            const int holder = (last + turn) % 3;
            CHECK(releases == 0);
            OK(holder == 2 ? rt_parameter_list_release(list) : rt_adam_release(optimizers[holder]));
        }
        CHECK(releases == 1);
    }
}
