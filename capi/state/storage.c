#include "capi/state/storage.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "capi/state/spill.h"

enum {
    MOST_ALLOCATION_BYTES = 8 << 20,
    ALIGNMENT = 64,
    /* Room to align the allocation, and then each field of its last piece. */
    PADDING = ALIGNMENT * (1 + RT_ARRAY_FIELDS),
    /* Cutting after a multiple of this many pages keeps values as aligned as their state. */
    PAGES_PER_CUT = 16
};

/* The layout is walked three times: to count the pieces and allocations, to allocate, and
 * to point the pieces into the memory. */
typedef enum pass { COUNT, ALLOCATE, PLACE } pass;

typedef struct walk {
    pass pass;
    rt_adam *optimizer;
    const char *spill;
    uint64_t piece_count, allocation_count, filled_bytes;
} walk;

static rt_status allocate(const walk *walk) {
    rt_queue *queue = &walk->optimizer->queue;
    rt_storage *storage = &walk->optimizer->storage;
    const uint64_t bytes = walk->filled_bytes + ALIGNMENT;
    void **allocation = &storage->allocations[storage->allocation_count];
    if (walk->spill)
        RT_TRY(rt_spill_open(queue, walk->spill, bytes, allocation));
    else
        RT_TRY(rt_queue_allocate(queue, RT_ON_DEVICE, bytes, allocation));
    storage->spilled_bytes = walk->spill ? bytes : 0;
    storage->allocation_count++;
    return RT_OK;
}

/* A place to spill to is tried even with nothing to put there, so that a wrong one is refused. */
static rt_status close_allocation(walk *walk) {
    if (walk->filled_bytes == 0 && !walk->spill)
        return RT_OK;
    if (walk->pass == ALLOCATE)
        RT_TRY(allocate(walk));
    walk->allocation_count++;
    walk->filled_bytes = 0;
    return RT_OK;
}

static uint64_t field_bytes(const rt_adam *optimizer, uint64_t tensor, int field, uint64_t size) {
    if (!(rt_possible_fields(optimizer, tensor) >> field & 1))
        return 0;
    const rt_layout layout = rt_layout_of(optimizer, tensor);
    return rt_stored_size(layout, field, size) * rt_dtype_size(rt_field_type(layout, field));
}

static void add_piece(walk *walk, uint64_t tensor, rt_piece piece) {
    rt_storage *storage = &walk->optimizer->storage;
    for (int field = 0; field < RT_ARRAY_FIELDS; field++) {
        const uint64_t bytes = field_bytes(walk->optimizer, tensor, field, piece.size);
        if (walk->pass == PLACE && bytes > 0) {
            char *allocation = storage->allocations[walk->allocation_count];
            piece.fields[field] =
                allocation + -(uintptr_t)allocation % ALIGNMENT + walk->filled_bytes;
        }
        walk->filled_bytes += bytes + -bytes % ALIGNMENT;
    }
    if (walk->pass == PLACE)
        storage->pieces[walk->piece_count] = piece;
    walk->piece_count++;
}

/* How many of the `left` elements go in the open allocation: all, or whole pages, or none. */
static uint64_t piece_size(const walk *walk, uint64_t tensor, uint64_t left) {
    const rt_settings *settings = &walk->optimizer->settings;
    uint64_t block_bytes = 0;
    for (int field = 0; field < RT_ARRAY_FIELDS; field++)
        block_bytes += field_bytes(walk->optimizer, tensor, field, RT_BLOCK_SIZE);
    if (settings->state_storage != RT_STATE_PAGED || walk->spill || block_bytes == 0)
        return left;

    const uint64_t taken = walk->filled_bytes + PADDING, page_size = settings->page_size;
    const uint64_t room = taken < MOST_ALLOCATION_BYTES
                              ? (MOST_ALLOCATION_BYTES - taken) / block_bytes * RT_BLOCK_SIZE
                              : 0;
    if (left <= room)
        return left;
    uint64_t pages = room / page_size;
    if (page_size % PAGES_PER_CUT != 0 && (pages >= PAGES_PER_CUT || walk->filled_bytes > 0))
        pages -= pages % PAGES_PER_CUT;
    if (pages == 0 && walk->filled_bytes == 0)
        return left < page_size ? left : page_size;
    return pages * page_size;
}

