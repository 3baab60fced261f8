/* The caller's memory, floating-point mode and threads. */
#define _GNU_SOURCE
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

static void fill(rt_array array, int seed) {
    for (uint64_t i = 0; i < array.size; i++)
        if (array.dtype == RT_FLOAT32)
            ((float *)array.data)[i] = (float)sample(seed, i);
        else
            ((double *)array.data)[i] = sample(seed, i);
}

static rt_adam *optimizer_over(rt_array value, rt_array gradient, const rt_adam_options *options) {
    const rt_parameter parameter = {
        .struct_size = sizeof parameter, .name = "p", .value = value, .gradient = gradient};
    rt_adam *optimizer = NULL;
    OK(create_optimizer(&parameter, 1, options, &optimizer));
    return optimizer;
}

/* ---- Guard pages ----------------------------------------------------------------------------- */

static rt_array against_a_guard(char *page, uint64_t size, rt_dtype type, bool at_end) {
    const uint64_t bytes = size * (type == RT_FLOAT32 ? 4 : 8);
    const rt_array array = {at_end ? page + getpagesize() - bytes : page, size, type};
    fill(array, (int)size);
    return array;
}

static void use_everything(rt_array value, rt_array gradient) {
    options_init *inits[] = {rt_adam_options_init, rt_sgd_options_init, rt_rmsprop_options_init};
    rt_step_stats stats = {.struct_size = sizeof stats};
    const rt_gradients set = gradient_set(&gradient, 1);
    double norm = 0, total = 1;
    OK(rt_clip_gradient_value(&set, 1e-4));
    OK(rt_clip_gradient_norm(&set, 1e-6, &norm));
    OK(rt_accumulate_gradients(&set, &value, 1, &total));
    for (size_t rule = 0; rule < LENGTH(inits); rule++) {
        rt_adam_options options;
        OK(inits[rule](&options, sizeof options));
        rt_adam *optimizer = optimizer_over(value, gradient, &options);
        OK(rt_adam_step_with(optimizer, &gradient, 1, 1, &stats));
        OK(rt_adam_step(optimizer, 1e-300, &stats)); /* too small for the float32 kernels */
        OK(rt_adam_step(optimizer, 1, &stats));
        OK(rt_adam_zero_gradients(optimizer));
        OK(rt_adam_release(optimizer));
    }
}

TEST(nothing_is_touched_beyond_an_array) {
    const size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, 5 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    CHECK(mprotect(pages + page, page, PROT_READ | PROT_WRITE) == 0);
    CHECK(mprotect(pages + 3 * page, page, PROT_READ | PROT_WRITE) == 0);
    for (uint64_t size = 0; size <= 130; size++)
        for (int choice = 0; choice < 8; choice++)
            use_everything(against_a_guard(pages + page, size, choice & 1, choice & 4),
                           against_a_guard(pages + 3 * page, size, choice >> 1 & 1, choice & 4));
    munmap(pages, 5 * page);
}

/* ---- Floating-point mode --------------------------------------------------------------------- */

enum { ENOUGH_FOR_THREADS = 300001 };

typedef struct run {
    float values[ENOUGH_FOR_THREADS], gradients[ENOUGH_FOR_THREADS];
    double norms[2], powers[2], rate;
} run;

static run *new_run(void) {
    run *made = calloc(1, sizeof *made);
    CHECK(made);
    fill((rt_array){made->values, ENOUGH_FOR_THREADS, RT_FLOAT32}, 0);
    fill((rt_array){made->gradients, ENOUGH_FOR_THREADS, RT_FLOAT32}, 1);
    made->gradients[7] = 1e-42F;
    return made;
}

