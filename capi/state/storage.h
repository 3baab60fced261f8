/* Where the state lives.
 *
 * A tensor's state is a series of pieces. Contiguous or spilled state has one piece per tensor, all
 * in one allocation. Paged state fills allocations of bounded size with whole pages. The pages of a
 * tensor that share an allocation make one piece, so that small pages cost neither bookkeeping nor
 * speed.
 */
#ifndef RT_STORAGE_H
#define RT_STORAGE_H

#include "capi/optimizer/fields.h"

/* Allocates the optimizer's state, zeroed; bound state gets one empty piece per tensor. Release it
 * after a failure too. */
rt_status rt_storage_create(rt_adam *optimizer, const char *spill);
void rt_storage_release(rt_storage *storage, rt_queue *queue);

/* Refuses to let a forked child write state that it shares with its parent. */
rt_status rt_storage_check_owner(const rt_storage *storage);

uint64_t rt_storage_payload_bytes(const rt_adam *optimizer);

#endif
