#include "capi/storage.h"

#include <stdlib.h>

#include "capi/optimizer.h"

enum {
    SLAB_BYTES = 8 << 20,
    RUN_ALIGNMENT = 64,
    /* A slab is aligned by hand, and so is the run of each slot of its last piece. */
    SLAB_PADDING = RUN_ALIGNMENT * (1 + RT_SLOT_LIMIT),
    /* Cutting after a multiple of this many pages keeps values as aligned as their state. */
    PAGES_PER_CUT = 16
};

/* The layout is walked three times: to count the pieces and slabs, to allocate the slabs, and to
 * point the pieces into them. */
typedef enum pass { COUNT, ALLOCATE, PLACE } pass;

typedef struct walk {
    pass pass;
    rt_adam *optimizer;
    uint64_t piece_count, slab_count, slab_bytes;
} walk;

static rt_status close_slab(walk *walk) {
    if (walk->slab_bytes == 0)
        return RT_OK;
    if (walk->pass == ALLOCATE) {
        rt_queue *queue = &walk->optimizer->queue;
        rt_storage *storage = &walk->optimizer->storage;
        RT_TRY(rt_queue_report(queue, queue->backend->allocate(queue->context,
                                                               walk->slab_bytes + RUN_ALIGNMENT,
                                                               &storage->slabs[walk->slab_count])));
        storage->slab_count++;
    }
    walk->slab_count++;
    walk->slab_bytes = 0;
    return RT_OK;
}

static void add_piece(walk *walk, rt_piece piece, unsigned slots, uint64_t element_bytes) {
    rt_storage *storage = &walk->optimizer->storage;
    const uint64_t run_bytes = piece.size * element_bytes;
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++) {
        if (!(slots & RT_USES_SLOT_0 << slot))
            continue;
        if (walk->pass == PLACE) {
            char *slab = storage->slabs[walk->slab_count];
            piece.slots[slot] = slab + -(uintptr_t)slab % RUN_ALIGNMENT + walk->slab_bytes;
        }
        walk->slab_bytes += run_bytes + -run_bytes % RUN_ALIGNMENT;
    }
    if (walk->pass == PLACE)
        storage->pieces[walk->piece_count] = piece;
    walk->piece_count++;
}

/* How many of the `left` elements go in the open slab: all, or whole pages, or none. */
static uint64_t paged_piece_size(const walk *walk, uint64_t left, uint64_t state_bytes) {
    const uint64_t page_size = walk->optimizer->settings.page_size;
    const uint64_t taken = walk->slab_bytes + SLAB_PADDING;
    const uint64_t room = taken < SLAB_BYTES ? (SLAB_BYTES - taken) / state_bytes : 0;
    if (left <= room)
        return left;
    uint64_t pages = room / page_size;
    if (page_size % PAGES_PER_CUT != 0 && (pages >= PAGES_PER_CUT || walk->slab_bytes > 0))
        pages -= pages % PAGES_PER_CUT;
    if (pages == 0 && walk->slab_bytes == 0)
        return left < page_size ? left : page_size;
    return pages * page_size;
}

static unsigned slots_of(const rt_adam *optimizer, uint64_t tensor) {
    return optimizer->settings.groups[optimizer->tensors[tensor].group].slots;
}

static uint64_t state_bytes_per_element(const rt_adam *optimizer, uint64_t tensor) {
    return (uint64_t)__builtin_popcount(slots_of(optimizer, tensor)) *
           rt_dtype_size(optimizer->values[tensor].dtype);
}

static rt_status walk_layout(walk *walk) {
    rt_adam *optimizer = walk->optimizer;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const rt_array *value = &optimizer->values[i];
        const uint64_t state_bytes = state_bytes_per_element(optimizer, i);
        const bool paged = optimizer->settings.state_storage == RT_STATE_PAGED && state_bytes > 0;
        for (uint64_t begin = 0; begin < value->size;) {
            const uint64_t left = value->size - begin;
            const uint64_t size = paged ? paged_piece_size(walk, left, state_bytes) : left;
            if (size > 0)
                add_piece(walk, (rt_piece){.begin = begin, .size = size}, slots_of(optimizer, i),
                          rt_dtype_size(value->dtype));
            if (size < left)
                RT_TRY(close_slab(walk));
            begin += size;
        }
        optimizer->storage.first_piece[i + 1] = walk->piece_count;
    }
    return close_slab(walk);
}

rt_status rt_storage_allocate(rt_adam *optimizer) {
    rt_storage *storage = &optimizer->storage;
    for (uint64_t i = 0; i < optimizer->count; i++) {
        const uint64_t size = optimizer->values[i].size;
        if (optimizer->settings.state_storage == RT_STATE_PAGED && size > 0)
            storage->page_count += (size - 1) / optimizer->settings.page_size + 1;
    }
    storage->first_piece = calloc(optimizer->count + 1, sizeof *storage->first_piece);
    if (!storage->first_piece)
        return RT_OUT_OF_MEMORY();
    walk counted = {.pass = COUNT, .optimizer = optimizer};
    RT_TRY(walk_layout(&counted));
    storage->pieces = calloc(counted.piece_count + 1, sizeof *storage->pieces);
    storage->slabs = (void **)calloc(counted.slab_count + 1, sizeof *storage->slabs);
    if (!storage->pieces || !storage->slabs)
        return RT_OUT_OF_MEMORY();
    RT_TRY(walk_layout(&(walk){.pass = ALLOCATE, .optimizer = optimizer}));
    return walk_layout(&(walk){.pass = PLACE, .optimizer = optimizer});
}

rt_status rt_storage_await_binding(rt_adam *optimizer) {
    rt_storage *storage = &optimizer->storage;
    storage->first_piece = calloc(optimizer->count + 1, sizeof *storage->first_piece);
    storage->pieces = calloc(optimizer->count, sizeof *storage->pieces);
    if (!storage->first_piece || !storage->pieces)
        return RT_OUT_OF_MEMORY();
    for (uint64_t i = 0; i < optimizer->count; i++) {
        storage->pieces[i].size = optimizer->values[i].size;
        storage->first_piece[i + 1] = i + 1;
    }
    return RT_OK;
}

uint64_t rt_storage_payload_bytes(const rt_adam *optimizer) {
    uint64_t bytes = 0;
    for (uint64_t i = 0; i < optimizer->count; i++)
        RT_FOR_EACH_PIECE(piece, &optimizer->storage, i)
            for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
                if (piece->slots[slot])
                    bytes += piece->size * rt_dtype_size(optimizer->values[i].dtype);
    return bytes;
}

void rt_storage_release(rt_storage *storage, rt_queue *queue) {
    for (uint64_t i = 0; i < storage->slab_count; i++)
        queue->backend->release(queue->context, storage->slabs[i]);
    free((void *)storage->slabs);
    free(storage->pieces);
    free(storage->first_piece);
}
