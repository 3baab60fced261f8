/* The MTLBuffers that librift holds, by the addresses of their contents. To the rest of the library
 * a Metal array is just such an address, which it can offset and compare like any other. */
#ifndef RT_METAL_BUFFERS_H
#define RT_METAL_BUFFERS_H

#include "kernels/metal/apple.h"

/* Takes over the caller's reference, even if it fails. A buffer may be held several times. */
rt_outcome rt_hold_buffer(rt_buffer buffer);

/* Releases one hold, and says whether there was one. */
bool rt_drop_buffer(void *object);

/* Finds the buffer that contains all these bytes. If none does, the result's `buffer` is NULL. */
rt_place rt_locate(const void *address, uint64_t bytes);

#endif
