#include "kernels/cpu/parallel.h"

#include <stdatomic.h>
#include <time.h>

#include "kernels/cpu/team.h"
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
static void work_on(void *shared) {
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

static _Atomic int32_t requested_threads;

void rt_parallel_set_threads(int32_t count) { requested_threads = count; }

/* A forked child has none of its parent's workers, and would wait for them for ever. */
int32_t rt_parallel_threads(void) {
    const int32_t requested = requested_threads;
    return rt_is_forked_child() ? 1 : requested ? requested : rt_team_default_size();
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
    rt_team_run(work_on, &job, (int32_t)threads);
    const int64_t end = nanoseconds(CLOCK_MONOTONIC);
    account_for(job.busy_time - (end - start), end);
}
