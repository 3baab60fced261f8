/* Fails each of the library's allocations in turn. The linker sends them here with --wrap. */
#include <stddef.h>
#include <stdio.h>

#include "bound.h"
#include "products.h"

static _Thread_local int64_t allocations, failing = -1;

static bool may_allocate(void) { return allocations++ != failing; }

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);

void *__wrap_malloc(size_t size) { return may_allocate() ? __real_malloc(size) : NULL; }

void *__wrap_calloc(size_t count, size_t size) {
    return may_allocate() ? __real_calloc(count, size) : NULL;
}

void *__wrap_realloc(void *memory, size_t size) {
    return may_allocate() ? __real_realloc(memory, size) : NULL;
}

typedef rt_status operation(model *);

/* False once the operation makes too few allocations for that one to be reached. */
static bool fails_at(int64_t allocation, operation *operate, model *m) {
    allocations = 0;
    failing = allocation;
    const rt_status status = operate(m);
    failing = -1;
    if (allocations <= allocation) {
        OK(status);
        return false;
    }
    FAILS(status, RT_ERROR_OUT_OF_MEMORY, "out of memory");
    return true;
}

static void count_release(void *count) { ++*(int *)count; }

TEST(creation_survives_each_failed_allocation) {
    for (int kind = 0; kind < 6; kind++) {
        int64_t allocation = 0;
        for (bool failed = true; failed; allocation++) {
            model m;
            model_init(&m, rt_adam_options_init);
            int releases = 0;
            m.options.state_storage = kind % 3;
            m.options.state_spill = kind < 3 ? NULL : P_tmpdir;
            m.parameters[1].release = count_release;
            m.parameters[1].owner = &releases;
            failed = fails_at(allocation, model_create, &m);
            CHECK(failed == !m.optimizer);
            if (!failed)
                model_close(&m);
            CHECK(releases == 1 || (failed && releases == 0));
        }
        CHECK(allocation > 10);
    }
}

/* The library keeps scratch memory between calls; a call on a device that it lacks discards it. */
static void drop_cached_scratch(void) {
    REFUSED(rt_stream_wait((rt_device){RT_BACKEND_CPU, 1024}, NULL, NULL), "index");
}

static rt_state_precision precision;

static void open_with_epsilon(model *m, double epsilon) {
    model_init(m, rt_adam_options_init);
    m->options.state_precision = precision;
    m->options.epsilon = epsilon;
    OK(model_create(m));
}

static void check_each_failure(operation *operate, double epsilon) {
    int64_t allocation = 0;
    for (bool failed = true; failed; allocation++) {
        model m, twin;
        open_with_epsilon(&m, epsilon);
        open_with_epsilon(&twin, epsilon);
        drop_cached_scratch();
        failed = fails_at(allocation, operate, &m);
        if (failed) {
            CHECK(same_models(&m, &twin));
            OK(operate(&m));
        }
        OK(operate(&twin));
        OK(model_step(&m));
        OK(model_step(&twin));
        CHECK(same_models(&m, &twin));
        model_close(&m);
        model_close(&twin);
    }
    CHECK(allocation > 1);
}

static saved_state state_after_a_step;

static rt_status export_state(model *m) { return save_state(m->optimizer, &(saved_state){0}); }
static rt_status import_state(model *m) { return load_state(m->optimizer, &state_after_a_step); }

static rt_status clip_norm(model *m) {
    const arrays listed = arrays_of(&m->gradients);
    const rt_gradients set = gradient_set(listed.of, 2);
    return rt_clip_gradient_norm(&set, 1, &(double){0});
}

static rt_status clip_value(model *m) {
    const arrays listed = arrays_of(&m->gradients);
    const rt_gradients set = gradient_set(listed.of, 2);
    return rt_clip_gradient_value(&set, 0.5);
}

static rt_status accumulate(model *m) {
    const arrays listed = arrays_of(&m->gradients);
    const rt_gradients set = gradient_set(listed.of, 2);
    return rt_accumulate_gradients(&set, arrays_of(&m->values).of, 1, &(double){1});
}

static rt_status step_together(model *m) {
    return rt_adam_step_together(&m->optimizer, 1, NULL, 0, 1, &m->stats);
}

static rt_status step_with_rows(model *m) {
    rt_sparse_rows rows = {.struct_size = sizeof rows,
                           .indices = (const int64_t[]){4, 1, 4},
                           .count = 3,
                           .width = 1,
                           .values = {m->gradients.w, 3, RT_FLOAT32}};
    const rt_array gradients[] = {{&rows, W_SIZE, RT_SPARSE_ROWS}, {0}};
    return rt_adam_step_with(m->optimizer, gradients, 2, 1, &m->stats);
}

TEST(steps_survive_each_failed_allocation) {
    check_each_failure(step_with_rows, 1e-8);
    check_each_failure(model_step, 1e-8);
    check_each_failure(model_step, 1e-40); /* takes the path in double */
    check_each_failure(step_in_phases, 1e-8);
    check_each_failure(step_in_phases, 1e-40);
    check_each_failure(step_together, 1e-8);
}

