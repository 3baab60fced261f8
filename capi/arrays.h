/* Checks on callers' arrays, and the messages that name what is wrong with them. */
#ifndef RT_ARRAYS_H
#define RT_ARRAYS_H

#include "capi/queue.h"

#define RT_MOST_ELEMENTS (UINT64_C(1) << 48)

/* What to call an array: "the gradient of 'bias'", or "gradient 3" if it has no name. */
typedef struct rt_label {
    const char *role;
    const char *name;
    uint64_t index;
} rt_label;

/* The index of an array that its role alone names. */
#define RT_UNNUMBERED UINT64_MAX

typedef struct rt_label_text {
    char text[256];
} rt_label_text;

rt_label_text rt_describe(rt_label label);

static inline bool rt_is_float_type(rt_dtype type) {
    return type == RT_FLOAT32 || type == RT_FLOAT64 || type == RT_BFLOAT16 || type == RT_FLOAT16;
}

static inline rt_array rt_slice(const rt_array *array, uint64_t begin, uint64_t size) {
    char *data = array->data;
    return (rt_array){data ? data + begin * rt_dtype_size(array->dtype) : NULL, size, array->dtype};
}

static inline bool rt_same_array(const rt_array *a, const rt_array *b) {
    return a->data == b->data && a->size == b->size && a->dtype == b->dtype;
}

/* Passes an absent array, or an aligned one of `size` floats that the queue's device can reach. */
rt_status rt_check_array(rt_queue *queue, const rt_array *array, uint64_t size, rt_label label);

/* The same for an array whose type is known to be right. */
rt_status rt_check_memory(rt_queue *queue, const rt_array *array, uint64_t size, bool may_be_pinned,
                          rt_label label);

typedef struct rt_region {
    uintptr_t begin, end;
    bool written;
    uint32_t optimizer; /* its owner's place in a joint step, and else 0 */
    rt_label label;
} rt_region;

rt_region rt_region_of(const rt_array *array, bool written, rt_label label);

/* Refuses a written region that overlaps any other. Reorders the regions. */
rt_status rt_check_overlap(rt_region *regions, uint64_t count);

/* Refuses a region that overlaps one of `held`, which are sorted, disjoint and not empty. */
rt_status rt_check_clear_of(rt_region region, const rt_region *held, uint64_t count);

typedef struct rt_bad_element {
    bool is_found, is_too_large;
    uint64_t index;
    double number;
} rt_bad_element;

/* The first element that is not finite in `type` or, if `nonnegative`, is below zero. */
rt_status rt_find_bad_element(rt_queue *queue, const rt_array *array, rt_dtype type,
                              bool nonnegative, rt_bad_element *bad);

/* Fails with `status`, naming the element. */
rt_status rt_fail_at_element(rt_bad_element bad, rt_label label, rt_status status);

/* Both of those. */
rt_status rt_fail_at_bad_element(rt_queue *queue, const rt_array *array, rt_dtype type,
                                 bool nonnegative, rt_label label, rt_status status);

rt_status rt_read_element(rt_queue *queue, const rt_array *array, uint64_t index, double *element);

/* Zeroes the arrays that are present. */
rt_status rt_zero_arrays(rt_queue *queue, const rt_array *arrays, uint64_t count);

#endif
