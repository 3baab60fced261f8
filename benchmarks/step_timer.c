/* Times AdamW's step from C. Its arguments are the tensors' element counts. For each count N on
 * standard input it takes N steps, and prints their median in nanoseconds. */
#include <rift.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_STEPS = 100000000 };

typedef struct tensor {
    size_t size;
    float *value, *gradient, *saved_gradient;
} tensor;

static void check(rt_status status) {
    if (status != RT_OK) {
        fprintf(stderr, "%s\n", rt_last_error());
        exit(1);
    }
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) {
        perror("calloc");
        exit(1);
    }
    return memory;
}

static float *random_floats(size_t size) {
    float *numbers = allocate(size, sizeof *numbers);
    for (size_t i = 0; i < size; i++)
        numbers[i] = (float)(2 * drand48() - 1);
    return numbers;
}

static rt_adam *create_optimizer(const tensor *tensors, int count) {
    rt_parameter_list *list;
    check(rt_parameter_list_create(&list));
    for (int i = 0; i < count; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        const rt_parameter parameter = {
            .struct_size = sizeof parameter,
            .name = name,
            .value = {tensors[i].value, tensors[i].size, RT_FLOAT32},
            .gradient = {tensors[i].gradient, tensors[i].size, RT_FLOAT32}};
        check(rt_parameter_list_add(list, &parameter));
    }
    rt_adam_options options;
    check(rt_adamw_options_init(&options, sizeof options));
    rt_adam *optimizer;
    check(rt_adam_create(list, &options, &optimizer));
    check(rt_parameter_list_release(list));
    return optimizer;
}

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int compare(const void *a, const void *b) {
    const long x = *(const long *)a, y = *(const long *)b;
    return (x > y) - (x < y);
}

static long median_step(rt_adam *optimizer, const tensor *tensors, int count, size_t steps) {
    long *times = allocate(steps, sizeof *times);
    rt_step_stats stats = {.struct_size = sizeof stats};
    for (size_t step = 0; step < steps; step++) {
        for (const tensor *each = tensors; each < tensors + count; each++)
            memcpy(each->gradient, each->saved_gradient, each->size * sizeof(float));
        const long start = nanoseconds();
        check(rt_adam_step(optimizer, 1, &stats));
        times[step] = nanoseconds() - start;
    }
    qsort(times, steps, sizeof *times, compare);
    const long median = times[steps / 2];
    free(times);
    return median;
}

int main(int argc, char **argv) {
    const int count = argc - 1;
    tensor *tensors = allocate(count, sizeof *tensors);
    for (int i = 0; i < count; i++) {
        const size_t size = strtoul(argv[i + 1], NULL, 10);
        tensors[i] = (tensor){size, random_floats(size), random_floats(size), random_floats(size)};
    }
    rt_adam *optimizer = create_optimizer(tensors, count);
    for (char line[32]; fgets(line, sizeof line, stdin);) {
        const size_t steps = strtoul(line, NULL, 10);
        if (steps < 1 || steps > MOST_STEPS) {
            fprintf(stderr, "a count of steps must be in [1, %d]\n", MOST_STEPS);
            exit(1);
        }
        printf("%ld\n", median_step(optimizer, tensors, count, steps));
        fflush(stdout);
    }
    check(rt_adam_release(optimizer));
    for (int i = 0; i < count; i++) {
        free(tensors[i].value);
        free(tensors[i].gradient);
        free(tensors[i].saved_gradient);
    }
    free(tensors);
    return 0;
}
