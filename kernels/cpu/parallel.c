#include "kernels/cpu/parallel.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#include "kernels/forks.h"

typedef struct job {
    rt_range_function *run;
    const void *work;
    uint64_t count, shares;
    _Atomic uint64_t next;
    _Atomic int64_t busy_time; /* the threads' CPU time: about what one alone would have taken */
} job;

static int64_t nanoseconds(clockid_t clock) {
    struct timespec time = {0};
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Each thread repeatedly claims a fraction of the work that is left. So a thread that starts late
 * or is descheduled delays little, and the last claims are small enough for all to end together. */
static void work_on(void *shared, size_t thread) {
    (void)thread;
    job *job = shared;
    const int64_t start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    for (uint64_t begin = job->next; begin < job->count;) {
        const uint64_t end = begin + (job->count - begin) / job->shares + 1;
        if (atomic_compare_exchange_weak(&job->next, &begin, end)) {
            job->run(job->work, begin, end);
            begin = job->next;
        }
    }
    job->busy_time += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start;
}

#if defined(_OPENMP)
#include <omp.h>

static int32_t usable_threads(int32_t requested) {
    return requested ? requested : omp_get_max_threads();
}

static void *idle(void *nothing) { return nothing; }

static bool can_start(int32_t count) {
    pthread_t *threads = calloc((size_t)count, sizeof *threads);
    int32_t started = 0;
    while (threads && started < count && pthread_create(&threads[started], NULL, idle, NULL) == 0)
        started++;
    for (int32_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    free((void *)threads);
    return started == count;
}

/* OpenMP ends the process if it cannot start a thread, as under a cap on memory. So before asking
 * it for more threads than ever before, check that so many can be started. */
static int32_t startable_threads(int32_t wanted) {
    static _Thread_local int32_t tried = 1;
    if (wanted > tried && can_start(wanted - tried))
        tried = wanted;
    return wanted < tried ? wanted : tried;
}

static void run_on_threads(job *job, int32_t threads) {
#pragma omp parallel num_threads(startable_threads(threads))
    work_on(job, 0);
}
#elif defined(__APPLE__)
#include <dispatch/dispatch.h>
#include <unistd.h>

static int32_t usable_threads(int32_t requested) {
    return requested ? requested : (int32_t)sysconf(_SC_NPROCESSORS_ONLN);
}

static void run_on_threads(job *job, int32_t threads) {
    dispatch_apply_f((size_t)threads, DISPATCH_APPLY_AUTO, job, work_on);
}
#else
static int32_t usable_threads(int32_t requested) {
    (void)requested;
    return 1;
}

static void run_on_threads(job *job, int32_t threads) {
    (void)threads;
    work_on(job, 0);
}
#endif

static _Atomic int32_t requested_threads;

void rt_parallel_set_threads(int32_t count) { requested_threads = count; }

/* A forked child has none of its parent's workers, and would wait for them for ever. */
int32_t rt_parallel_threads(void) {
    return rt_is_forked_child() ? 1 : usable_threads(requested_threads);
}

/* Threads can be slower than one thread. When another pool is spinning on the cores, as that of
 * NumPy's BLAS does after a product, ours wait milliseconds for each other.
 *
 * So `credit` sums the time that threaded calls have saved or lost. When it falls below zero, calls
 * stay on the calling thread for REST_PER_LOSS times the shortfall, which holds the cost of trying
 * threads again to about 1%. MOST_CREDIT limits how long past gains can hide new losses, and
 * MOST_DEBT limits the rest after a single stall. Concurrent callers may lose each other's updates,
 * which affects only speed. */
enum { MILLISECOND = 1000000, REST_PER_LOSS = 100 };
enum { MOST_CREDIT = 200 * MILLISECOND, MOST_DEBT = 30 * MILLISECOND };
static _Atomic int64_t credit = INT64_C(20) * MILLISECOND, resting_until;

static void account_for(int64_t saved, int64_t now) {
    const int64_t balance = credit + saved;
    if (balance < 0)
        resting_until = now + REST_PER_LOSS * (balance > -MOST_DEBT ? -balance : MOST_DEBT);
    credit = balance < 0 ? 0 : balance < MOST_CREDIT ? balance : MOST_CREDIT;
}

void rt_parallel_for(rt_range_function *run, const void *work, uint64_t count,
                     uint64_t useful_threads) {
    enum { SHARES_PER_THREAD = 8 };
    uint64_t threads = useful_threads > 1 ? (uint64_t)rt_parallel_threads() : 1;
    const int64_t start = threads > 1 ? nanoseconds(CLOCK_MONOTONIC) : 0;
    /* A caller who has set the thread count gets threads even during a rest. */
    if (threads == 1 || (start < resting_until && !requested_threads)) {
        run(work, 0, count);
        return;
    }
    if (threads > useful_threads)
        threads = useful_threads;
    job job = {run, work, count, threads * SHARES_PER_THREAD, 0, 0};
    run_on_threads(&job, (int32_t)threads);
    const int64_t end = nanoseconds(CLOCK_MONOTONIC);
    account_for(job.busy_time - (end - start), end);
}
