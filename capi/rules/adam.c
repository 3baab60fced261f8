/* The constants and bounds of the formula in kernels/rules/adam.hpp: change the two together. */
#include <math.h>

#include "capi/rules/rules.h"
#include "capi/step/proof.h"

/* 1 - beta^count, without cancellation. */
static double bias(double beta, int64_t count) { return -expm1((double)count * log(beta)); }

static void prepare(const double *options, int64_t count, rt_constants *k) {
    k->first_keep = options[RT_BETA1];
    k->first_gain = 1 - options[RT_BETA1];
    k->first_correction = 1 / bias(options[RT_BETA1], count);
    k->second_keep = options[RT_BETA2];
    k->second_gain = 1 - options[RT_BETA2];
    k->root_correction = 1 / sqrt(bias(options[RT_BETA2], count));
}

static double bound(const rt_constants *k, unsigned uses, double gradient, rt_bounds *bounds) {
    double *exp_avg = &bounds->of[0], *exp_avg_sq = &bounds->of[1], *maximum = &bounds->of[2];
    *exp_avg = rt_bound_first_moment(k, *exp_avg, gradient);
    *exp_avg_sq = rt_bound_second_moment(k, *exp_avg_sq, gradient);
    if (uses & RT_USES_SLOT_2)
        *maximum = fmax(*maximum, *exp_avg_sq);
    const double mean = *exp_avg * k->first_correction;
    const bool fits = rt_fits_float(mean) && rt_square_fits_float(k, *exp_avg_sq) &&
                      (!(uses & RT_USES_SLOT_2) || rt_square_fits_float(k, *maximum));
    if (!fits || bounds->ratio == INFINITY)
        return fits ? mean / k->epsilon : INFINITY;
    bounds->ratio = rt_bound_ratio(k, bounds->ratio);
    return fmin(mean / k->epsilon,
                rt_allow_underflow(bounds->ratio) * k->first_correction / k->root_correction);
}

#define ADAM_DEFAULTS                                                                              \
    .learning_rate = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .maximum_gradient_norm = 1

#define ADAM_ROW                                                                                   \
    .formula = RT_FORMULA_ADAM,                                                                    \
    .options = 1 << RT_BETA1 | 1 << RT_BETA2 | 1 << RT_EPSILON | 1 << RT_AMSGRAD,                  \
    .slots = {RT_SLOT_ROW(exp_avg, RT_ALWAYS, false), RT_SLOT_ROW(exp_avg_sq, RT_ALWAYS, true),    \
              RT_SLOT_ROW(max_exp_avg_sq, RT_AMSGRAD, true)},                                      \
    .first_moment = 0, .second_moment = 1, .prepare = prepare, .bound = bound

const rt_rule_row rt_adam_rule = {
    .name = "Adam",
    ADAM_ROW,
    .defaults = {ADAM_DEFAULTS},
};

const rt_rule_row rt_adamw_rule = {
    .name = "AdamW",
    .decouples_decay = true,
    ADAM_ROW,
    .defaults = {ADAM_DEFAULTS, .weight_decay = 0.01},
};
