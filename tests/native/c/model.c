#include "model.h"

#include <stdio.h>
#include <string.h>

double sample(int seed, uint64_t index) {
    return ((double)((index * 7919 + (uint64_t)seed * 104729) % 1021) - 510.5) / 512;
}

numbers samples(int seed) {
    numbers made = {0};
    for (int i = 0; i < W_SIZE; i++)
        made.w[i] = (float)sample(seed, i);
    for (int i = 0; i < B_SIZE; i++)
        made.b[i] = sample(seed, W_SIZE + i);
    return made;
}

arrays arrays_of(numbers *numbers) {
    return (arrays){{{numbers->w, W_SIZE, RT_FLOAT32}, {numbers->b, B_SIZE, RT_FLOAT64}}};
}

bool same_numbers(const numbers *a, const numbers *b) { return memcmp(a, b, sizeof *a) == 0; }

bool all_zero(const numbers *checked) { return same_numbers(checked, &(numbers){0}); }

rt_gradients gradient_set(const rt_array *arrays, uint64_t count) {
    return (rt_gradients){.struct_size = sizeof(rt_gradients), .arrays = arrays, .count = count};
}

void model_init(model *made, options_init *init) {
    *made = (model){
        .values = samples(0), .gradients = samples(1), .stats.struct_size = sizeof made->stats};
    for (int i = 0; i < 2; i++)
        made->parameters[i] = (rt_parameter){.struct_size = sizeof(rt_parameter),
                                             .name = i == 0 ? "w" : "b",
                                             .value = arrays_of(&made->values).of[i],
                                             .gradient = arrays_of(&made->gradients).of[i]};
    OK(init(&made->options, sizeof made->options));
}

void model_init_named(model *made, const char *rule) {
    static const uint64_t shapes[2][2] = {{W_SIZE, 1}, {1, B_SIZE}};
    model_init(made, rt_adam_options_init);
    OK(rt_rule_options_init(&made->options, sizeof made->options, rule));
    for (int i = 0; i < 2; i++)
        made->parameters[i].rank = 2, made->parameters[i].shape = shapes[i];
}

rt_status create_optimizer(const rt_parameter *parameters, uint64_t count,
                           const rt_adam_options *options, rt_adam **optimizer) {
    rt_parameter_list *list = NULL;
    rt_status status = rt_parameter_list_create(&list);
    for (uint64_t i = 0; i < count && status == RT_OK; i++)
        status = rt_parameter_list_add(list, &parameters[i]);
    if (status == RT_OK)
        status = rt_adam_create(list, options, optimizer);
    if (list)
        OK(rt_parameter_list_release(list));
    return status;
}

rt_status model_create(model *model) {
    return create_optimizer(model->parameters, 2, &model->options, &model->optimizer);
}

void model_open(model *model, options_init *init) {
    model_init(model, init);
    OK(model_create(model));
}

rt_status model_step(model *model) { return rt_adam_step(model->optimizer, 1, &model->stats); }

void model_close(model *model) { OK(rt_adam_release(model->optimizer)); }

rt_guard guard_of(const model *model) {
    rt_guard guard = {.struct_size = sizeof guard};
    OK(rt_adam_get_guard(model->optimizer, &guard));
    return guard;
}

bool same_guards(rt_guard a, rt_guard b) { return memcmp(&a, &b, sizeof a) == 0; }

rt_status save_state(rt_adam *optimizer, saved_state *saved) {
    memset(saved, 0, sizeof *saved);
    const rt_status status = rt_adam_state_entry_count(optimizer, &saved->count);
    CHECK(saved->count <= MOST_ENTRIES);
    for (uint64_t i = 0; i < saved->count; i++) {
        rt_state_entry entry = {.struct_size = sizeof entry};
        OK(rt_adam_state_entry(optimizer, i, &entry));
        snprintf(saved->texts[i], sizeof saved->texts[i], "%s", entry.key);
        saved->keys[i] = saved->texts[i];
        saved->arrays[i] = (rt_array){saved->data[i], entry.array.size, entry.array.dtype};
        OK(rt_adam_read_state(optimizer, entry.key, &saved->arrays[i]));
    }
    return status;
}

rt_status load_state(rt_adam *optimizer, const saved_state *saved) {
    return rt_adam_load_state(optimizer, saved->keys, saved->arrays, saved->count);
}

bool same_models(model *a, model *b) {
    saved_state of_a, of_b;
    OK(save_state(a->optimizer, &of_a));
    OK(save_state(b->optimizer, &of_b));
    return same_numbers(&a->values, &b->values) && same_numbers(&a->gradients, &b->gradients) &&
           memcmp(of_a.texts, of_b.texts, sizeof of_a.texts) == 0 &&
           memcmp(of_a.data, of_b.data, sizeof of_a.data) == 0;
}
