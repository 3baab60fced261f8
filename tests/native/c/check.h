/* A test is a function; the program runs those that its arguments name, or all of them. */
#ifndef CHECK_H
#define CHECK_H

#include <rift.h>
#include <stdbool.h>

void register_test(const char *name, void (*run)(void));
_Noreturn void fail_at(const char *file, int line, const char *text);

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void) { register_test(#name, name); } \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == RT_OK)

/* The call fails with this status, and a message that holds these words. */
#define FAILS(call, status, words) CHECK((call) == (status) && last_error_has(words))
#define REFUSED(call, words) FAILS(call, RT_ERROR_INVALID_ARGUMENT, words)

#define LENGTH(array) (sizeof(array) / sizeof *(array))

bool last_error_has(const char *words);
bool is_near(double actual, double expected, double tolerance);

#endif
