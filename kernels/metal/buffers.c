#include "kernels/metal/buffers.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static rt_buffer *held; /* by address */
static size_t count, capacity;

static size_t count_from_or_before(const void *address) {
    size_t low = 0, high = count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if ((uintptr_t)held[middle].contents <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool insert(rt_buffer buffer) {
    if (count == capacity) {
        rt_buffer *larger = realloc(held, (2 * capacity + 64) * sizeof *larger);
        if (!larger)
            return false;
        held = larger;
        capacity = 2 * capacity + 64;
    }
    const size_t at = count_from_or_before(buffer.contents);
    memmove(held + at + 1, held + at, (count++ - at) * sizeof *held);
    held[at] = buffer;
    return true;
}

rt_outcome rt_hold_buffer(rt_buffer buffer) {
    pthread_mutex_lock(&turn);
    const bool inserted = insert(buffer);
    pthread_mutex_unlock(&turn);
    if (!inserted)
        rt_apple_release(buffer.object);
    return inserted ? RT_DONE : RT_NO_MEMORY;
}

bool rt_drop_buffer(void *object) {
    pthread_mutex_lock(&turn);
    size_t at = 0;
    while (at < count && held[at].object != object)
        at++;
    const bool found = at < count;
    if (found)
        memmove(held + at, held + at + 1, (--count - at) * sizeof *held);
    pthread_mutex_unlock(&turn);
    if (found) /* outside the lock, since this may run the caller's deallocator */
        rt_apple_release(object);
    return found;
}

rt_place rt_locate(const void *address, uint64_t bytes) {
    rt_place place = {0};
    pthread_mutex_lock(&turn);
    /* The nearest buffer holds the address, unless several buffers wrap the same memory. */
    for (size_t at = count_from_or_before(address); at-- > 0 && !place.buffer;) {
        const uint64_t offset = (uintptr_t)address - (uintptr_t)held[at].contents;
        if (offset < held[at].length && bytes <= held[at].length - offset)
            place = (rt_place){held[at].object, offset};
    }
    pthread_mutex_unlock(&turn);
    return place;
}