static rt_status create_and_step_muon(model *m) {
    const rt_products products = plain_products();
    rt_status status = model_create(m);
    status = status ? status : rt_adam_set_products(m->optimizer, &products);
    return status ? status : model_step(m);
}

TEST(muon_survives_each_failed_allocation) {
    for (int64_t allocation = 0, failed = true; failed; allocation++) {
        model m;
        model_init_named(&m, "Muon");
        const numbers values = m.values;
        failed = fails_at(allocation, create_and_step_muon, &m);
        CHECK(failed == same_numbers(&values, &m.values));
        if (m.optimizer) {
            OK(model_step(&m));
            model_close(&m);
        }
    }
}

static rt_adam *second_optimizer;

static rt_status step_with_second(model *m) {
    rt_adam *const both[] = {m->optimizer, second_optimizer};
    const arrays listed = arrays_of(&m->gradients);
    const rt_array passed[] = {listed.of[0], listed.of[1], listed.of[0], listed.of[1]};
    return rt_adam_step_together(both, 2, passed, 4, 1, &m->stats);
}

/* With no validation and no bound gradients to check, an optimizer's first batch is its write. */
TEST(a_failed_allocation_steps_no_member_of_a_joint_step) {
    int64_t allocation = 0;
    for (bool failed = true; failed; allocation++) {
        model pair[2];
        for (int i = 0; i < 2; i++) {
            model_init(&pair[i], rt_sgd_options_init);
            pair[i].options.validation = RT_VALIDATION_NONE;
            pair[i].parameters[0].gradient.data = pair[i].parameters[1].gradient.data = NULL;
            OK(model_create(&pair[i]));
        }
        second_optimizer = pair[1].optimizer;
        failed = fails_at(allocation, step_with_second, &pair[0]);
        CHECK(same_models(&pair[0], &pair[1]));
        model_close(&pair[0]);
        model_close(&pair[1]);
    }
    CHECK(allocation > 3);
}

TEST(state_calls_survive_each_failed_allocation) {
    model source;
    model_open(&source, rt_adam_options_init);
    OK(model_step(&source));
    OK(save_state(source.optimizer, &state_after_a_step));
    model_close(&source);
    for (int each = RT_PRECISION_INT8; each >= RT_PRECISION_FLOAT32; each--) {
        precision = each;
        check_each_failure(export_state, 1e-8);
        check_each_failure(import_state, 1e-8);
    }
}

static rt_status decode_into_values(model *m) {
    return rt_decode_state(&(rt_array){(uint8_t[]){0, 9}, 2, RT_UINT8},
                           &(rt_array){&(int16_t){16000}, 1, RT_INT16},
                           &(rt_array){m->values.w, 2, RT_FLOAT32});
}

static rt_status spill_and_release(model *m) {
    void *memory = NULL;
    const rt_status status = rt_spill_allocate(m->parameters[0].device, P_tmpdir, 100, &memory);
    CHECK((status == RT_OK) == (memory != NULL));
    return memory ? rt_spill_release(m->parameters[0].device, memory, 100) : status;
}

TEST(decoding_and_spilling_survive_each_failed_allocation) {
    check_each_failure(decode_into_values, 1e-8);
    check_each_failure(spill_and_release, 1e-8);
}

TEST(binding_survives_each_failed_allocation) {
    int64_t allocation = 0;
    for (bool failed = true; failed; allocation++) {
        bound_model bound;
        bound_open(&bound);
        failed = fails_at(allocation, bind_all, &bound.model);
        if (failed) {
            REFUSED(model_step(&bound.model), "not bound");
            OK(bind_all(&bound.model));
        }
        OK(model_step(&bound.model));
        model_close(&bound.model);
    }
    CHECK(allocation > 3);
}

TEST(helpers_survive_each_failed_allocation) {
    check_each_failure(clip_norm, 1e-8);
    check_each_failure(clip_value, 1e-8);
    check_each_failure(accumulate, 1e-8);
}

TEST(a_warm_step_allocates_nothing) {
    options_init *inits[] = {rt_adam_options_init, rt_adamw_options_init, rt_sgd_options_init,
                             rt_rmsprop_options_init};
    for (size_t i = 0; i < 2 * LENGTH(inits); i++) {
        model m;
        model_init(&m, inits[i / 2]);
        m.options.state_storage = i % 2;
        m.options.page_size = 2;
        allocations = 0;
        OK(model_create(&m));
        OK(model_step(&m));
        CHECK(allocations > 0);
        allocations = 0;
        numbers gradients[2] = {samples(2), samples(3)};
        for (int step = 0; step < 10; step++) {
            const arrays listed = arrays_of(&gradients[step % 2]);
            OK(rt_adam_set_option(m.optimizer, RT_ALL_GROUPS, "learning_rate", 1e-3 * step));
            OK(rt_adam_step_with(m.optimizer, listed.of, 2, 1, &m.stats));
            OK(rt_adam_rebind(m.optimizer, arrays_of(&m.values).of, listed.of, 2));
            OK(model_step(&m));
        }
        CHECK(allocations == 0);
        model_close(&m);
    }
}
