/* Many threads, and forks among them. tests/stress also runs these under ThreadSanitizer. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bound.h"

enum { THREADS = 16 };

static int rounds(void) {
    const char *given = getenv("STRESS_ROUNDS");
    return given ? atoi(given) : 20;
}

static void run_together(void *(*work)(void *), void *arguments, size_t stride) {
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, work, (char *)arguments + i * stride) == 0);
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

/* These borrow from a pool that all threads share. */
static void use_helpers(numbers *gradients) {
    const arrays listed = arrays_of(gradients);
    const rt_gradients set = gradient_set(listed.of, 2);
    double result = 0;
    OK(rt_clip_gradient_norm(&set, 2, &result));
    rt_loss loss;
    OK(rt_loss_init(&loss, sizeof loss));
    loss.rows = W_SIZE;
    OK(rt_loss_mse(&loss, &listed.of[0], &listed.of[0], &result));
    CHECK(result == 0);
    OK(rt_set_thread_count(0));
}

/* Resumes in a new optimizer each round. */
static void *train_alone(void *own) {
    model *m = own;
    model_open(m, rt_adamw_options_init);
    for (int round = 0; round < rounds(); round++) {
        m->gradients.w[round % W_SIZE] = NAN;
        FAILS(model_step(m), RT_ERROR_NONFINITE, "of the gradient of 'w'");
        m->gradients = samples(round);
        use_helpers(&m->gradients);
        OK(round % 2 ? model_step(m) : step_in_phases(m));
        saved_state saved;
        OK(save_state(m->optimizer, &saved));
        model_close(m);
        OK(model_create(m));
        OK(load_state(m->optimizer, &saved));
    }
    return NULL;
}

TEST(threads_with_their_own_optimizers_end_as_one_alone_does) {
    model alone, models[THREADS];
    run_together(train_alone, models, sizeof *models);
    train_alone(&alone);
    for (int i = 0; i < THREADS; i++) {
        CHECK(same_models(&models[i], &alone));
        model_close(&models[i]);
    }
    model_close(&alone);
}

/* Only the steps change anything, so the order of turns does not matter. */
static void *use_shared(void *shared) {
    model *m = shared;
    numbers gradients = samples(1), exp_avg;
    const arrays passed = arrays_of(&gradients);
    rt_step_stats stats = {.struct_size = sizeof stats};
    for (int round = 0; round < rounds(); round++) {
        OK(rt_adam_step_with(m->optimizer, passed.of, 2, 1, &stats));
        int64_t steps = 0;
        uint64_t entries = 0;
        OK(rt_adam_step_count(m->optimizer, &steps));
        OK(rt_adam_state_entry_count(m->optimizer, &entries));
        CHECK(steps >= stats.step && entries == 5);
        OK(rt_adam_read_state(m->optimizer, "exp_avg.w", &arrays_of(&exp_avg).of[0]));
        OK(rt_adam_set_option(m->optimizer, RT_ALL_GROUPS, "beta1", m->options.beta1));
        OK(rt_adam_rebind(m->optimizer, arrays_of(&m->values).of, arrays_of(&m->gradients).of, 2));
        OK(rt_adam_zero_gradients(m->optimizer));
        REFUSED(rt_adam_load_state(m->optimizer, (const char *[]){"exp_avg.w"}, passed.of, 1),
                "lacks 'step'");
    }
    return NULL;
}

TEST(threads_that_share_an_optimizer_end_as_if_in_a_row) {
    model shared, serial;
    model_open(&shared, rt_adam_options_init);
    model_open(&serial, rt_adam_options_init);
    run_together(use_shared, &shared, 0);
    for (int i = 0; i < THREADS; i++)
        use_shared(&serial);
    CHECK(same_models(&shared, &serial));
    model_close(&shared);
    model_close(&serial);
}

static _Atomic bool is_stopping;

/* Each step lowers every value by 1. */
static void lower(model *m) {
    numbers ones = {0};
    for (int i = 0; i < W_SIZE; i++)
        ones.w[i] = (float)(ones.b[i % B_SIZE] = 1);
    OK(rt_adam_step_with(m->optimizer, arrays_of(&ones).of, 2, 1, &m->stats));
}

static void *keep_lowering(void *m) {
    while (!is_stopping)
        lower(m);
    return NULL;
}

enum { STEPPED = 10, WAS_REFUSED };

static int outcome_in_child(model *m) {
    alarm(60);
    int64_t steps = 0;
    if (rt_adam_step_count(m->optimizer, &steps) == RT_OK) {
        lower(m);
        CHECK(m->values.b[0] == (double)-(steps + 1) && m->values.b[B_SIZE - 1] == m->values.b[0]);
        return STEPPED;
    }
    rt_tally tally = {.struct_size = sizeof tally};
    REFUSED(rt_adam_measure(m->optimizer, NULL, 0, 1, &tally), "was forked");
    CHECK(tally.survey[RT_TALLY_FAILED] == 1);
    model_close(m);
    return WAS_REFUSED;
}

static int fork_and_step(model *m) {
    const pid_t child = fork();
    if (child == 0)
        _exit(outcome_in_child(m));
    int status = 0;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status));
    CHECK(WEXITSTATUS(status) == STEPPED || WEXITSTATUS(status) == WAS_REFUSED);
    return WEXITSTATUS(status);
}

TEST(a_child_forked_in_mid_step_is_refused_and_any_other_steps) {
    model m;
    model_init(&m, rt_sgd_options_init);
    m.values = (numbers){0};
    m.options.learning_rate = 1;
    OK(model_create(&m));
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, keep_lowering, &m) == 0);
    for (int forks = 0, refusals = 0; refusals < rounds() / 10; forks++) {
        CHECK(forks < 1000 * rounds());
        refusals += fork_and_step(&m) == WAS_REFUSED;
    }
    is_stopping = true;
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(fork_and_step(&m) == STEPPED);
    model_close(&m);
}
