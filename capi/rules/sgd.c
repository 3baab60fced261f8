/* The constants and bounds of the formula in kernels/rules/sgd.hpp: change the two together. */
#include <stddef.h>

#include "capi/rules/rules.h"
#include "capi/step/proof.h"

static const char *find_conflict(const double *options) {
    if (options[RT_NESTEROV] != 0 && (options[RT_MOMENTUM] == 0 || options[RT_DAMPENING] != 0))
        return "nesterov needs a momentum above 0 and a dampening of 0";
    return NULL;
}

static void prepare(const double *options, int64_t count, rt_constants *k) {
    k->first_keep = count == 1 ? 0 : options[RT_MOMENTUM];
    k->first_gain = count == 1 ? 1 : 1 - options[RT_DAMPENING];
    k->momentum = options[RT_NESTEROV] * options[RT_MOMENTUM];
}

static double bound(const rt_constants *k, unsigned uses, double gradient, rt_bounds *bounds) {
    if (!(uses & RT_USES_SLOT_0))
        return gradient;
    const double buffer = bounds->of[0] = rt_bound_first_moment(k, bounds->of[0], gradient);
    return buffer + gradient + k->momentum * buffer;
}

const rt_rule_row rt_sgd_rule = {
    .name = "SGD",
    .formula = RT_FORMULA_SGD,
    .options = 1 << RT_MOMENTUM | 1 << RT_DAMPENING | 1 << RT_NESTEROV,
    .slots = {RT_SLOT_ROW(momentum_buffer, RT_MOMENTUM, false)},
    .defaults = {.learning_rate = 1e-3, .maximum_gradient_norm = INFINITY},
    .find_conflict = find_conflict,
    .prepare = prepare,
    .bound = bound,
};
