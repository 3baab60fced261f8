/* Reads tests/reference/vectors.txt. Keys are those of the current case, and what comes back lasts
 * as long.
 */
#ifndef VECTORS_H
#define VECTORS_H

#include "check.h"

enum { MOST_FIELDS = 64, MOST_NUMBERS = 16 };

/* Runs `check` on every case of a kind, once in each float type. */
void for_each_case(const char *kind, void (*check)(void));

const char *case_function(void);
__attribute__((format(printf, 1, 2))) const char *key_of(const char *format, ...);
bool has(const char *key);

/* What follows `prefix` in the index'th key that has it; NULL after the last. */
const char *name_under(const char *prefix, uint64_t index);

double number(const char *key);

/* New arrays, which are absent if the key is. A blank one has the key's size, and NaNs. */
rt_array floats(const char *key);
rt_array integers(const char *key);
rt_array blank(const char *key);

void expect(const char *key, rt_array actual);
void expect_number(const char *key, double actual);

#endif
