/* State that lives outside the device's own memory: in a mapped file, or pinned on the host. */
#include "capi/state/spill.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "capi/error.h"

/* Returns 0 or an errno. Reserving the file's disk space now keeps a step from failing on a full
 * disk. */
static int reserve(int file, uint64_t bytes) {
    struct statvfs disk;
    /* A reservation that is too large would fill the disk for a moment, and fail other writers. */
    if (fstatvfs(file, &disk) == 0 && disk.f_blocks > 0 && bytes / disk.f_frsize > disk.f_bavail)
        return ENOSPC;
#ifdef __APPLE__
    fstore_t store = {F_ALLOCATEALL, F_PEOFPOSMODE, 0, (off_t)bytes, 0};
    return fcntl(file, F_PREALLOCATE, &store) == 0 && ftruncate(file, (off_t)bytes) == 0 ? 0
                                                                                         : errno;
#else
    int error = 0;
    while ((error = posix_fallocate(file, 0, (off_t)bytes)) == EINTR)
        ;
    return error;
#endif
}

static int map_new_file(const char *directory, uint64_t bytes, void **memory) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/rift-state-XXXXXX", directory) >= (int)sizeof path)
        return ENAMETOOLONG;
    const int file = *directory ? mkstemp(path) : -1;
    if (file < 0)
        return *directory ? errno : ENOENT;
    unlink(path);
    int error = reserve(file, bytes);
    if (!error) {
        void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped == MAP_FAILED)
            error = errno;
        else
            *memory = mapped;
    }
    close(file);
    return error;
}

rt_status rt_spill_open(rt_queue *queue, const char *place, uint64_t bytes, void **memory) {
    const bool on_cpu = queue->device.backend == RT_BACKEND_CPU;
    if (on_cpu == (strcmp(place, "host") == 0))
        return RT_REFUSE("state_spill is '%.200s'; it must be a directory for parameters on the "
                         "cpu, and \"host\" for those on a GPU",
                         place);
    if (!on_cpu)
        return rt_queue_allocate(queue, RT_PINNED_ON_HOST, bytes, memory);
    const int error = map_new_file(place, bytes, memory);
    if (error)
        return RT_FAIL(error == ENOMEM ? RT_ERROR_OUT_OF_MEMORY : RT_ERROR_INVALID_ARGUMENT,
                       "state_spill cannot hold %" PRIu64 " bytes in '%.200s': %s", bytes, place,
                       strerror(error));
    return RT_OK;
}

void rt_spill_close(rt_queue *queue, void *memory, uint64_t bytes) {
    if (queue->device.backend == RT_BACKEND_CPU)
        munmap(memory, bytes);
    else
        rt_queue_release(queue, RT_PINNED_ON_HOST, memory);
}

rt_status rt_spill_allocate(rt_device device, const char *place, uint64_t bytes, void **memory) {
    RT_REQUIRE(place);
    RT_REQUIRE(memory);
    if (bytes == 0 || bytes > INT64_MAX)
        return RT_REFUSE("cannot spill %" PRIu64 " bytes", bytes);
    rt_queue *queue = NULL;
    RT_TRY(rt_queue_borrow(device, NULL, &queue));
    const rt_status status = rt_spill_open(queue, place, bytes, memory);
    rt_queue_return(queue);
    return status;
}

rt_status rt_spill_release(rt_device device, void *memory, uint64_t bytes) {
    RT_REQUIRE(memory);
    rt_queue *queue = NULL;
    RT_TRY(rt_queue_borrow(device, NULL, &queue));
    rt_spill_close(queue, memory, bytes);
    rt_queue_return(queue);
    return RT_OK;
}