/* Does no arithmetic of its own, so that it can run with every trap on. */
static void train(run *run) {
    const rt_array value = {run->values, ENOUGH_FOR_THREADS, RT_FLOAT32};
    const rt_array gradient = {run->gradients, ENOUGH_FOR_THREADS, RT_FLOAT32};
    const rt_gradients set = gradient_set(&gradient, 1);
    rt_step_stats stats = {.struct_size = sizeof stats};
    rt_adam_options options;
    OK(rt_adamw_options_init(&options, sizeof options));
    rt_adam *optimizer = optimizer_over(value, gradient, &options);
    OK(rt_clip_gradient_norm(&set, 100, &run->norms[0]));
    for (int step = 0; step < 3; step++)
        OK(rt_adam_step_with(optimizer, &gradient, 1, 0.1, &stats));
    run->norms[1] = stats.gradient_norm;
    OK(rt_adam_beta_powers(optimizer, &run->powers[0], &run->powers[1]));
    REFUSED(rt_adam_set_option(optimizer, 0, "beta1", NAN), "beta1");
    REFUSED(rt_adam_set_option(optimizer, 0, "beta1", 1.1), "beta1 is 1.1;");
    OK(rt_adam_set_option(optimizer, 0, "learning_rate_scale", 0.3));
    OK(rt_adam_get_option(optimizer, 0, "learning_rate", &run->rate));

    OK(rt_adam_set_option(optimizer, RT_ALL_GROUPS, "maximum_gradient_norm", INFINITY));
    run->gradients[ENOUGH_FOR_THREADS - 1] = 1e30F;
    FAILS(rt_adam_step(optimizer, 1, &stats), RT_ERROR_OVERFLOW, "overflow");
    run->gradients[ENOUGH_FOR_THREADS - 1] = __builtin_nansf("");
    FAILS(rt_adam_step(optimizer, 1, &stats), RT_ERROR_NONFINITE, "nan");
    FAILS(rt_clip_gradient_value(&set, 1), RT_ERROR_NONFINITE, "nan");
    OK(rt_adam_release(optimizer));
}

TEST(the_callers_float_mode_is_neither_used_nor_changed) {
    const int roundings[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    run *usual = new_run();
    OK(rt_set_thread_count(1));
    train(usual);
    OK(rt_set_thread_count(3)); /* so that the workers start in, and inherit, the odd mode */
    for (size_t i = 0; i < LENGTH(roundings); i++) {
        run *odd = new_run();
        fenv_t before, after;
        fesetround(roundings[i]);
        feclearexcept(FE_ALL_EXCEPT);
#ifdef __GLIBC__
        feenableexcept(FE_ALL_EXCEPT);
#endif
        fegetenv(&before);
        train(odd);
        fegetenv(&after);
        fesetenv(FE_DFL_ENV);
        CHECK(memcmp(&before, &after, sizeof before) == 0);
        CHECK(memcmp(odd, usual, sizeof *odd) == 0);
        free(odd);
    }
    OK(rt_set_thread_count(0));
    free(usual);
}

/* ---- Threads --------------------------------------------------------------------------------- */

enum { THREADS = 4, STEPS_EACH = 200 };

static void *step_and_measure(void *optimizer) {
    numbers gradients = samples(1);
    const arrays listed = arrays_of(&gradients);
    const rt_gradients set = gradient_set(listed.of, 2);
    rt_step_stats stats = {.struct_size = sizeof stats};
    for (int step = 0; step < STEPS_EACH; step++) {
        double norm = 0;
        OK(rt_adam_step_with(optimizer, listed.of, 2, 1, &stats));
        OK(rt_global_gradient_norm(&set, &norm));
        CHECK(norm == stats.gradient_norm);
    }
    REFUSED(rt_adam_step(optimizer, -1, &stats), "gradient_scale");
    return NULL;
}

TEST(threads_take_turns_and_keep_their_own_errors) {
    model shared, serial;
    model_open(&shared, rt_adam_options_init);
    model_open(&serial, rt_adam_options_init);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        step_and_measure(serial.optimizer);
    REFUSED(rt_set_thread_count(-1), "thread count");
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, step_and_measure, shared.optimizer) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(last_error_has("thread count"));
    CHECK(same_models(&shared, &serial));
    model_close(&shared);
    model_close(&serial);
}
