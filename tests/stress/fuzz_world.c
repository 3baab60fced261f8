#include "fuzz_world.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void fail_at(const char *file, int line, const char *text) {
    fprintf(stderr, "%s:%d: %s\nlatest error: %s\n", file, line, text, rt_last_error());
    abort();
}

static const uint8_t *input, *input_end;

void begin_input(const uint8_t *bytes, size_t size) { input = bytes, input_end = bytes + size; }

bool has_input(void) { return input < input_end; }

unsigned draw(unsigned choices) { return has_input() ? *input++ % choices : 0; }

bool rarely(void) { return draw(16) == 15; }

double draw_number(double usual) {
    static const double edges[] = {0,     1,       -1,      0.5,      0.999, 1 - 1e-15, 1e-15,
                                   1e-20, FLT_MIN, DBL_MIN, 5e-324,   65504, 1e19,      1e21,
                                   1e154, FLT_MAX, DBL_MAX, INFINITY, NAN};
    switch (draw(8)) {
    case 5: return PICK(edges);
    case 6: return ldexp(1 + draw(8) / 8.0, (int)draw(256) - 128);
    case 7: return usual * draw(256) / 128;
    default: return usual;
    }
}

rt_dtype draw_float_type(void) {
    static const rt_dtype types[] = {RT_FLOAT32, RT_FLOAT64, RT_BFLOAT16, RT_FLOAT16};
    return PICK(types);
}

uint64_t bytes_of(rt_array array) {
    static const uint8_t sizes[] = {[RT_FLOAT32] = 4,  [RT_FLOAT64] = 8, [RT_INT64] = 8,
                                    [RT_BFLOAT16] = 2, [RT_FLOAT16] = 2, [RT_INT8] = 1,
                                    [RT_UINT8] = 1,    [RT_INT16] = 2};
    return array.data ? array.size * sizes[array.dtype] : 0;
}

static void *allocations[1 << 16];
static size_t allocation_count;

rt_array new_array(uint64_t size, rt_dtype type) {
    CHECK(allocation_count < LENGTH(allocations));
    rt_array array = {allocations, size, type};
    array.data = allocations[allocation_count++] = calloc(1, bytes_of(array));
    return array;
}

void free_arrays(void) {
    while (allocation_count > 0)
        free(allocations[--allocation_count]);
}

/* Rounds towards zero, and flushes what is subnormal. */
static uint16_t float16_bits(double x) {
    int exponent = 0;
    const double fraction = frexp(fabs(x), &exponent);
    const unsigned magnitude = !(fabs(x) < 65536) ? 0x7c00 | (isnan(x) != 0)
                               : fabs(x) < 0x1p-14
                                   ? 0
                                   : ((exponent + 13) << 10) + (int)(fraction * 2048);
    return (uint16_t)(magnitude | (x < 0) << 15);
}

static void store(rt_array array, uint64_t i, double x) {
    const union {
        float number;
        uint32_t bits;
    } single = {(float)x};
    if (array.dtype == RT_FLOAT64)
        ((double *)array.data)[i] = x;
    else if (array.dtype == RT_FLOAT32)
        ((float *)array.data)[i] = single.number;
    else if (array.dtype == RT_BFLOAT16)
        ((uint16_t *)array.data)[i] = (uint16_t)(single.bits >> 16);
    else if (array.dtype == RT_FLOAT16)
        ((uint16_t *)array.data)[i] = float16_bits(x);
}

/* Numbers of one magnitude, then maybe one of another, and then maybe any bytes at all. */
void fill(rt_array array) {
    if (bytes_of(array) == 0)
        return;
    const double magnitude = draw_number(1);
    const unsigned pattern = draw(256), offset = draw(2) ? 0 : 8;
    for (uint64_t i = 0; i < array.size; i++)
        store(array, i, magnitude * ((double)((i + 1) * (pattern + 3) % 17) - offset) / 16);
    if (draw(4) == 3)
        store(array, draw(256) % array.size, draw_number(0));
    const bool is_integer = array.dtype == RT_INT64 || array.dtype >= RT_INT8;
    if (is_integer || rarely())
        for (uint64_t at = draw(256) % bytes_of(array), left = draw(9); left > 0; left--)
            ((uint8_t *)array.data)[at++ % bytes_of(array)] = (uint8_t)draw(256);
}

bool is_finite(rt_array array) {
    const uint16_t exponent = array.dtype == RT_BFLOAT16 ? 0x7f80 : 0x7c00;
    bool finite = true;
    for (uint64_t i = 0; array.data && i < array.size; i++)
        if (array.dtype == RT_FLOAT64)
            finite &= isfinite(((double *)array.data)[i]) != 0;
        else if (array.dtype == RT_FLOAT32)
            finite &= isfinite(((float *)array.data)[i]) != 0;
        else if (array.dtype == RT_BFLOAT16 || array.dtype == RT_FLOAT16)
            finite &= (((uint16_t *)array.data)[i] & exponent) != exponent;
    return finite;
}

bool is_zero(rt_array array) {
    const uint8_t *bytes = array.data;
    const uint64_t size = bytes_of(array);
    return size == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0);
}

void add_entry(state *to, const char *key, rt_array array) {
    CHECK(to->count < MOST_ENTRIES && strlen(key) < KEY_BYTES);
    to->keys[to->count] = strcpy(to->texts[to->count], key);
    to->arrays[to->count++] = array;
}

void read_state(rt_adam *optimizer, state *read) {
    uint64_t count = read->count = 0;
    OK(rt_adam_state_entry_count(optimizer, &count));
    for (uint64_t i = 0; i < count; i++) {
        rt_state_entry entry = {.struct_size = sizeof entry};
        OK(rt_adam_state_entry(optimizer, i, &entry));
        add_entry(read, entry.key, new_array(entry.array.size, entry.array.dtype));
        OK(rt_adam_read_state(optimizer, entry.key, &read->arrays[i]));
    }
}

#ifdef __clang__ /* tracing its comparisons would take most of the fuzzer's time */
__attribute__((no_sanitize("coverage", "undefined")))
#endif
uint64_t mix(uint64_t hash, const void *bytes, uint64_t size) {
    for (uint64_t i = 0; i < size; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
    return hash;
}

uint64_t hash_of_state(const state *hashed) {
    uint64_t hash = 1;
    for (uint64_t i = 0; i < hashed->count; i++) {
        hash = mix(hash, hashed->keys[i], strlen(hashed->keys[i]));
        hash = mix(hash, hashed->arrays[i].data, bytes_of(hashed->arrays[i]));
    }
    return hash;
}
