#include "capi/optimizer/shape.h"

#include <stdbool.h>
#include <stddef.h>

#include "capi/error.h"

static bool has_size(const uint64_t *lengths, uint64_t rank, uint64_t size) {
    uint64_t product = 1;
    bool overflows = false;
    for (uint64_t axis = 0; axis < rank; axis++) {
        if (lengths[axis] == 0)
            return size == 0;
        overflows |= __builtin_mul_overflow(product, lengths[axis], &product);
    }
    return !overflows && product == size;
}

/* Whether some order of the axes lists the elements one after another. */
static bool is_dense(const rt_axis *axes, uint64_t rank, uint64_t size) {
    for (uint64_t covered = 1; covered < size;) {
        const rt_axis *next = axes;
        while (next < axes + rank && next->stride != covered)
            next++;
        if (next == axes + rank)
            return false;
        covered *= next->length;
    }
    return true;
}

rt_status rt_read_shape(const rt_parameter *parameter, rt_axis axes[RT_MOST_AXES], uint64_t *rank) {
    const uint64_t size = parameter->value.size;
    if (parameter->rank > RT_MOST_AXES)
        return RT_REFUSE("'%.200s' has %" PRIu64 " axes; there can be at most %d", parameter->name,
                         parameter->rank, RT_MOST_AXES);
    const uint64_t *lengths = parameter->rank > 0 ? parameter->shape : &size;
    const uint64_t *strides = parameter->rank > 0 ? parameter->strides : NULL;
    *rank = parameter->rank > 0 ? parameter->rank : 1;
    if (!lengths)
        return RT_REFUSE("the shape of '%.200s' is null", parameter->name);
    if (!has_size(lengths, *rank, size))
        return RT_REFUSE("the shape of '%.200s' does not multiply out to its %" PRIu64 " elements",
                         parameter->name, size);
    uint64_t row_major = 1;
    for (uint64_t axis = *rank; axis-- > 0; row_major *= lengths[axis]) {
        const uint64_t stride = strides ? strides[axis] : row_major;
        axes[axis] = (rt_axis){lengths[axis], lengths[axis] > 1 && size > 0 ? stride : 0};
    }
    if (!is_dense(axes, *rank, size))
        return RT_REFUSE("the strides of '%.200s' leave gaps or repeat elements", parameter->name);
    return RT_OK;
}
