/* Where the state lives.
 *
 * A tensor's state is a series of pieces. Contiguous or spilled state has one piece per tensor, all
 * in one allocation. Paged state fills slabs of bounded size with whole pages; the pages of a
 * tensor that share a slab make one piece, so that small pages cost neither bookkeeping nor speed.
 */
#ifndef RT_STORAGE_H
#define RT_STORAGE_H

#include <sys/types.h>

#include "capi/queue.h"
#include "capi/state/fields.h"

typedef struct rt_storage {
    rt_piece *pieces;
    uint64_t *first_piece; /* per tensor, and one more to end the last */
    void **slabs;
    uint64_t slab_count, page_count;
    uint64_t spilled_bytes; /* the size of the one slab, if that is spilled */
    pid_t spilling_process; /* 0 unless the state is spilled */
} rt_storage;

#define RT_FOR_EACH_PIECE(piece, storage, tensor)                                                  \
    for (const rt_piece *(piece) = (storage)->pieces + (storage)->first_piece[tensor];             \
         (piece) < (storage)->pieces + (storage)->first_piece[(tensor) + 1]; (piece)++)

/* Allocates the optimizer's state, zeroed; bound state gets one empty piece per tensor. Release it
 * after a failure too. */
rt_status rt_storage_create(rt_adam *optimizer, const char *spill);
void rt_storage_release(rt_storage *storage, rt_queue *queue);

/* Refuses to let a forked child write state that it shares with its parent. */
rt_status rt_storage_check_owner(const rt_storage *storage);

uint64_t rt_storage_payload_bytes(const rt_adam *optimizer);

#endif
