/* A libFuzzer target. Its input chooses parameters, options and a sequence of calls, often wrong.
 * A call that fails must change nothing. A checked step that succeeds must leave finite numbers,
 * and the very ones that an optimizer freshly loaded with the same state gives. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "fuzz_world.h"

static const char *const names[MOST_TENSORS] = {"w", "step", "a.b"};
static const char *const option_names[] = {"weight_decay",
                                           "learning_rate",
                                           "learning_rate_scale",
                                           "maximize",
                                           "beta1",
                                           "beta2",
                                           "epsilon",
                                           "amsgrad",
                                           "momentum",
                                           "dampening",
                                           "nesterov",
                                           "alpha",
                                           "centered",
                                           "learning_rate_decay",
                                           "initial_accumulator_value",
                                           "maximum_gradient_norm",
                                           "spike_factor",
                                           "max_consecutive_skips",
                                           "",
                                           NULL};

typedef struct trainee {
    rt_adam *optimizer;
    rt_array values[MOST_TENSORS], gradients[MOST_TENSORS];
} trainee;

static trainee own;
static uint64_t count, groups[MOST_TENSORS];
static rt_adam_options options;
static rt_override overrides[2];
static bool are_options_as_made, has_option[LENGTH(option_names)];

/* ---- Drawing arguments ----------------------------------------------------------------------- */

static void draw_options(void) {
    static const uint64_t page_sizes[] = {64, 1, 3, 16, 128, 4096, UINT64_MAX, 0};
    rt_adam_options *o = &options;
    int32_t rule_count = 0;
    rt_rule_info rule = {.struct_size = sizeof rule};
    OK(rt_rule_count(&rule_count));
    OK(rt_describe_rule((rt_rule)draw((uint64_t)rule_count), &rule));
    OK(rt_rule_options_init(o, sizeof *o, rule.name));
    o->on_nonfinite = (int32_t)draw(2);
    o->validation = (int32_t)draw(3);
    o->state_storage = (int32_t)draw(3);
    o->state_precision = (int32_t)draw(3);
    o->page_size = PICK(page_sizes);
    o->group_count = 1 + draw(2);
    o->maximum_gradient_norm = draw(2) ? draw_number(1) : INFINITY;
    o->spike_factor = draw(4) == 3 ? INFINITY : draw_number(20);
    o->max_consecutive_skips = draw(4);
    o->learning_rate = draw_number(o->learning_rate);
    o->weight_decay = draw_number(o->weight_decay);
    if (o->rule == RT_RULE_SGD) {
        o->momentum = draw(2) ? draw_number(0.9) : 0;
        o->nesterov = draw(4) == 3;
    } else if (o->rule == RT_RULE_RMSPROP) {
        o->momentum = draw(2) ? draw_number(0.9) : 0;
        o->alpha = draw_number(o->alpha), o->epsilon = draw_number(o->epsilon);
        o->centered = (int32_t)draw(2);
    } else if (o->rule == RT_RULE_ADAM || o->rule == RT_RULE_ADAMW) {
        o->beta1 = draw_number(o->beta1), o->beta2 = draw_number(o->beta2);
        o->epsilon = draw_number(o->epsilon);
        o->amsgrad = (int32_t)draw(2);
    }
    o->overrides = overrides;
    o->override_count = draw(3);
    for (uint64_t i = 0; i < o->override_count; i++)
        overrides[i] = (rt_override){draw(3) - 1, PICK(option_names), draw_number(0.5)};
    if (rarely()) { /* any byte of a field that is not an address or the length of an array */
        const size_t first = offsetof(rt_adam_options, learning_rate);
        const size_t at = draw(2) ? 8 + draw(32) : first + draw(80);
        ((uint8_t *)o)[at] = (uint8_t)draw(256);
    }
}

/* Mostly one that suits the parameter. */
static rt_array draw_gradient(uint64_t i) {
    if (rarely())
        return draw(2) ? own.values[draw(count)] : own.gradients[draw(count)];
    if (draw(8) == 7)
        return (rt_array){0};
    const rt_dtype type = rarely() ? (rt_dtype)draw(8) : draw_float_type();
    const rt_array gradient = new_array(own.values[i].size + rarely(), type);
    fill(gradient);
    return gradient;
}

