#include "capi/norm.h"

#include <math.h>

#include "capi/arrays.h"
#include "capi/error.h"

static void push_gradients(rt_queue *queue, const rt_array *gradients, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        rt_queue_push_measurement(queue, &gradients[i], RT_MEASURE_SQUARES, i);
}

/* The power of two that brings the squares of float64 elements into range. If it is not 0, the
 * float32 ones are either all zero or negligible. */
static int shift_for(const rt_extent *rows, uint64_t count) {
    double largest = 0;
    for (uint64_t i = 0; i < count; i++)
        largest = rows[i].largest > largest ? rows[i].largest : largest;
    if (largest > 0x1p400 && isfinite(largest))
        return -600;
    return largest < 0x1p-400 && largest > 0 ? 600 : 0;
}

rt_status rt_measure_norm(rt_queue *queue, const rt_array *gradients, uint64_t count, double scale,
                          rt_extent *rows, uint64_t row_count, double *norm) {
    push_gradients(queue, gradients, count);
    RT_TRY(rt_queue_measure(queue, 1, rows, row_count));
    const int shift = shift_for(rows, count);
    if (shift != 0) {
        push_gradients(queue, gradients, count);
        RT_TRY(rt_queue_measure(queue, ldexp(1, shift), rows, count));
    }
    double sum = 0;
    for (uint64_t i = 0; i < count; i++)
        if (shift == 0 || gradients[i].dtype == RT_FLOAT64 || !isfinite(rows[i].largest))
            sum += rows[i].sum_of_squares;
    int exponent = 0;
    const double fraction = frexp(scale, &exponent);
    *norm = ldexp(sqrt(sum) * fraction, exponent - shift);
    return RT_OK;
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
