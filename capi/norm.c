#include "capi/norm.h"

#include <math.h>

#include "capi/arrays.h"
#include "capi/error.h"

static void push_gradients(rt_queue *queue, const rt_array *gradients, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        rt_queue_push_measurement(queue, &gradients[i], RT_MEASURE_SQUARES, i);
}

enum { SHIFT = 600 };

/* The power of two that brings a square into range. */
static int shift_for(double magnitude) {
    if (magnitude > 0x1p400 && isfinite(magnitude))
        return -SHIFT;
    return magnitude < 0x1p-400 && magnitude > 0 ? SHIFT : 0;
}

rt_status rt_measure_squares(rt_queue *queue, const rt_array *gradients, uint64_t count,
                             rt_extent *rows, uint64_t row_count, int *shift) {
    push_gradients(queue, gradients, count);
    RT_TRY(rt_queue_measure(queue, 1, rows, row_count));
    double largest = 0;
    for (uint64_t i = 0; i < count; i++)
        largest = rows[i].largest > largest ? rows[i].largest : largest;
    *shift = shift_for(largest);
    if (*shift == 0)
        return RT_OK;
    push_gradients(queue, gradients, count);
    RT_TRY(rt_queue_measure(queue, ldexp(1, *shift), rows, count));
    /* Only float64 is shifted. Narrower gradients are then either all zero or negligible. */
    for (uint64_t i = 0; i < count; i++)
        if (gradients[i].dtype != RT_FLOAT64 && isfinite(rows[i].largest))
            rows[i].sum_of_squares = 0;
    return RT_OK;
}

double rt_norm_of(const rt_extent *rows, uint64_t count, int shift, double scale) {
    double sum = 0;
    for (uint64_t i = 0; i < count; i++)
        sum += rows[i].sum_of_squares;
    int exponent = 0;
    const double fraction = frexp(scale, &exponent);
    return ldexp(sqrt(sum) * fraction, exponent - shift);
}

static bool needs_shift(const rt_extent *row, int shift) {
    return row->largest > 0 && isfinite(row->largest) && shift_for(row->largest) == shift;
}

rt_status rt_norm_of_each(rt_queue *queue, const rt_array *gradients, uint64_t count,
                          const rt_extent *rows, int shift, double scale, rt_extent *scratch,
                          double *norms) {
    bool is_ordinary = true;
    for (uint64_t i = 0; i < count; i++) {
        norms[i] = sqrt(rows[i].sum_of_squares) * scale;
        is_ordinary &= shift_for(rows[i].largest) == 0;
    }
    for (int own_shift = -SHIFT; own_shift <= SHIFT && !is_ordinary; own_shift += SHIFT) {
        if (own_shift != shift) {
            for (uint64_t i = 0; i < count; i++)
                if (needs_shift(&rows[i], own_shift))
                    rt_queue_push_measurement(queue, &gradients[i], RT_MEASURE_SQUARES, i);
            RT_TRY(rt_queue_measure(queue, ldexp(1, own_shift), scratch, count));
        }
        for (uint64_t i = 0; i < count; i++)
            if (needs_shift(&rows[i], own_shift))
                norms[i] =
                    rt_norm_of(own_shift == shift ? &rows[i] : &scratch[i], 1, own_shift, scale);
    }
    return RT_OK;
}

void rt_add_squared_norm(double norm, double *sums) {
    const int shift = shift_for(norm);
    const double shifted = ldexp(norm, shift);
    sums[1 + shift / SHIFT] += shifted * shifted;
}

/* A tally has no room for another number. But the first sum only gets shifted squares of at least
 * 2^-400, so a far smaller number in it can only be the flag. */
void rt_raise_flag_in_sums(double *sums) { sums[0] += 0x1p-900; }

bool rt_sums_have_flag(const double *sums) { return sums[0] > 0 && sums[0] < 0x1p-800; }

double rt_norm_of_sums(const double *sums) {
    const double large = rt_sums_have_flag(sums) ? 0 : ldexp(sqrt(sums[0]), SHIFT);
    return hypot(hypot(large, sqrt(sums[1])), ldexp(sqrt(sums[2]), -SHIFT));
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