static rt_status walk_layout(walk *walk) {
    rt_adam *optimizer = walk->optimizer;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        for (uint64_t begin = 0; begin < optimizer->values[i].size;) {
            const uint64_t left = optimizer->values[i].size - begin;
            const uint64_t size = piece_size(walk, i, left);
            if (size > 0)
                add_piece(walk, i, (rt_piece){.begin = begin, .size = size});
            if (size < left)
                RT_TRY(close_allocation(walk));
            begin += size;
        }
        optimizer->storage.first_piece[i + 1] = walk->piece_count;
    }
    return close_allocation(walk);
}

static rt_status await_binding(rt_adam *optimizer) {
    rt_storage *storage = &optimizer->storage;
    storage->pieces = calloc(optimizer->count, sizeof *storage->pieces);
    if (!storage->pieces)
        return RT_OUT_OF_MEMORY();
    for (uint64_t i = 0; i < optimizer->count; i++) {
        storage->pieces[i].size = optimizer->values[i].size;
        storage->first_piece[i + 1] = i + 1;
    }
    return RT_OK;
}

rt_status rt_storage_create(rt_adam *optimizer, const char *spill) {
    rt_storage *storage = &optimizer->storage;
    storage->spilling_process = spill ? getpid() : 0;
    storage->spill_place = spill ? strdup(spill) : NULL;
    storage->first_piece = calloc(optimizer->count + 1, sizeof *storage->first_piece);
    if (!storage->first_piece || (spill && !storage->spill_place))
        return RT_OUT_OF_MEMORY();
    if (rt_has_bound_state(optimizer))
        return await_binding(optimizer);
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const uint64_t size = optimizer->values[i].size;
        if (optimizer->settings.state_storage == RT_STATE_PAGED && size > 0)
            storage->page_count += (size - 1) / optimizer->settings.page_size + 1;
    }
    walk counted = {.pass = COUNT, .optimizer = optimizer, .spill = spill};
    RT_TRY(walk_layout(&counted));
    storage->pieces = calloc(counted.piece_count + 1, sizeof *storage->pieces);
    storage->allocations =
        (void **)calloc(counted.allocation_count + 1, sizeof *storage->allocations);
    if (!storage->pieces || !storage->allocations)
        return RT_OUT_OF_MEMORY();
    RT_TRY(walk_layout(&(walk){.pass = ALLOCATE, .optimizer = optimizer, .spill = spill}));
    return walk_layout(&(walk){.pass = PLACE, .optimizer = optimizer, .spill = spill});
}

rt_status rt_storage_check_owner(const rt_storage *storage) {
    if (storage->spilling_process && storage->spilling_process != getpid())
        return RT_REFUSE("a forked child cannot change spilled state, which its parent shares");
    return RT_OK;
}

uint64_t rt_storage_payload_bytes(const rt_adam *optimizer) {
    uint64_t bytes = 0;
    for (uint64_t i = 0; i < optimizer->count; i++)
        for (int field = 0; field < RT_ARRAY_FIELDS; field++)
            if (rt_has_field(optimizer, i, field))
                bytes += field_bytes(optimizer, i, field, optimizer->values[i].size);
    return bytes;
}

void rt_storage_release(rt_storage *storage, rt_queue *queue) {
    for (uint64_t i = 0; i < storage->allocation_count; i++)
        if (storage->spilled_bytes > 0)
            rt_spill_close(queue, storage->allocations[i], storage->spilled_bytes);
        else
            rt_queue_release(queue, RT_ON_DEVICE, storage->allocations[i]);
    free((void *)storage->allocations);
    free(storage->pieces);
    free(storage->first_piece);
    free(storage->spill_place);
}
