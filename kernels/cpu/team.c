#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for RTLD_DEFAULT and CPU_COUNT
#include "kernels/cpu/team.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "capi/rift.h"

typedef struct team {
    rt_team_function *run;
    void *shared;
    int32_t size;
} team;

/* ---- OpenMP ---------------------------------------------------------------------------------- */

/* GNU's entry points, which LLVM's and Intel's runtimes have too. They are looked up, not linked,
 * so that librift loads where there is no OpenMP. */
typedef void parallel_function(rt_team_function *run, void *shared, unsigned size, unsigned flags);
typedef int max_threads_function(void);
static parallel_function *_Atomic openmp_parallel;
static max_threads_function *_Atomic openmp_max_threads;

static bool take_openmp_from(void *library) {
    void *parallel = dlsym(library, "GOMP_parallel");
    void *max_threads = parallel ? dlsym(library, "omp_get_max_threads") : NULL;
    if (!max_threads) {
        (void)dlerror(); /* or the program would take this error for its own */
        return false;
    }
    openmp_max_threads = (max_threads_function *)max_threads;
    openmp_parallel = (parallel_function *)parallel;
    return true;
}

/* First the runtime that the program or torch has made global, whatever its name. Otherwise GNU's,
 * which a torch that is loaded later will share, since its copy has the same name. */
static void load_openmp(void) {
    if (take_openmp_from(RTLD_DEFAULT))
        return;
    void *library = dlopen("libgomp.so.1", RTLD_NOW);
    if (library)
        take_openmp_from(library);
    else
        (void)dlerror();
}

/* Looks on first use, not when librift loads, so that a torch that is imported in between keeps
 * its own copy. While there is none it keeps looking, for torch may still bring one. */
static bool has_openmp(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
#ifdef RT_NO_OPENMP
    return false;
#endif
    pthread_once(&once, load_openmp);
    return openmp_parallel || take_openmp_from(RTLD_DEFAULT);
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
 * it for a larger team, check that so many more can be started. A smaller team ends the others. */
static int32_t startable_threads(int32_t wanted) {
    static _Thread_local int32_t running = 1;
    if (wanted <= running || can_start(wanted - running))
        running = wanted;
    return running;
}

/* ---- The system's threads -------------------------------------------------------------------- */

#ifdef __APPLE__
#include <dispatch/dispatch.h>

static const char system_source[] = "libdispatch";

static int32_t system_size(void) { return (int32_t)sysconf(_SC_NPROCESSORS_ONLN); }

static void run_one(void *whole, size_t index) {
    (void)index;
    const team *all = whole;
    all->run(all->shared);
}

static void run_on_system_threads(team *all) {
    dispatch_apply_f((size_t)all->size, DISPATCH_APPLY_AUTO, all, run_one);
}
#else
static const char system_source[] = "pthreads";

/* As many as OpenMP would use. */
static int32_t system_size(void) {
    const char *setting = getenv("OMP_NUM_THREADS");
    long size = setting ? strtol(setting, NULL, 10) : 0;
    if (size < 1) {
        cpu_set_t allowed;
        const bool is_known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
        size = is_known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    }
    return size < RT_MOST_THREADS ? (int32_t)size : RT_MOST_THREADS;
}

/* Each thread hands half of its team to a new one, so that no thread has to start them all. */
static void *run_in_halves(void *whole) {
    const team *all = whole;
    team other = {all->run, all->shared, all->size / 2};
    team own = {all->run, all->shared, all->size - other.size};
    pthread_t thread;
    if (other.size > 0 && pthread_create(&thread, NULL, run_in_halves, &other) == 0) {
        run_in_halves(&own);
        pthread_join(thread, NULL);
    } else {
        all->run(all->shared);
    }
    return NULL;
}

static void run_on_system_threads(team *all) { run_in_halves(all); }
#endif

/* ---- Either ---------------------------------------------------------------------------------- */

void rt_team_run(rt_team_function *run, void *shared, int32_t size) {
    if (has_openmp())
        openmp_parallel(run, shared, (unsigned)startable_threads(size), 0);
    else
        run_on_system_threads(&(team){run, shared, size});
}

int32_t rt_team_default_size(void) { return has_openmp() ? openmp_max_threads() : system_size(); }

const char *rt_team_source(void) { return has_openmp() ? "openmp" : system_source; }
