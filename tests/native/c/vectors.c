#include "vectors.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORD = 64 };

typedef struct field {
    char key[WORD];
    double numbers[MOST_NUMBERS];
    uint64_t size;
} field;

typedef struct vector_case {
    char kind[WORD], function[WORD], title[WORD];
    field fields[MOST_FIELDS];
    uint64_t field_count;
} vector_case;

static vector_case cases[128];
static uint64_t case_count;

static const vector_case *current, *tolerance;
static rt_dtype float_type;
static void *allocations[256];
static uint64_t allocation_count;

static void read_cases(void) {
    FILE *file = fopen("tests/reference/vectors.txt", "r");
    CHECK(file);
    for (char line[1024]; fgets(line, sizeof line, file);) {
        CHECK(case_count < LENGTH(cases));
        vector_case *next = &cases[case_count];
        if (sscanf(line, "case %63s %63s %63s", next->kind, next->function, next->title) == 3) {
            case_count++;
        } else if (line[0] != '#' && line[0] != '\n') {
            CHECK(case_count > 0 && next[-1].field_count < MOST_FIELDS);
            field *field = &next[-1].fields[next[-1].field_count++];
            snprintf(field->key, WORD, "%s", strtok(line, " \n"));
            for (const char *token; (token = strtok(NULL, " \n"));) {
                CHECK(field->size < MOST_NUMBERS);
                field->numbers[field->size++] = strtod(token, NULL);
            }
        }
    }
    fclose(file);
}

void for_each_case(const char *kind, void (*check)(void)) {
    if (case_count == 0)
        read_cases();
    int runs = 0;
    for (tolerance = cases; strcmp(tolerance->kind, "tolerance") == 0; tolerance++) {
        float_type = strcmp(tolerance->function, "float32") == 0 ? RT_FLOAT32 : RT_FLOAT64;
        for (current = cases; current < cases + case_count; current++) {
            if (strcmp(current->kind, kind) != 0)
                continue;
            check();
            runs++;
            while (allocation_count > 0)
                free(allocations[--allocation_count]);
        }
    }
    CHECK(runs > 0);
}

static void *allocate(uint64_t bytes) {
    CHECK(allocation_count < LENGTH(allocations));
    void *memory = allocations[allocation_count++] = malloc(bytes);
    CHECK(memory);
    return memory;
}

static const field *find(const vector_case *in, const char *key) {
    for (uint64_t i = 0; i < in->field_count; i++)
        if (strcmp(in->fields[i].key, key) == 0)
            return &in->fields[i];
    return NULL;
}

const char *case_function(void) { return current->function; }

const char *key_of(const char *format, ...) {
    char *key = allocate(WORD);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(key, WORD, format, arguments);
    va_end(arguments);
    return key;
}

bool has(const char *key) { return find(current, key) != NULL; }

const char *name_under(const char *prefix, uint64_t index) {
    for (uint64_t i = 0; i < current->field_count; i++)
        if (strncmp(current->fields[i].key, prefix, strlen(prefix)) == 0 && index-- == 0)
            return current->fields[i].key + strlen(prefix);
    return NULL;
}

static double number_in(const vector_case *in, const char *key) {
    const field *field = find(in, key);
    CHECK(field && field->size == 1);
    return field->numbers[0];
}

double number(const char *key) { return number_in(current, key); }

static rt_array convert(const char *key, rt_dtype dtype, double factor) {
    const field *field = find(current, key);
    if (!field)
        return (rt_array){0};
    void *data = allocate(field->size * (dtype == RT_FLOAT32 ? 4 : 8));
    for (uint64_t i = 0; i < field->size; i++) {
        const double x = factor * field->numbers[i];
        if (dtype == RT_FLOAT32)
            ((float *)data)[i] = (float)x;
        else if (dtype == RT_FLOAT64)
            ((double *)data)[i] = x;
        else
            ((int64_t *)data)[i] = (int64_t)x;
    }
    return (rt_array){data, field->size, dtype};
}

rt_array floats(const char *key) { return convert(key, float_type, 1); }
rt_array integers(const char *key) { return convert(key, RT_INT64, 1); }
rt_array blank(const char *key) { return convert(key, float_type, NAN); }

void expect(const char *key, rt_array actual) {
    const field *field = find(current, key);
    CHECK(field && field->size == actual.size);
    const double relative = number_in(tolerance, "relative");
    const double absolute = number_in(tolerance, "absolute");
    for (uint64_t i = 0; i < actual.size; i++) {
        const double x = actual.dtype == RT_FLOAT32   ? ((const float *)actual.data)[i]
                         : actual.dtype == RT_FLOAT64 ? ((const double *)actual.data)[i]
                                                      : (double)((const int64_t *)actual.data)[i];
        const double expected = field->numbers[i];
        const bool is_right = fabs(x - expected) <= relative * fabs(expected) + absolute;
        if (!is_right)
            fprintf(stderr, "%s %s in %s: %s has %.12g for %.12g\n", current->function,
                    current->title, tolerance->function, key, x, expected);
        CHECK(is_right);
    }
}

void expect_number(const char *key, double actual) {
    expect(key, (rt_array){&actual, 1, RT_FLOAT64});
}
