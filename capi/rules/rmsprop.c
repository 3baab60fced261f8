/* The constants and bounds of the formula in kernels/rules/rmsprop.hpp: change the two together. */
#include <math.h>

#include "capi/rules/rules.h"
#include "capi/step/proof.h"

static void prepare(const double *options, int64_t count, rt_constants *k) {
    (void)count;
    k->first_keep = k->second_keep = options[RT_ALPHA];
    k->first_gain = k->second_gain = 1 - options[RT_ALPHA];
    k->root_correction = 1;
    k->momentum = options[RT_MOMENTUM];
}

/* The least share of the second moment that centering leaves. With a tiny gain, what underflow
 * takes from that moment could add up to more than epsilon gives back. */
static double least_centered_share(const rt_constants *k, double ratio) {
    const double share = 1 - rt_round_up(ratio * ratio);
    return share > k->least_variance && k->second_gain >= 0x1p-30 ? share : k->least_variance;
}

static double bound(const rt_constants *k, unsigned uses, double gradient, rt_bounds *bounds) {
    double *square_avg = &bounds->of[0], *buffer = &bounds->of[1], *grad_avg = &bounds->of[2];
    *square_avg = rt_bound_second_moment(k, *square_avg, gradient);
    bool fits = rt_square_fits_float(k, *square_avg);
    double share = k->second_gain; /* of this gradient's square, in the denominator's */
    if (uses & RT_USES_SLOT_2) {
        *grad_avg = rt_bound_first_moment(k, *grad_avg, gradient);
        fits = fits && rt_square_fits_float(k, *grad_avg * *grad_avg);
        bounds->ratio = rt_bound_ratio(k, bounds->ratio);
        share *= least_centered_share(k, bounds->ratio);
    } else {
        bounds->ratio = INFINITY; /* only one of its moments moves */
    }
    double direction = fmin(gradient / k->epsilon, rt_allow_underflow(1 / sqrt(share)));
    if (uses & RT_USES_SLOT_1)
        direction = *buffer = rt_round_up(k->momentum * *buffer + direction);
    return fits ? direction : INFINITY;
}

const rt_rule_row rt_rmsprop_rule = {
    .name = "RMSProp",
    .formula = RT_FORMULA_RMSPROP,
    .first_moment = 2,
    .second_moment = 0,
    .options = 1 << RT_ALPHA | 1 << RT_EPSILON | 1 << RT_MOMENTUM | 1 << RT_CENTERED,
    .slots = {RT_SLOT_ROW(square_avg, RT_ALWAYS, true),
              RT_SLOT_ROW(momentum_buffer, RT_MOMENTUM, false),
              RT_SLOT_ROW(grad_avg, RT_CENTERED, false)},
    .defaults = {.learning_rate = 1e-2,
                 .alpha = 0.99,
                 .epsilon = 1e-8,
                 .maximum_gradient_norm = INFINITY},
    .prepare = prepare,
    .bound = bound,
};
