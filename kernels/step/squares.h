/* Sums of squares over the whole range of float64, for the host and a GPU alike.
 *
 * The numbers of an extent are multiplied by 2^rt_shift_for(largest) before they are squared, so
 * that neither huge nor tiny ones are lost. The shift is 0 for all that float32 can hold. */
#ifndef RT_SQUARES_H
#define RT_SQUARES_H

#include <stdbool.h>

#include "kernels/batch.h"

enum { RT_SHIFT = 600 };

RT_EVERYWHERE int rt_shift_for(double magnitude) {
    if (magnitude > 0x1p400 && magnitude < INFINITY)
        return -RT_SHIFT;
    return magnitude < 0x1p-400 && magnitude > 0 ? RT_SHIFT : 0;
}

/* Keeps a NaN in either. */
RT_EVERYWHERE double rt_larger(double a, double b) { return b > a || b != b ? b : a; }

/* The sum of squares of a part, as it counts in a whole with this largest magnitude. */
RT_EVERYWHERE double rt_squares_within(rt_extent part, double largest) {
    const int change = rt_shift_for(largest) - rt_shift_for(part.largest);
    return change == 0 ? part.sum_of_squares : ldexp(part.sum_of_squares, 2 * change);
}

/* Adds the parts in order, so that the result does not depend on who measured them when. */
RT_EVERYWHERE rt_extent rt_join_extents(const rt_extent *parts, uint64_t count) {
    if (count == 1)
        return parts[0];
    rt_extent whole = {0, 0};
    for (uint64_t i = 0; i < count; i++)
        whole.largest = rt_larger(whole.largest, parts[i].largest);
    for (uint64_t i = 0; i < count; i++)
        whole.sum_of_squares += rt_squares_within(parts[i], whole.largest);
    return whole;
}

/* The L2 norm of an extent's numbers times `scale`. */
RT_EVERYWHERE double rt_norm_of(rt_extent extent, double scale) {
    const int shift = rt_shift_for(extent.largest);
    if (shift == 0)
        return sqrt(extent.sum_of_squares) * scale;
    int exponent = 0;
    const double fraction = frexp(scale, &exponent);
    return ldexp(sqrt(extent.sum_of_squares) * fraction, exponent - shift);
}

/* The participants in a step add up their squared norms as three sums, one for each shift. */
RT_EVERYWHERE void rt_add_squared_norm(double norm, double *sums) {
    const int shift = rt_shift_for(norm);
    const double shifted = ldexp(norm, shift);
    sums[1 + shift / RT_SHIFT] += shifted * shifted;
}

/* The sums also carry one flag, which any participant can raise for all. A tally has no room for
 * another number. But the first sum only gets shifted squares of at least 2^-400, so a far smaller
 * number in it can only be the flag. A norm above 2^400 hides it, from all participants alike. */
RT_EVERYWHERE void rt_raise_flag_in_sums(double *sums) { sums[0] += 0x1p-900; }

RT_EVERYWHERE bool rt_sums_have_flag(const double *sums) {
    return sums[0] > 0 && sums[0] < 0x1p-800;
}

RT_EVERYWHERE double rt_norm_of_sums(const double *sums) {
    if (sums[0] != 0 && !rt_sums_have_flag(sums))
        return ldexp(sqrt(sums[0] + ldexp(sums[1], -2 * RT_SHIFT)), RT_SHIFT);
    if (sums[1] != 0)
        return sqrt(sums[1] + ldexp(sums[2], -2 * RT_SHIFT));
    return ldexp(sqrt(sums[2]), -RT_SHIFT);
}

#endif
