#include "capi/arrays.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "capi/error.h"
#include "capi/runtime.h"

rt_label_text rt_describe(rt_label label) {
    rt_label_text out;
    if (label.name)
        (void)snprintf(out.text, sizeof out.text, "the %s of '%.200s'", label.role, label.name);
    else if (label.index == RT_UNNUMBERED)
        (void)snprintf(out.text, sizeof out.text, "%s", label.role);
    else
        (void)snprintf(out.text, sizeof out.text, "%s %" PRIu64, label.role, label.index);
    return out;
}

rt_status rt_check_array(rt_queue *queue, const rt_array *array, uint64_t size, rt_label label) {
    if (array->data && array->dtype == RT_SPARSE_ROWS)
        return RT_REFUSE("%s is a list of rows, which can only be passed to a step",
                         rt_describe(label).text);
    if (array->data && !rt_is_float_type(array->dtype))
        return RT_REFUSE("%s must be float32, float64, bfloat16 or float16",
                         rt_describe(label).text);
    return rt_check_memory(queue, array, size, false, label);
}

rt_status rt_check_memory(rt_queue *queue, const rt_array *array, uint64_t size, bool may_be_pinned,
                          rt_label label) {
    if (!array->data)
        return RT_OK;
    if (array->size != size)
        return RT_REFUSE("%s has %" PRIu64 " elements, not %" PRIu64, rt_describe(label).text,
                         array->size, size);
    if (size > RT_MOST_ELEMENTS)
        return RT_REFUSE("%s has more than 2^48 elements", rt_describe(label).text);
    if (size == 0)
        return RT_OK;
    if ((uintptr_t)array->data & (rt_dtype_size(array->dtype) - 1))
        return RT_REFUSE("%s is not aligned to its element size", rt_describe(label).text);
    const rt_residence residence = queue->backend->residence_of(queue->context, array->data);
    if (residence != RT_ON_DEVICE && !(residence == RT_PINNED_ON_HOST && may_be_pinned))
        return RT_REFUSE("%s is not in the memory of %s:%" PRId32, rt_describe(label).text,
                         rt_backend_name(queue->device.backend), queue->device.index);
    return RT_OK;
}

rt_region rt_region_of(const rt_array *array, bool written, rt_label label) {
    const uintptr_t begin = (uintptr_t)array->data;
    const uint64_t bytes = array->data ? array->size * rt_dtype_size(array->dtype) : 0;
    return (rt_region){begin, begin + bytes, written, 0, label};
}

static int by_address(const void *left, const void *right) {
    const rt_region *a = left, *b = right;
    return (a->begin > b->begin) - (a->begin < b->begin);
}

static rt_status refuse_overlap(const rt_region *a, const rt_region *b) {
    if (a->optimizer != b->optimizer)
        return RT_REFUSE("%s in optimizer %" PRIu32 " and %s in optimizer %" PRIu32 " share memory",
                         rt_describe(a->label).text, a->optimizer, rt_describe(b->label).text,
                         b->optimizer);
    return RT_REFUSE("%s and %s share memory", rt_describe(a->label).text,
                     rt_describe(b->label).text);
}

rt_status rt_check_overlap(rt_region *regions, uint64_t count) {
    qsort(regions, count, sizeof *regions, by_address);
    /* In address order, it is enough to compare each region with the earlier one that ends last. If
     * both are only read, a written region that overlaps this one overlaps that one too, and has
     * been refused already. */
    const rt_region *furthest = NULL;
    for (const rt_region *region = regions; region < regions + count; region++) {
        if (region->begin == region->end)
            continue;
        if (furthest && region->begin < furthest->end && (region->written || furthest->written))
            return refuse_overlap(furthest, region);
        if (!furthest || region->end > furthest->end)
            furthest = region;
    }
    return RT_OK;
}

