/* Adafactor on shapes whose tiles end raggedly, in arrays of exactly their size. */
#include <math.h>
#include <stdlib.h>

#include "model.h"

/* Steps values of 2 by gradients of one magnitude. That moves each by the rate times 2. */
static void step_once(const uint64_t shape[3], const uint64_t *strides, float magnitude) {
    const uint64_t size = shape[0] * shape[1] * shape[2];
    float *value = malloc(size * sizeof *value), *gradient = malloc(size * sizeof *gradient);
    for (uint64_t i = 0; i < size; i++)
        value[i] = 2, gradient[i] = i % 7 ? magnitude : -magnitude;
    const rt_parameter parameter = {.struct_size = sizeof parameter,
                                    .name = "w",
                                    .value = {value, size, RT_FLOAT32},
                                    .gradient = {gradient, size, RT_FLOAT32},
                                    .rank = 3,
                                    .shape = shape,
                                    .strides = strides};
    rt_adam_options options;
    rt_adam *optimizer = NULL;
    OK(rt_rule_options_init(&options, sizeof options, "Adafactor"));
    OK(create_optimizer(&parameter, 1, &options, &optimizer));
    OK(rt_adam_step(optimizer, 1, &(rt_step_stats){.struct_size = sizeof(rt_step_stats)}));

    uint64_t wrong = 0, bytes = 0;
    for (uint64_t i = 0; i < size; i++)
        wrong += !(fabs(value[i] - (i % 7 ? 1.98 : 2.02)) < 1e-6);
    OK(rt_adam_state_payload_bytes(optimizer, &bytes));
    CHECK(wrong == 0 && bytes == shape[0] * (shape[1] + shape[2]) * sizeof(float));
    OK(rt_adam_release(optimizer));
    free(value), free(gradient);
}

TEST(adafactor_keeps_to_its_arrays) {
    const uint64_t shapes[][3] = {{1, 1, 1},    {701, 3, 3},  {5, 1, 9},     {2, 9, 1},
                                  {1, 2, 8193}, {1, 2049, 2}, {2, 129, 1025}};
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        const uint64_t *shape = shapes[i];
        step_once(shape, NULL, 1);
        step_once(shape, NULL, 1e19F); /* which is rehearsed */
        step_once(shape, (uint64_t[]){1, shape[0], shape[0] * shape[1]}, 1);
        step_once(shape, (uint64_t[]){shape[1] * shape[2], 1, shape[1]}, 1);
    }
}
