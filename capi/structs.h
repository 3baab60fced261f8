/* Structs that begin with struct_size, as callers built against any release pass them. */
#ifndef RT_STRUCTS_H
#define RT_STRUCTS_H

#include <stddef.h>

#include "capi/rift.h"

/* The size of a struct whose first release ended at `field`. */
#define RT_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

/* Copies a caller's struct, which may be older or newer than ours. Fields that it lacks become 0;
 * fields that we lack must be 0. */
rt_status rt_read_struct(const char *name, const void *theirs, uint64_t least_size, void *ours,
                         uint64_t our_size);

rt_status rt_check_struct_size(const char *name, uint64_t size, uint64_t least_size);

/* Fills as much of a caller's struct as both sides know, keeping its struct_size. */
void rt_write_struct(void *theirs, const void *ours, uint64_t our_size);

#endif
