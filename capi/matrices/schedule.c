#include "capi/matrices/schedule.h"

#include <math.h>

/* From "The Polar Express" (Amsel, Persson, Musco and Gower, 2025). The last repeats for ever. */
static const rt_polynomial polar_express[] = {
    {8.28721201814563, -23.595886519098837, 17.300387312530933},
    {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
    {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
    {3.3184196573706015, -2.488488024314874, 0.51004894012372},
    {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
    {1.891301407787398, -1.2679958271945868, 0.37680408948524835},
    {1.8750014808534479, -1.2500016453999487, 0.3750001645474248},
    {1.875, -1.25, 0.375},
};

/* As in the paper, the argument of each is shrunk by this much, to leave room for rounding. */
static const double polar_margin = 1 / 1.01;

static rt_polynomial polynomial_at(const double *options, int step) {
    const int last = sizeof polar_express / sizeof *polar_express - 1;
    if (options[RT_MUON_POLAR_EXPRESS] == 0)
        return (rt_polynomial){options[RT_MUON_COEFFICIENT_A], options[RT_MUON_COEFFICIENT_B],
                               options[RT_MUON_COEFFICIENT_C]};
    if (step >= last)
        return polar_express[last];
    const rt_polynomial p = polar_express[step];
    const double cube = polar_margin * polar_margin * polar_margin;
    return (rt_polynomial){p.a * polar_margin, p.b * cube,
                           p.c * cube * polar_margin * polar_margin};
}

/* Rounding shifts the eigenvalues of R, and makes small ones negative. A round magnifies that by
 * the square of its gain, the product of its a's, and so a singular value overshoots. After the
 * last round that is only an error, but a later step could make it diverge.
 *
 * These limits cut the usual five steps into rounds of 2 and 3. In bfloat16 a round of 3 can double
 * a singular value, so there they are 2, 1 and 2. */
enum { MOST_GAIN = 16, MOST_GAIN_OF_LAST_ROUND = 41, MOST_STEPS_PER_ROUND = 3 };

/* In a Gram matrix with a shorter side than this, the diagonal outweighs the other elements, so
 * rounding errors do not average out. */
enum { LEAST_SIDE_TO_AVERAGE = 96 };

typedef struct gains {
    double early, last;
} gains;

static gains most_gains(const double *options, rt_dtype dtype, uint64_t short_side) {
    if (dtype != RT_BFLOAT16)
        return (gains){MOST_GAIN, MOST_GAIN_OF_LAST_ROUND};
    /* Later steps magnify an early round's error. Polar Express has next to no room for that. */
    const bool has_room =
        short_side >= LEAST_SIDE_TO_AVERAGE && options[RT_MUON_POLAR_EXPRESS] == 0;
    return (gains){has_room ? MOST_GAIN : 0, MOST_GAIN};
}

/* How many of the `available` steps from `first` on, going by `stride`, fit in one round. */
static int round_length(const rt_schedule *schedule, int first, int stride, int available,
                        double most_gain) {
    double gain = 1;
    for (int length = 0;; length++) {
        if (length == available || length == MOST_STEPS_PER_ROUND)
            return length;
        gain *= fabs(schedule->steps[first + length * stride].polynomial.a);
        if (length > 0 && !(gain < most_gain))
            return length;
    }
}

void rt_plan_schedule(const double *options, rt_dtype dtype, uint64_t short_side,
                      uint64_t long_side, rt_schedule *schedule) {
    const int count = (int)options[RT_MUON_ITERATIONS];
    schedule->first_factor = options[RT_MUON_POLAR_EXPRESS] != 0 ? polar_margin : 1;
    schedule->step_count = count;
    schedule->has_long_rounds = false;
    for (int step = 0; step < count; step++)
        schedule->steps[step] = (rt_scheduled_step){polynomial_at(options, step), true};
    /* Joining a step to a round saves two products with X, and costs three of squares. */
    if (2 * long_side <= 3 * short_side)
        return;
    const gains most = most_gains(options, dtype, short_side);
    const int last_round = count - round_length(schedule, count - 1, -1, count, most.last);
    for (int step = 0; step < count; step++) {
        const int length = step == last_round
                               ? count - step
                               : round_length(schedule, step, 1, last_round - step, most.early);
        for (const int end = step + length - 1; step < end; step++)
            schedule->steps[step].ends_round = false;
        schedule->has_long_rounds |= length > 1;
    }
}
