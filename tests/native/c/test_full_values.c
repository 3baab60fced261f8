/* Values with their remainders added. */
#include <stddef.h>

#include "model.h"

static const rt_device cpu = {RT_BACKEND_CPU, 0};

TEST(a_remainder_is_joined_to_its_value) {
    uint16_t halves[] = {0x3f80, 0xbf80, 0x3f80}; /* 1, -1 and 1 */
    int16_t words[] = {0x4000, 0x4000, -0x4000};
    int8_t bytes[] = {0x40, 0x40, -0x40};
    float numbers[3];
    const rt_array value = {halves, 3, RT_BFLOAT16}, full = {numbers, 3, RT_FLOAT32};
    const rt_array remainders[] = {{words, 3, RT_INT16}, {bytes, 3, RT_INT8}};
    for (size_t i = 0; i < LENGTH(remainders); i++) {
        numbers[0] = numbers[1] = numbers[2] = 0;
        OK(rt_join_remainder(cpu, NULL, &value, &remainders[i], &full));
        CHECK(numbers[0] == 1 + 0x1p-9 && numbers[1] == -numbers[0] && numbers[2] == 1 - 0x1p-10);
    }
    REFUSED(rt_join_remainder(cpu, NULL, &full, remainders, &full), "takes a bfloat16 or float16");
    REFUSED(rt_join_remainder(cpu, NULL, &value, remainders, &value), "float32 or float64");
    REFUSED(rt_join_remainder(cpu, NULL, &value, &(rt_array){words, 2, RT_INT16}, &full),
            "the remainder has 2 elements");
    REFUSED(rt_join_remainder(cpu, NULL, &(rt_array){numbers, 3, RT_FLOAT16}, remainders, &full),
            "share memory");
}

TEST(full_values_go_to_arrays_of_the_callers) {
    model m;
    model_open(&m, rt_adam_options_init);
    numbers copies = {0};
    arrays full = arrays_of(&copies);
    full.of[0].data = NULL;
    OK(rt_adam_full_values(m.optimizer, full.of, 2));
    CHECK(copies.w[0] == 0 && copies.b[0] == m.values.b[0]);
    OK(rt_adam_full_values(m.optimizer, arrays_of(&copies).of, 2));
    CHECK(same_numbers(&copies, &m.values));

    REFUSED(rt_adam_full_values(m.optimizer, full.of, 1), "1 arrays were given for 2");
    REFUSED(rt_adam_full_values(m.optimizer, arrays_of(&m.values).of, 2), "share memory");
    full.of[1].size--;
    REFUSED(rt_adam_full_values(m.optimizer, full.of, 2), "the destination of 'b' has 4 elements");
    model_close(&m);
}
