/* What the fuzzer's calls act on, all drawn from its input, and what can be seen of it. */
#ifndef FUZZ_WORLD_H
#define FUZZ_WORLD_H

#include <rift.h>
#include <stdbool.h>
#include <stddef.h>

#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == RT_OK)
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define PICK(choices) (choices)[draw(LENGTH(choices))]

_Noreturn void fail_at(const char *file, int line, const char *text);

enum { MOST_TENSORS = 3, MOST_ENTRIES = 3 + 16 * MOST_TENSORS, KEY_BYTES = 32 };

/* An input that has run out gives zeros, which always choose something ordinary. */
void begin_input(const uint8_t *bytes, size_t size);
bool has_input(void);
unsigned draw(unsigned choices);
bool rarely(void);
double draw_number(double usual);
rt_dtype draw_float_type(void);

/* Each is an allocation of its own, so that AddressSanitizer sees one byte too many. */
rt_array new_array(uint64_t size, rt_dtype type);
void free_arrays(void);
void fill(rt_array array);
uint64_t bytes_of(rt_array array);
bool is_finite(rt_array array);
bool is_zero(rt_array array);

typedef struct state {
    uint64_t count;
    char texts[MOST_ENTRIES][KEY_BYTES];
    const char *keys[MOST_ENTRIES];
    rt_array arrays[MOST_ENTRIES];
} state;

void add_entry(state *to, const char *key, rt_array array);
void read_state(rt_adam *optimizer, state *read);

uint64_t mix(uint64_t hash, const void *bytes, uint64_t size);
uint64_t hash_of_state(const state *hashed);

#endif
