/* Finds where one array's elements are, in the way that its class allows. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "bindings/python/reader/interpreter.h"
#include "capi/rift.h"

enum { MOST_AXES = 8 };

typedef struct view {
    uintptr_t address;
    int64_t size, item_size;
    rt_dtype dtype; /* of the real part */
    bool is_complex, is_writable;
    rt_device device;
    int rank;
    int64_t shape[MOST_AXES], strides[MOST_AXES]; /* strides are in bytes */
    bool has_shape_in_header;
} view;

/* An array is declined if Python has to look at it. A failure leaves an exception set. */
typedef enum outcome { FAILED = -1, DECLINED, VIEWED } outcome;

/* Where a torch tensor keeps what DLPack leaves out, in words; see `map_headers` in Python. */
typedef struct header_map {
    uint64_t header, storage, keys, lazy_signs, data, capacity;
} header_map;

/* Remembers the latest class and type, since most lists have one of each. */
typedef struct viewer {
    PyObject *ways; /* gives a class's `Way`, or None */
    PyObject *class, *way, *dtype;
    rt_dtype code;
    /* The way's fields. */
    PyObject *dtype_of, *code_of, *attributes_of, *is_sound;
    const struct dl_exchange *exchange;
    const header_map *map;
} viewer;

/* Loads the `Way` of the array's class into the viewer. DECLINED if the class has none. */
outcome choose_way(viewer *viewer, PyObject *array);
/* VIEWED only for an array whose elements are all in memory, and are the numbers it stands for. */
outcome view_array(viewer *viewer, PyObject *array, view *view);
void close_viewer(viewer *viewer);

static inline const uint64_t *header_of(const header_map *map, PyObject *tensor) {
    return ((const uint64_t *const *)tensor)[map->header];
}

/* NULL if the tensor has no storage. */
static inline const uint64_t *storage_of(const header_map *map, const uint64_t *header) {
    return ((const uint64_t *const *)header)[map->storage];
}