static void spoil(state *spoiled) {
    for (unsigned left = draw(4); left > 0 && spoiled->count > 0; left--) {
        const unsigned i = draw(spoiled->count);
        rt_array *array = &spoiled->arrays[i];
        switch (draw(8)) {
        case 0: fill(*array = new_array(array->size, draw_float_type())); break;
        case 1: fill(*array = new_array(array->size + draw(2), (rt_dtype)draw(8))); break;
        case 2: spoiled->keys[i] = spoiled->keys[draw(spoiled->count)]; break;
        case 3: spoiled->texts[i][draw(KEY_BYTES - 1)] = (char)draw(256); break;
        case 4: spoiled->count--; break;
        case 5: array->data = NULL; break;
        default: fill(*array);
        }
    }
}

/* ---- Observing ------------------------------------------------------------------------------- */

static uint64_t mix_arrays(uint64_t hash, const rt_array *arrays) {
    for (uint64_t i = 0; i < count; i++)
        hash = mix(hash, arrays[i].data, bytes_of(arrays[i]));
    return hash;
}

static uint64_t hash_of_outcome(const trainee *t) {
    state now;
    read_state(t->optimizer, &now);
    return mix_arrays(hash_of_state(&now), t->values);
}

static rt_guard guard_of(const trainee *t) {
    rt_guard guard = {.struct_size = sizeof guard};
    OK(rt_adam_get_guard(t->optimizer, &guard));
    return guard;
}

static uint64_t hash_of_guard(uint64_t hash, const trainee *t) {
    const rt_guard guard = guard_of(t);
    return mix(hash, &guard, sizeof guard);
}

static uint64_t hash_of_all(void) {
    int64_t counts[2];
    OK(rt_adam_skipped_step_count(own.optimizer, &counts[0]));
    OK(rt_adam_slow_step_count(own.optimizer, &counts[1]));
    double numbers[3][LENGTH(option_names) - 2] = {0};
    for (int64_t group = RT_ALL_GROUPS; group < (int64_t)options.group_count; group++)
        for (size_t i = 0; i < LENGTH(*numbers); i++)
            if (has_option[i])
                (void)rt_adam_get_option(own.optimizer, group, option_names[i],
                                         &numbers[group + 1][i]);
    const uint64_t hash = hash_of_guard(mix_arrays(hash_of_outcome(&own), own.gradients), &own);
    return mix(mix(hash, counts, sizeof counts), numbers, sizeof numbers);
}

#define ALL_OR_NOTHING(status, call)                                                               \
    const uint64_t before = hash_of_all();                                                         \
    const rt_status status = (call);                                                               \
    CHECK(status == RT_OK || (*rt_last_error() && hash_of_all() == before))

/* ---- The calls ------------------------------------------------------------------------------- */

static rt_status create(trainee *t, const rt_adam_options *chosen) {
    rt_parameter_list *list = NULL;
    OK(rt_parameter_list_create(&list));
    for (uint64_t i = 0; i < count; i++)
        OK(rt_parameter_list_add(list, &(rt_parameter){.struct_size = sizeof(rt_parameter),
                                                       .name = names[i],
                                                       .value = t->values[i],
                                                       .gradient = t->gradients[i],
                                                       .group = groups[i]}));
    const rt_status status = rt_adam_create(list, chosen, &t->optimizer);
    OK(rt_parameter_list_release(list));
    return status;
}

/* A copy that has been through export and load, in the other kind of storage, if there can be. */
static bool resume(trainee *twin) {
    if (!are_options_as_made || options.state_storage == RT_STATE_BOUND ||
        options.validation == RT_VALIDATION_NONE)
        return false;
    rt_adam_options other = options;
    other.state_storage = !options.state_storage, other.page_size = RT_BLOCK_SIZE;
    for (uint64_t i = 0; i < count; i++)
        twin->values[i] = new_array(own.values[i].size, own.values[i].dtype);
    OK(create(twin, &other));
    for (uint64_t i = 0; i < count; i++)
        memcpy(twin->values[i].data, own.values[i].data, bytes_of(own.values[i]));
    state saved;
    read_state(own.optimizer, &saved);
    OK(rt_adam_load_state(twin->optimizer, saved.keys, saved.arrays, saved.count));
    const rt_guard guard = guard_of(&own);
    OK(rt_adam_set_guard(twin->optimizer, &guard));
    CHECK(hash_of_outcome(twin) == hash_of_outcome(&own));
    return true;
}

