#include "check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    const char *name;
    void (*run)(void);
} tests[256];
static size_t test_count;

void register_test(const char *name, void (*run)(void)) {
    CHECK(test_count < LENGTH(tests));
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void fail_at(const char *file, int line, const char *text) {
    fprintf(stderr, "%s:%d: %s\nlatest error: %s\n", file, line, text, rt_last_error());
    _Exit(1);
}

bool last_error_has(const char *words) { return strstr(rt_last_error(), words) != NULL; }

bool is_near(double actual, double expected, double tolerance) {
    return fabs(actual - expected) <= tolerance * (1 + fabs(expected));
}

int main(int argc, char **argv) {
    const char *instruction_set = NULL;
    OK(rt_instruction_set(&instruction_set));
    int passed = 0;
    for (size_t i = 0; i < test_count; i++) {
        bool chosen = argc == 1;
        for (int argument = 1; argument < argc; argument++)
            chosen |= strcmp(argv[argument], tests[i].name) == 0;
        if (chosen) {
            tests[i].run();
            passed++;
        }
    }
    CHECK(passed > 0 && passed >= argc - 1);
    printf("%d passed on %s\n", passed, instruction_set);
    return 0;
}
