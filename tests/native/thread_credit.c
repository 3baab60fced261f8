/* Drives kernels/cpu/parallel.c with a made-up clock, which the linker puts in for the real one.
 *
 * Each argument is an action: `+N` lets N milliseconds pass, `=N` sets the thread count, and `N`
 * makes a call that takes one thread 10 ms and a team N ms. It prints T for a team, or else 1. */
#include <omp.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernels/cpu/parallel.h"

enum { TILES = 10 }; /* of a millisecond each */

static _Atomic long wall_milliseconds;
static _Thread_local long cpu_milliseconds;
static atomic_bool used_a_team;

int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    const long now = clock == CLOCK_MONOTONIC ? wall_milliseconds : cpu_milliseconds;
    *time = (struct timespec){now / 1000, now % 1000 * 1000000};
    return 0;
}

static void run(const void *team_milliseconds, uint64_t begin, uint64_t end) {
    cpu_milliseconds += (long)(end - begin);
    if (begin == 0) {
        used_a_team = omp_in_parallel();
        wall_milliseconds += used_a_team ? *(const long *)team_milliseconds : TILES;
    }
}

int main(int count, char **actions) {
    for (int i = 1; i < count; i++) {
        const long number = strtol(actions[i] + (actions[i][0] == '='), NULL, 10);
        if (actions[i][0] == '+') {
            wall_milliseconds += number;
        } else if (actions[i][0] == '=') {
            rt_parallel_set_threads((int32_t)number);
        } else {
            rt_parallel_for(run, &number, TILES, 2);
            putchar(used_a_team ? 'T' : '1');
        }
    }
    return 0;
}
