/* The formulas that these constants and bounds belong to are in kernels/rules.hpp. */
#include "capi/rules.h"

#include <math.h>
#include <stddef.h>

#include "capi/proof.h"

/* 1 - beta^count, without cancellation. */
static double bias(double beta, int64_t count) { return -expm1((double)count * log(beta)); }

static void prepare_adam(const double *options, int64_t count, rt_constants *k) {
    k->first_keep = options[RT_BETA1];
    k->first_gain = 1 - options[RT_BETA1];
    k->first_correction = 1 / bias(options[RT_BETA1], count);
    k->second_keep = options[RT_BETA2];
    k->second_gain = 1 - options[RT_BETA2];
    k->root_correction = 1 / sqrt(bias(options[RT_BETA2], count));
}

static double bound_adam(const rt_constants *k, unsigned uses, double gradient, rt_bounds *bounds) {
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

static const char *find_sgd_conflict(const double *options) {
    if (options[RT_NESTEROV] != 0 && (options[RT_MOMENTUM] == 0 || options[RT_DAMPENING] != 0))
        return "nesterov needs a momentum above 0 and a dampening of 0";
    return NULL;
}

static void prepare_sgd(const double *options, int64_t count, rt_constants *k) {
    k->first_keep = count == 1 ? 0 : options[RT_MOMENTUM];
    k->first_gain = count == 1 ? 1 : 1 - options[RT_DAMPENING];
    k->momentum = options[RT_NESTEROV] * options[RT_MOMENTUM];
}

static double bound_sgd(const rt_constants *k, unsigned uses, double gradient, rt_bounds *bounds) {
    if (!(uses & RT_USES_SLOT_0))
        return gradient;
    const double buffer = bounds->of[0] = rt_bound_first_moment(k, bounds->of[0], gradient);
    return buffer + gradient + k->momentum * buffer;
}

static void prepare_rmsprop(const double *options, int64_t count, rt_constants *k) {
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

static double bound_rmsprop(const rt_constants *k, unsigned uses, double gradient,
                            rt_bounds *bounds) {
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

#define SLOT(name, needed_by, is_square) {#name, #name "_scale", needed_by, is_square}

#define ADAM_DEFAULTS                                                                              \
    .learning_rate = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .maximum_gradient_norm = 1

#define ADAM_ROW                                                                                   \
    .formula = RT_FORMULA_ADAM,                                                                    \
    .options = 1 << RT_BETA1 | 1 << RT_BETA2 | 1 << RT_EPSILON | 1 << RT_AMSGRAD,                  \
    .slots = {SLOT(exp_avg, RT_ALWAYS, false), SLOT(exp_avg_sq, RT_ALWAYS, true),                  \
              SLOT(max_exp_avg_sq, RT_AMSGRAD, true)},                                             \
    .first_moment = 0, .second_moment = 1, .prepare = prepare_adam, .bound = bound_adam

static const rt_rule_row rules[] = {
    [RT_RULE_ADAM] = {.name = "Adam", ADAM_ROW, .defaults = {ADAM_DEFAULTS}},
    [RT_RULE_ADAMW] = {.name = "AdamW",
                       .decouples_decay = true,
                       ADAM_ROW,
                       .defaults = {ADAM_DEFAULTS, .weight_decay = 0.01}},
    [RT_RULE_SGD] = {.name = "SGD",
                     .formula = RT_FORMULA_SGD,
                     .options = 1 << RT_MOMENTUM | 1 << RT_DAMPENING | 1 << RT_NESTEROV,
                     .slots = {SLOT(momentum_buffer, RT_MOMENTUM, false)},
                     .defaults = {.learning_rate = 1e-3, .maximum_gradient_norm = INFINITY},
                     .find_conflict = find_sgd_conflict,
                     .prepare = prepare_sgd,
                     .bound = bound_sgd},
    [RT_RULE_RMSPROP] = {.name = "RMSProp",
                         .formula = RT_FORMULA_RMSPROP,
                         .first_moment = 2,
                         .second_moment = 0,
                         .options =
                             1 << RT_ALPHA | 1 << RT_EPSILON | 1 << RT_MOMENTUM | 1 << RT_CENTERED,
                         .slots = {SLOT(square_avg, RT_ALWAYS, true),
                                   SLOT(momentum_buffer, RT_MOMENTUM, false),
                                   SLOT(grad_avg, RT_CENTERED, false)},
                         .defaults = {.learning_rate = 1e-2,
                                      .alpha = 0.99,
                                      .epsilon = 1e-8,
                                      .maximum_gradient_norm = INFINITY},
                         .prepare = prepare_rmsprop,
                         .bound = bound_rmsprop},
};

const rt_rule_row *rt_find_rule(rt_rule rule) {
    return rule >= 0 && (size_t)rule < sizeof rules / sizeof *rules ? &rules[rule] : NULL;
}

unsigned rt_needed_slots(const rt_rule_row *rule, const double *options) {
    unsigned uses = 0;
    for (int slot = 0; slot < RT_SLOT_LIMIT && rule->slots[slot].name; slot++)
        if (rule->slots[slot].needed_by == RT_ALWAYS || options[rule->slots[slot].needed_by] != 0)
            uses |= RT_USES_SLOT_0 << slot;
    return uses;
}

unsigned rt_all_slots(const rt_rule_row *rule) {
    unsigned uses = 0;
    for (int slot = 0; slot < RT_SLOT_LIMIT && rule->slots[slot].name; slot++)
        uses |= RT_USES_SLOT_0 << slot;
    return uses;
}

rt_constants rt_rule_constants(const rt_rule_row *rule, const double *options, int64_t count,
                               double gradient_scale) {
    const double rate = options[RT_LEARNING_RATE] * options[RT_LEARNING_RATE_SCALE];
    const double decay = options[RT_WEIGHT_DECAY];
    rt_constants k = {
        .gradient_scale = options[RT_MAXIMIZE] != 0 ? -gradient_scale : gradient_scale,
        .coupled_decay = rule->decouples_decay ? 0 : decay,
        .decoupled_decay = rule->decouples_decay ? rate * decay : 0,
        .learning_rate = rate,
        .epsilon = options[RT_EPSILON],
    };
    rule->prepare(options, count, &k);
    k.root_headroom = rt_root_headroom(&k);
    return k;
}
