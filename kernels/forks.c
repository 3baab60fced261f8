#include "kernels/forks.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint32_t generation;

static void count_fork(void) { generation++; }

/* A library that is loaded after a fork has missed it, but Linux remembers: it flags a process that
 * has forked and not yet run exec. The flags are the seventh field after the process's name. */
static bool was_loaded_in_child(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40, FIELDS_BEFORE_FLAGS = 7 };
    char line[512] = "";
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file)
        return false;
    const char *field = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    (void)fclose(file);
    for (int i = 0; field && i < FIELDS_BEFORE_FLAGS; i++)
        field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}

/* At load, not at first use: another library in the parent may have started OpenMP or Metal. */
__attribute__((constructor)) static void watch_for_forks(void) {
    generation = was_loaded_in_child();
    pthread_atfork(NULL, NULL, count_fork);
}

uint32_t rt_fork_generation(void) { return generation; }
