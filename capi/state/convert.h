/* Converts state between precisions, on the host. */
#ifndef RT_STATE_CONVERT_H
#define RT_STATE_CONVERT_H

#include "capi/queue.h"

/* A slot's elements, and their scales if they are blocks. */
typedef struct rt_stored_slot {
    rt_array elements, scales;
} rt_stored_slot;

/* `begin` must be a multiple of RT_BLOCK_SIZE if there are scales. */
rt_stored_slot rt_slice_slot(const rt_stored_slot *slot, uint64_t begin, uint64_t size);

/* `begin` is the position in the tensor, which decides how an element is rounded. */
rt_status rt_convert_slot(rt_queue *host, rt_stored_slot to, rt_stored_slot from, uint64_t begin,
                          bool is_square);

/* Converts between int16 and int8 remainders. An absent `from` gives zeros. */
void rt_convert_remainder(rt_array to, rt_array from);

#endif
