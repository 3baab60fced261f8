/* 16-bit values, compact state and spilled state. */
#include <stdio.h>
#include <string.h>

#include "bound.h"

static const rt_device cpu = {RT_BACKEND_CPU, 0};

static void open_in(model *m, rt_state_precision precision, const char *spill) {
    model_init(m, rt_adamw_options_init);
    m->options.state_precision = precision;
    m->options.state_spill = spill;
    OK(model_create(m));
}

TEST(each_precision_resumes_exactly_whether_spilled_or_not) {
    for (rt_state_precision precision = 0; precision <= RT_PRECISION_INT8; precision++) {
        model m, resumed;
        open_in(&m, precision, NULL);
        open_in(&resumed, precision, P_tmpdir);
        OK(model_step(&m));
        saved_state saved;
        OK(save_state(m.optimizer, &saved));
        CHECK(saved.count == (precision == RT_PRECISION_INT8 ? 9 : 5));
        OK(load_state(resumed.optimizer, &saved));
        resumed.values = m.values;
        m.gradients = resumed.gradients = samples(2);
        OK(model_step(&m));
        OK(model_step(&resumed));
        CHECK(same_models(&m, &resumed));
        model_close(&m);
        model_close(&resumed);
    }
}

TEST(small_updates_add_up_in_a_16_bit_value) {
    const struct {
        rt_dtype type;
        uint16_t one, three_quarters;
    } halves[] = {{RT_BFLOAT16, 0x3f80, 0x3f40}, {RT_FLOAT16, 0x3c00, 0x3a00}};
    for (size_t i = 0; i < 3 * LENGTH(halves); i++) {
        uint16_t value = halves[i / 3].one, gradient = value;
        const rt_parameter parameter = {
            .struct_size = sizeof parameter, .name = "w", .value = {&value, 1, halves[i / 3].type}};
        rt_adam_options options;
        OK(rt_sgd_options_init(&options, sizeof options));
        options.learning_rate = 0x1p-13;
        options.state_precision = i % 3;
        rt_adam *optimizer = NULL;
        OK(create_optimizer(&parameter, 1, &options, &optimizer));
        const rt_array passed = {&gradient, 1, parameter.value.dtype};
        rt_step_stats stats = {.struct_size = sizeof stats};
        for (int step = 0; step < 2048; step++)
            OK(rt_adam_step_with(optimizer, &passed, 1, 1, &stats));
        CHECK(value == halves[i / 3].three_quarters);
        OK(rt_adam_release(optimizer));
    }
}

TEST(bad_formats_are_refused) {
    model m;
#define SPOILED(change, words)                                                                     \
    model_init(&m, rt_adam_options_init);                                                          \
    change;                                                                                        \
    REFUSED(model_create(&m), words)
    SPOILED(m.options.state_precision = 3, "state_precision");
    SPOILED(m.options.state_precision = -1, "state_precision");
    SPOILED(m.options.reserved = 1, "does not have");
    SPOILED(m.options.state_spill = "host", "state_spill");
    SPOILED(m.options.state_spill = "", "state_spill");
    SPOILED((m.options.state_precision = RT_PRECISION_INT8,
             m.options.state_storage = RT_STATE_PAGED, m.options.page_size = RT_BLOCK_SIZE + 1),
            "page_size");
    for (rt_dtype type = RT_INT8; type <= RT_INT16 + 1; type++) {
        SPOILED(m.parameters[0].value.dtype = type, "'w'");
        SPOILED(m.parameters[0].gradient.dtype = type, "'w'");
    }
}