static rt_status step_in_phases(const rt_array *passed, double scale, rt_step_stats *stats) {
    rt_tally tally = {.struct_size = sizeof tally};
    if (!rarely())
        (void)rt_adam_measure(own.optimizer, passed, count, scale, &tally);
    if (rarely()) /* what another participant might add */
        tally.survey[draw(RT_SURVEY_LENGTH)] += fabs(draw_number(1));
    if ((tally.survey[RT_TALLY_UNPROVED] > 0) != rarely())
        (void)rt_adam_agree(own.optimizer, &tally);
    tally.verdict[RT_TALLY_NONFINITE] += rarely();
    return rt_adam_apply(own.optimizer, &tally, stats);
}

static void check_success(const rt_array *gradients, const bool *was_finite) {
    state now;
    read_state(own.optimizer, &now);
    for (uint64_t i = 0; i < now.count; i++)
        CHECK(is_finite(now.arrays[i]));
    for (uint64_t i = 0; i < count; i++)
        CHECK(is_finite(own.values[i]) ||
              (!was_finite[i] &&
               (!gradients[i].data || options.validation == RT_VALIDATION_GRADIENTS)));
}

static void check_norms(const rt_array *gradients, const rt_step_stats *stats) {
    double norms[MOST_TENSORS];
    const char *text = NULL;
    OK(rt_adam_gradient_norms(own.optimizer, norms, count));
    for (uint64_t i = 0; i < count; i++)
        CHECK(gradients[i].data ? stats->skipped || isfinite(norms[i]) : norms[i] == 0);
    OK(rt_explain_gradient_norms(names, norms, count, &text));
    OK(rt_adam_explain_skip(own.optimizer, &text));
    CHECK(*text || !stats->skipped);
}

static rt_status step_in_one_call(const rt_array *passed, double scale, rt_step_stats *stats) {
    if (draw(4) == 3)
        return rt_adam_step_together(&own.optimizer, 1, passed, count, scale, stats);
    return passed ? rt_adam_step_with(own.optimizer, passed, count, scale, stats)
                  : rt_adam_step(own.optimizer, scale, stats);
}

static void step(void) {
    const bool is_phased = draw(4) == 3, is_passed = draw(2);
    const double scale = draw_number(1);
    rt_array drawn[MOST_TENSORS];
    bool was_finite[MOST_TENSORS];
    for (uint64_t i = 0; i < count; i++) {
        drawn[i] = is_passed ? draw_gradient(i) : own.gradients[i];
        if (!is_passed)
            fill(drawn[i]);
        was_finite[i] = is_finite(own.values[i]);
    }
    rt_step_stats stats = {.struct_size = sizeof stats}, twin_stats = stats;
    trainee twin = {0};
    const bool has_twin = !is_phased && resume(&twin);
    const rt_status twin_status =
        has_twin ? rt_adam_step_with(twin.optimizer, drawn, count, scale, &twin_stats) : RT_OK;

    const uint64_t outcome = hash_of_outcome(&own), gradients = mix_arrays(1, drawn);
    const rt_array *passed = is_passed ? drawn : NULL;
    ALL_OR_NOTHING(status, (is_phased ? step_in_phases : step_in_one_call)(passed, scale, &stats));
    if (status == RT_OK && options.validation != RT_VALIDATION_NONE)
        check_norms(drawn, &stats);
    CHECK(!is_passed || mix_arrays(1, drawn) == gradients);
    for (uint64_t i = 0; status == RT_OK && !is_passed && i < count; i++)
        CHECK(is_zero(drawn[i]));
    if (status == RT_OK && stats.skipped)
        CHECK(hash_of_outcome(&own) == outcome);
    else if (status == RT_OK && options.validation != RT_VALIDATION_NONE)
        check_success(drawn, was_finite);
    if (has_twin && status != RT_ERROR_INVALID_ARGUMENT) /* overlap is no fault of the twin's */
        CHECK(status == twin_status && hash_of_guard(hash_of_outcome(&twin), &twin) ==
                                           hash_of_guard(hash_of_outcome(&own), &own));
    if (has_twin)
        OK(rt_adam_release(twin.optimizer));
}

