/* A libFuzzer target. Its input chooses parameters, options and a sequence of calls, often wrong.
 * A call that fails must change nothing. A checked step that succeeds must leave finite numbers,
 * and the very ones that an optimizer freshly loaded with the same state gives. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "fuzz_arguments.h"

static const char *const names[MOST_TENSORS] = {"w", "step", "a.b"};

typedef struct trainee {
    rt_adam *optimizer;
    rt_array values[MOST_TENSORS], gradients[MOST_TENSORS];
} trainee;

static trainee own;
static uint64_t count, groups[MOST_TENSORS];
static rt_adam_options options;
static shape shapes[MOST_TENSORS];
static rt_products products;
static bool are_options_as_made;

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

static rt_array draw_passed_gradient(uint64_t i) {
    return draw(8) == 7 ? draw_sparse_rows(own.values[i].size) : draw_gradient(i);
}

/* ---- Observing ------------------------------------------------------------------------------- */

static uint64_t mix_arrays(uint64_t hash, const rt_array *arrays) {
    for (uint64_t i = 0; i < count; i++) {
        const rt_array numbers = numbers_of(arrays[i]);
        hash = mix(hash, numbers.data, bytes_of(numbers));
    }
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

static uint64_t mix_option(uint64_t hash, int64_t group, const char *name) {
    double value = 0;
    OK(rt_adam_get_option(own.optimizer, group, name, &value));
    return mix(hash, &value, sizeof value);
}

static uint64_t mix_options(uint64_t hash) {
    for (uint64_t i = describe_rule(options.rule).option_count; i-- > 0;) {
        const rt_option_info option = describe_option(options.rule, i);
        for (int64_t group = RT_ALL_GROUPS; group < (int64_t)options.group_count; group++)
            if (group == RT_ALL_GROUPS ? option.is_for_optimizer : option.is_for_groups)
                hash = mix_option(hash, group, option.name);
    }
    hash = mix_option(hash, RT_ALL_GROUPS, "spike_factor");
    return mix_option(hash, RT_ALL_GROUPS, "max_consecutive_skips");
}

static uint64_t hash_of_all(void) {
    int64_t counts[2];
    OK(rt_adam_skipped_step_count(own.optimizer, &counts[0]));
    OK(rt_adam_slow_step_count(own.optimizer, &counts[1]));
    const uint64_t hash = hash_of_guard(mix_arrays(hash_of_outcome(&own), own.gradients), &own);
    return mix_options(mix(hash, counts, sizeof counts));
}

/* Which of the values and their averages are finite. Only those may be otherwise in a checked run.
 */
typedef struct health {
    bool of_value[MOST_TENSORS], of_average[MOST_TENSORS], of_other_state;
} health;

static health health_now(void) {
    health found = {.of_other_state = true};
    state now;
    read_state(own.optimizer, &now);
    for (uint64_t i = 0; i < count; i++)
        found.of_value[i] = is_finite(own.values[i]), found.of_average[i] = true;
    for (uint64_t entry = 0; entry < now.count; entry++) {
        bool *is_well = &found.of_other_state;
        for (uint64_t i = 0; strncmp(now.keys[entry], "ema.", 4) == 0 && i < count; i++)
            if (strcmp(now.keys[entry] + 4, names[i]) == 0)
                is_well = &found.of_average[i];
        *is_well &= is_finite(now.arrays[entry]);
    }
    return found;
}

#define ALL_OR_NOTHING(status, call)                                                               \
    const uint64_t before = hash_of_all();                                                         \
    const rt_status status = (call);                                                               \
    CHECK(status == RT_OK || (*rt_last_error() && hash_of_all() == before))

/* ---- The calls ------------------------------------------------------------------------------- */

static rt_status create(trainee *t, const rt_adam_options *chosen) {
    rt_parameter_list *list = NULL;
    OK(rt_parameter_list_create(&list));
    rt_status status = RT_OK;
    for (uint64_t i = 0; status == RT_OK && i < count; i++)
        status = rt_parameter_list_add(list, &(rt_parameter){.struct_size = sizeof(rt_parameter),
                                                             .name = names[i],
                                                             .value = t->values[i],
                                                             .gradient = t->gradients[i],
                                                             .group = groups[i],
                                                             .rank = shapes[i].rank,
                                                             .shape = shapes[i].lengths,
                                                             .strides = shapes[i].strides});
    if (status == RT_OK)
        status = rt_adam_create(list, chosen, &t->optimizer);
    OK(rt_parameter_list_release(list));
    products.context = t->optimizer;
    if (status == RT_OK && describe_rule(chosen->rule).needs_products)
        OK(rt_adam_set_products(t->optimizer, &products));
    return status;
}

/* A copy that has been through export and load, in the other kind of storage, if there can be. */
static bool resume(trainee *twin) {
    if (!are_options_as_made || options.state_storage == RT_STATE_BOUND ||
        options.validation == RT_VALIDATION_NONE)
        return false;
    rt_adam_options other = options;
    if (!has_factors(options.rule))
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

/* As a rank does that finds its own directions, or is sent any numbers for them. */
static void find_directions(rt_tally *tally) {
    rt_array arrays[MOST_TENSORS];
    rt_direction wholes[MOST_TENSORS];
    for (uint64_t i = 0; i < count; i++) {
        const bool is_double = (own.values[i].dtype == RT_FLOAT64) != rarely();
        arrays[i] = new_array(own.values[i].size, is_double ? RT_FLOAT64 : RT_BFLOAT16);
        wholes[i] = (rt_direction){arrays[i], groups[i], shapes[i].rank, shapes[i].lengths,
                                   shapes[i].strides};
    }
    int32_t is_wanted = 0;
    (void)rt_adam_look_ahead(own.optimizer, tally, arrays, count, &is_wanted);
    if (draw(4) == 3)
        fill(arrays[draw(count)]);
    if (is_wanted && !rarely() && rt_adam_orthogonalize(own.optimizer, wholes, count) != RT_OK)
        tally->verdict[RT_TALLY_FAILED] += 1;
}

static rt_status step_in_phases(const rt_array *passed, double scale, rt_step_stats *stats) {
    rt_tally tally = {.struct_size = sizeof tally};
    if (!rarely())
        (void)rt_adam_measure(own.optimizer, passed, count, scale, &tally);
    if (rarely()) /* what another participant might add */
        tally.survey[draw(RT_SURVEY_LENGTH)] += fabs(draw_number(1));
    if (describe_rule(options.rule).needs_products ? draw(2) : rarely())
        find_directions(&tally);
    if ((tally.survey[RT_TALLY_UNPROVED] > 0) != rarely())
        (void)rt_adam_agree(own.optimizer, &tally);
    tally.verdict[RT_TALLY_NONFINITE] += rarely();
    return rt_adam_apply(own.optimizer, &tally, stats);
}

static void check_success(const rt_array *gradients, const health *before) {
    const health now = health_now();
    CHECK(now.of_other_state);
    for (uint64_t i = 0; i < count; i++) {
        const bool is_read = gradients[i].data && gradients[i].dtype != RT_SPARSE_ROWS &&
                             options.validation != RT_VALIDATION_GRADIENTS;
        CHECK(now.of_value[i] || (!before->of_value[i] && !is_read));
        CHECK(now.of_average[i] || !before->of_average[i] || !before->of_value[i]);
    }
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
    rt_step_stats *asked = options.capturable && draw(2) ? NULL : stats;
    const rt_status status = passed ? rt_adam_step_with(own.optimizer, passed, count, scale, asked)
                                    : rt_adam_step(own.optimizer, scale, asked);
    if (status == RT_OK && !asked)
        OK(rt_adam_last_step(own.optimizer, stats));
    return status;
}

static void step(void) {
    const bool is_phased = draw(4) == 3, is_passed = draw(2);
    const double scale = draw_number(1);
    rt_array drawn[MOST_TENSORS];
    for (uint64_t i = 0; i < count; i++) {
        drawn[i] = is_passed ? draw_passed_gradient(i) : own.gradients[i];
        if (!is_passed)
            fill(drawn[i]);
    }
    const health was = health_now();
    rt_step_stats stats = {.struct_size = sizeof stats}, twin_stats = stats;
    trainee twin = {0};
    const bool has_twin = !is_phased && resume(&twin);
    const rt_status twin_status =
        has_twin ? rt_adam_step_with(twin.optimizer, drawn, count, scale, &twin_stats) : RT_OK;

    const uint64_t outcome = hash_of_outcome(&own), gradients = mix_arrays(1, drawn);
    const rt_array *passed = is_passed ? drawn : NULL;
    fail_product_after(rarely() ? (int)draw(32) : -1);
    ALL_OR_NOTHING(status, (is_phased ? step_in_phases : step_in_one_call)(passed, scale, &stats));
    fail_product_after(-1);
    if (status == RT_OK && options.validation != RT_VALIDATION_NONE)
        check_norms(drawn, &stats);
    CHECK(!is_passed || mix_arrays(1, drawn) == gradients);
    for (uint64_t i = 0; status == RT_OK && !is_passed && i < count; i++)
        CHECK(is_zero(drawn[i]));
    if (status == RT_OK && stats.skipped)
        CHECK(hash_of_outcome(&own) == outcome);
    else if (status == RT_OK && options.validation != RT_VALIDATION_NONE)
        check_success(drawn, &was);
    /* Overlap and a failed product are no faults of the twin's. */
    if (has_twin && status != RT_ERROR_INVALID_ARGUMENT && status != RT_ERROR_PRODUCT)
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
             index++) {
            const int64_t size = size_of_field(options.rule, &field, &shapes[i]);
            if (size >= 0)
                add_field(&bound, field.name, i, new_array(size, field.dtype));
        }
    if (draw(4) == 3) {
        const char *name = NULL;
        const rt_array number = new_array(1, RT_FLOAT64);
        *(double *)number.data = draw_number(1);
        OK(rt_describe_running_number(options.rule, draw(describe_rule(options.rule).running_count),
                                      &name));
        add_field(&bound, name, draw(count), number);
    }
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
    const rt_override to = draw_override(options.rule, options.group_count);
    ALL_OR_NOTHING(status,
                   rt_adam_set_option(own.optimizer, (int64_t)to.group, to.option, to.value));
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

static void set_mode(void) {
    const health was = health_now();
    const rt_mode mode = rarely() ? 2 : (rt_mode)draw(2);
    ALL_OR_NOTHING(status, rt_adam_set_mode(own.optimizer, mode));
    const health now = health_now();
    for (uint64_t i = 0; options.validation != RT_VALIDATION_NONE && i < count; i++)
        CHECK(now.of_value[i] || !was.of_value[i]);
    if (!rarely()) /* or most later steps would be refused */
        (void)rt_adam_set_mode(own.optimizer, RT_MODE_TRAIN);
}

static rt_status copy_full_values(rt_array *full) {
    for (uint64_t i = 0; i < count; i++) {
        const bool is_double = own.values[i].dtype == RT_FLOAT64 || draw(2);
        full[i] = new_array(own.values[i].size, is_double ? RT_FLOAT64 : RT_FLOAT32);
    }
    if (rarely())
        full[draw(count)] = draw(2) ? own.values[draw(count)] : (rt_array){0};
    return rt_adam_full_values(own.optimizer, full, count);
}

static void read_full_values(void) {
    const uint64_t before = hash_of_all();
    rt_array full[MOST_TENSORS];
    const rt_status status = copy_full_values(full);
    for (uint64_t i = 0; status == RT_OK && i < count; i++)
        CHECK(!full[i].data || is_finite(full[i]) == is_finite(own.values[i]));
    CHECK(hash_of_all() == before);
}

static void visit_average(void) {
    ALL_OR_NOTHING(status, rt_adam_swap_in_average(own.optimizer));
    if (status == RT_OK) {
        rt_step_stats stats = {.struct_size = sizeof stats};
        rt_array full[MOST_TENSORS];
        (void)copy_full_values(full);
        (void)rt_adam_set_mode(own.optimizer, RT_MODE_EVAL);
        CHECK((draw(2) ? step_in_phases : step_in_one_call)(NULL, 1, &stats) != RT_OK);
        CHECK(rt_adam_swap_in_average(own.optimizer) != RT_OK);
    }
    OK(rt_adam_swap_out_average(own.optimizer));
    CHECK(hash_of_all() == before);
}

static void overwrite_value(void) { fill(own.values[draw(count)]); }

static void zero_gradients(void) { OK(rt_adam_zero_gradients(own.optimizer)); }

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static void (*const calls[])(void) = {step,
                                          step,
                                          step,
                                          step,
                                          step,
                                          step,
                                          load,
                                          load,
                                          bind,
                                          rebind,
                                          set_option,
                                          set_guard,
                                          clip,
                                          overwrite_value,
                                          zero_gradients,
                                          set_mode,
                                          read_full_values,
                                          visit_average};
    begin_input(bytes, size);
    const rt_rule rule = draw_options(&options);
    products = draw_products();
    count = 1 + draw(MOST_TENSORS);
    own = (trainee){0};
    for (uint64_t i = 0; i < count; i++) {
        groups[i] = draw(options.group_count) + rarely();
        shapes[i] = draw_shape(rule);
        fill(own.values[i] = new_array(shapes[i].size, draw_float_type()));
        own.gradients[i] = draw_gradient(i);
    }
    are_options_as_made = true;
    if (create(&own, &options) == RT_OK) {
        if (options.state_storage == RT_STATE_BOUND)
            bind();
        for (int left = 32; left > 0 && has_input(); left--)
            PICK(calls)();
        (void)rt_adam_swap_in_average(own.optimizer); /* whose copy a release has to free too */
        OK(rt_adam_release(own.optimizer));
    }
    free_arrays();
    return 0;
}