TEST(blocks_decode_as_documented) {
    enum { SIZE = RT_BLOCK_SIZE + 1 };
    /* Level 127 is 1 on the finest grid, and then 2 on the coarsest. */
    int16_t scale[2] = {((0x3f800000 >> 18) - 127) << 2, ((0x40000000 >> 21) - 127) << 2 | 3};
    int8_t levels[SIZE] = {127, -126, 0, 95, [RT_BLOCK_SIZE] = -126};
    float decoded[SIZE];
    const rt_array slot = {levels, SIZE, RT_INT8}, scales = {scale, 2, RT_INT16},
                   out = {decoded, SIZE, RT_FLOAT32};
    OK(rt_decode_state(&slot, &scales, &out));
    const float expected[SIZE] = {1, -63.0f / 64, 0, 0.5f, [RT_BLOCK_SIZE] = -1.75f};
    CHECK(memcmp(decoded, expected, sizeof expected) == 0);

    REFUSED(rt_decode_state(NULL, &scales, &out), "null");
    REFUSED(rt_decode_state(&slot, NULL, &out), "null");
    REFUSED(rt_decode_state(&slot, &scales, NULL), "null");
    REFUSED(rt_decode_state(&(rt_array){NULL, SIZE, RT_INT8}, &scales, &out), "null");
    REFUSED(rt_decode_state(&slot, &(rt_array){NULL, 2, RT_INT16}, &out), "null");
    REFUSED(rt_decode_state(&slot, &scales, &(rt_array){NULL, SIZE, RT_FLOAT32}), "null");
    REFUSED(rt_decode_state(&slot, &(rt_array){scale, 1, RT_INT16}, &out), "elements");
    REFUSED(rt_decode_state(&slot, &scales, &(rt_array){decoded, 3, RT_FLOAT32}), "elements");
    REFUSED(rt_decode_state(&out, &scales, &out), "8-bit");
    REFUSED(rt_decode_state(&slot, &slot, &out), "int16");
    REFUSED(rt_decode_state(&slot, &scales, &slot), "float32");
    scale[1] = INT16_MAX;
    REFUSED(rt_decode_state(&slot, &scales, &out), "range");
    CHECK(memcmp(decoded, expected, sizeof expected) == 0);
    OK(rt_decode_state(&(rt_array){NULL, 0, RT_UINT8}, &(rt_array){NULL, 0, RT_INT16},
                       &(rt_array){NULL, 0, RT_FLOAT32}));
}

TEST(spilled_memory_is_zeroed_and_can_be_bound) {
    void *memory = NULL;
    const uint64_t bytes = 2 * sizeof(numbers);
    REFUSED(rt_spill_allocate(cpu, NULL, bytes, &memory), "null");
    REFUSED(rt_spill_allocate(cpu, P_tmpdir, bytes, NULL), "null");
    REFUSED(rt_spill_allocate(cpu, P_tmpdir, 0, &memory), "0 bytes");
    REFUSED(rt_spill_allocate(cpu, P_tmpdir, UINT64_MAX, &memory), "bytes");
    REFUSED(rt_spill_allocate(cpu, P_tmpdir, INT64_MAX, &memory), "cannot hold");
    REFUSED(rt_spill_allocate(cpu, "host", bytes, &memory), "directory");
    REFUSED(rt_spill_allocate(cpu, "/dev/null/none", bytes, &memory), "/dev/null/none");
    FAILS(rt_spill_allocate((rt_device){RT_BACKEND_CUDA, 0}, "host", bytes, &memory),
          RT_ERROR_BACKEND_UNAVAILABLE, "");
    REFUSED(rt_spill_release(cpu, NULL, bytes), "null");
    CHECK(!memory);

    OK(rt_spill_allocate(cpu, P_tmpdir, bytes, &memory));
    numbers *slots = memory;
    CHECK(all_zero(&slots[0]) && all_zero(&slots[1]));
    model m, plain;
    model_open(&plain, rt_adam_options_init);
    model_init(&m, rt_adam_options_init);
    m.options.state_storage = RT_STATE_BOUND;
    m.options.state_spill = P_tmpdir;
    OK(model_create(&m));
    OK(bind_moments(&m, &slots[0], &slots[1]));
    OK(model_step(&m));
    OK(model_step(&plain));
    CHECK(same_models(&m, &plain) && !all_zero(&slots[1]));
    model_close(&m);
    model_close(&plain);
    OK(rt_spill_release(cpu, memory, bytes));
}
