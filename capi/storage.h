/* Where the state lives.
 *
 * A tensor's state is a series of pieces, each a range of its elements with one run of memory per
 * slot. Contiguous state has one piece per tensor, all in one allocation. Paged state fills slabs
 * of bounded size with whole pages; the pages of a tensor that share a slab make one piece, so that
 * small pages cost neither bookkeeping nor speed. */
#ifndef RT_STORAGE_H
#define RT_STORAGE_H

#include "capi/queue.h"

typedef struct rt_piece {
    uint64_t begin, size;
    void *slots[RT_SLOT_LIMIT]; /* NULL for a slot that the tensor lacks */
} rt_piece;

typedef struct rt_storage {
    rt_piece *pieces;
    uint64_t *first_piece; /* per tensor, and one more to end the last */
    void **slabs;
    uint64_t slab_count;
    uint64_t page_count;
} rt_storage;

#define RT_FOR_EACH_PIECE(piece, storage, tensor)                                                  \
    for (const rt_piece *(piece) = (storage)->pieces + (storage)->first_piece[tensor];             \
         (piece) < (storage)->pieces + (storage)->first_piece[(tensor) + 1]; (piece)++)

/* Allocates the optimizer's state, zeroed. Release it after a failure too. */
rt_status rt_storage_allocate(rt_adam *optimizer);

/* Instead, gives each tensor one piece with no slots, for rt_adam_bind_state to fill. */
rt_status rt_storage_await_binding(rt_adam *optimizer);

void rt_storage_release(rt_storage *storage, rt_queue *queue);

uint64_t rt_storage_payload_bytes(const rt_adam *optimizer);

#endif