static void load(void) {
    state loaded;
    read_state(own.optimizer, &loaded);
    if (draw(4) == 3) {
        static const int64_t counts[] = {0, 1, 1000, INT64_MAX - 1, INT64_MAX, -1};
        const rt_array own_count = new_array(1, RT_INT64);
        *(int64_t *)loaded.arrays[0].data = PICK(counts), *(int64_t *)own_count.data = PICK(counts);
        if (draw(2))
            add_entry(&loaded, "step.w", own_count);
    }
    spoil(&loaded);
    ALL_OR_NOTHING(status,
                   rt_adam_load_state(own.optimizer, loaded.keys, loaded.arrays, loaded.count));
}

static void add_field(state *to, const char *field, uint64_t i, rt_array array) {
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%s.%s", field, names[i]);
    add_entry(to, key, array);
}

static void bind(void) {
    state bound = {0};
    rt_field_info field = {.struct_size = sizeof field};
    for (uint64_t i = 0; i < count; i++)
        for (uint64_t index = 0;
             rt_describe_state_field(options.rule, own.values[i].dtype, options.state_precision,
                                     own.values[i].size, index, &field) == RT_OK;
             index++)
            add_field(&bound, field.name, i, new_array(field.size, field.dtype));
    spoil(&bound);
    ALL_OR_NOTHING(status,
                   rt_adam_bind_state(own.optimizer, bound.keys, bound.arrays, bound.count));
}

static void rebind(void) {
    trainee moved = own;
    const uint64_t i = draw(count);
    moved.gradients[i] = draw_gradient(i);
    if (draw(2))
        moved.values[i] =
            rarely() ? draw_gradient(i) : new_array(own.values[i].size, own.values[i].dtype);
    ALL_OR_NOTHING(status, rt_adam_rebind(own.optimizer, moved.values, moved.gradients, count));
    if (status == RT_OK)
        own = moved;
}

static void set_option(void) {
    const int64_t group = (int64_t)draw(4) - 1;
    const char *name = PICK(option_names);
    ALL_OR_NOTHING(status, rt_adam_set_option(own.optimizer, group, name, draw_number(1)));
    are_options_as_made &= status != RT_OK;
}

/* An input is too short to teach the guard a scale by steps alone. */
static void set_guard(void) {
    static const int64_t counts[] = {20, 19, 0, 1, INT64_MAX, -1};
    rt_guard guard = {.struct_size = sizeof guard, .reference = draw_number(0.01)};
    guard.measured_steps = PICK(counts);
    guard.spike_count = PICK(counts);
    guard.consecutive_skips = PICK(counts);
    ALL_OR_NOTHING(status, rt_adam_set_guard(own.optimizer, &guard));
}

static void clip(void) {
    const rt_gradients set = {.struct_size = sizeof set, .arrays = own.gradients, .count = count};
    fill(own.gradients[draw(count)]);
    double norm = 0;
    ALL_OR_NOTHING(status, draw(2) ? rt_clip_gradient_norm(&set, draw_number(1), &norm)
                                   : rt_clip_gradient_value(&set, draw_number(1)));
    for (uint64_t i = 0; status == RT_OK && i < count; i++)
        CHECK(is_finite(own.gradients[i]));
}

static void overwrite_value(void) { fill(own.values[draw(count)]); }

static void zero_gradients(void) { OK(rt_adam_zero_gradients(own.optimizer)); }

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static const uint64_t sizes[] = {3, 1, 0, 17, 64, 65, 130};
    static void (*const calls[])(void) = {step,          step,      step, step,
                                          load,          load,      bind, rebind,
                                          set_option,    set_guard, clip, overwrite_value,
                                          zero_gradients};
    begin_input(bytes, size);
    draw_options();
    count = 1 + draw(MOST_TENSORS);
    own = (trainee){0};
    for (uint64_t i = 0; i < count; i++) {
        groups[i] = draw(options.group_count) + rarely();
        fill(own.values[i] = new_array(PICK(sizes), draw_float_type()));
        own.gradients[i] = draw_gradient(i);
    }
    are_options_as_made = true;
    if (create(&own, &options) == RT_OK) {
        for (size_t i = 0; i < LENGTH(option_names); i++)
            has_option[i] =
                !rt_adam_get_option(own.optimizer, RT_ALL_GROUPS, option_names[i], &(double){0});
        if (options.state_storage == RT_STATE_BOUND)
            bind();
        for (int left = 32; left > 0 && has_input(); left--)
            PICK(calls)();
        OK(rt_adam_release(own.optimizer));
    }
    free_arrays();
    return 0;
}
