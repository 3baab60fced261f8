#include "capi/norm.h"

#include <math.h>

#include "capi/arrays.h"
#include "capi/error.h"

rt_status rt_measure_squares(rt_queue *queue, const rt_array *gradients, uint64_t count,
                             rt_extent *rows, uint64_t row_count) {
    for (uint64_t i = 0; i < count; i++)
        rt_queue_push_measurement(queue, &gradients[i], RT_MEASURE_SQUARES, i);
    return rt_queue_measure(queue, rows, row_count);
}

rt_status rt_fail_at_norm(rt_queue *queue, const rt_array *gradients, const char *const *names,
                          uint64_t count, const rt_extent *rows) {
    for (uint64_t i = 0; i < count; i++)
        if (!isfinite(rows[i].largest))
            return rt_fail_at_bad_element(queue, &gradients[i], gradients[i].dtype, false,
                                          (rt_label){"gradient", names ? names[i] : NULL, i},
                                          RT_ERROR_NONFINITE);
    return RT_FAIL(RT_ERROR_OVERFLOW, "the gradient norm overflows float64");
}
