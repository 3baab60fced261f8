/* Deals out the parts of one allocation. Code that lays parts out runs twice: first with no memory,
 * which only counts the bytes, and again once that many have been allocated. */
#ifndef RT_ARENA_H
#define RT_ARENA_H

#include <stddef.h>
#include <stdint.h>

typedef struct rt_arena {
    char *memory; /* NULL while only counting */
    uint64_t used;
} rt_arena;

/* The part is padded to a multiple of `alignment`, which is a power of two. */
static inline void *rt_arena_take(rt_arena *arena, uint64_t bytes, uint64_t alignment) {
    void *part = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += bytes + -bytes % alignment;
    return part;
}

#endif