rt_status rt_check_clear_of(rt_region region, const rt_region *held, uint64_t count) {
    if (region.begin == region.end || count == 0)
        return RT_OK;
    /* Finds the last one that begins before the region ends. */
    for (; count > 1; count -= count / 2)
        held += held[count / 2].begin < region.end ? count / 2 : 0;
    const bool overlaps = held->begin < region.end && region.begin < held->end;
    return overlaps ? refuse_overlap(held, &region) : RT_OK;
}

enum { FETCH_SIZE = 1024 };

/* Brings up to FETCH_SIZE elements to the host, as doubles. */
static rt_status fetch(rt_queue *queue, rt_array part, double *numbers) {
    double stored[FETCH_SIZE];
    RT_TRY(rt_queue_copy(queue, stored, part.data, part.size * rt_dtype_size(part.dtype)));
    rt_queue *host = NULL;
    RT_TRY(rt_queue_borrow_host(&host));
    rt_queue_push(host, &(rt_span){.operands = {numbers, stored},
                                   .formats = {RT_FLOAT64, (rt_format)part.dtype},
                                   .size = part.size,
                                   .uses = RT_READS_GRADIENT});
    const rt_status status =
        rt_queue_apply(host, RT_FORMULA_BLEND, &(rt_constants){.own[RT_BLEND_GAIN] = 1}, 1);
    rt_queue_return(host);
    return status;
}

rt_status rt_read_element(rt_queue *queue, const rt_array *array, uint64_t index, double *element) {
    return fetch(queue, rt_slice(array, index, 1), element);
}

rt_status rt_find_bad_element(rt_queue *queue, const rt_array *array, rt_dtype type,
                              bool nonnegative, rt_bad_element *bad) {
    *bad = (rt_bad_element){0};
    const double threshold = rt_overflow_threshold(type);
    /* A binary search on the device, so that the whole array need not be fetched. */
    uint64_t begin = 0, size = array->size;
    while (size > FETCH_SIZE) {
        const rt_array half = rt_slice(array, begin, size / 2);
        rt_extent extent;
        rt_queue_push_measurement(queue, &half,
                                  nonnegative ? RT_MEASURE_NONNEGATIVE : RT_MEASURE_LARGEST, 0);
        RT_TRY(rt_queue_measure(queue, &extent, 1));
        begin += extent.largest < threshold ? half.size : 0;
        size = extent.largest < threshold ? size - half.size : half.size;
    }
    double numbers[FETCH_SIZE];
    RT_TRY(fetch(queue, rt_slice(array, begin, size), numbers));
    for (uint64_t i = 0; i < size && !bad->is_found; i++) {
        const double x = numbers[i];
        const bool is_too_large = !(fabs(x) < threshold);
        *bad = (rt_bad_element){is_too_large || (nonnegative && x < 0), is_too_large, begin + i, x};
    }
    return RT_OK;
}

rt_status rt_fail_at_element(rt_bad_element bad, rt_label label, rt_status status) {
    if (!bad.is_found)
        return RT_FAIL(status, "%s changed while it was being checked", rt_describe(label).text);
    const double x = bad.number;
    return RT_FAIL(status, "element %" PRIu64 " of %s is %.9g%s", bad.index,
                   rt_describe(label).text, isnan(x) ? NAN : x,
                   !isfinite(x)       ? ""
                   : bad.is_too_large ? ", which does not fit float32"
                                      : ", but cannot be negative");
}

rt_status rt_fail_at_bad_element(rt_queue *queue, const rt_array *array, rt_dtype type,
                                 bool nonnegative, rt_label label, rt_status status) {
    rt_bad_element bad;
    RT_TRY(rt_find_bad_element(queue, array, type, nonnegative, &bad));
    return rt_fail_at_element(bad, label, status);
}

rt_status rt_zero_arrays(rt_queue *queue, const rt_array *arrays, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        const rt_span span = rt_span_of_array(&arrays[i], 0);
        rt_queue_push(queue, &span);
    }
    return rt_queue_apply(queue, RT_FORMULA_BLEND, &(rt_constants){0}, 1);
}
