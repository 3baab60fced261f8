#include "capi/step/proof.h"

/* A float32 square loses up to 2^-126 to underflow, which moves its root by 2^-63. That is within
 * the promised accuracy if epsilon is 2^19 times larger. */
static const double least_epsilon_without_headroom = 0x1p-44;

double rt_root_headroom(const rt_constants *k) {
    return k->epsilon >= least_epsilon_without_headroom * k->root_correction ? 1 : 0x1p24;
}

/* The upper limit keeps a flushed subnormal, times any constant, negligible. */
static bool is_moderate(double constant) {
    return constant == 0 || (fabs(constant) >= FLT_MIN && fabs(constant) <= 0x1p20);
}

bool rt_constants_suit_float(const rt_constants *k) {
#define RT_REQUIRE_MODERATE(name)                                                                  \
    if (!is_moderate(k->name))                                                                     \
        return false;
    RT_FOR_EACH_CONSTANT(RT_REQUIRE_MODERATE)
#undef RT_REQUIRE_MODERATE
    const double least_epsilon = least_epsilon_without_headroom / 0x1p24;
    /* Decay of more than the whole value could overflow it. */
    return k->decoupled_decay <= 1 &&
           k->epsilon >= least_epsilon * k->root_correction * fmax(1, k->first_correction);
}

static void allow_compact_rounding(rt_state_precision precision, rt_bounds *bounds) {
    const double growth = precision == RT_PRECISION_INT8       ? 1.25
                          : precision == RT_PRECISION_BFLOAT16 ? 1 + 0x1p-7
                                                               : 1;
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        bounds->of[slot] *= growth;
    bounds->ratio *= growth * growth;
}

bool rt_prove_tensor(const rt_rule_row *rule, const rt_constants *k, const rt_premises *known,
                     rt_bounds *bounds) {
    const bool is_float16 = known->value_type == RT_FLOAT16;
    /* A remainder adds up to half a step of a 16-bit value. */
    const double value = known->value * (1 + 0x1p-8) + (is_float16 ? 0x1p-25 : FLT_MIN);
    const double effective = fabs(k->gradient_scale) * known->gradient +
                             (k->coupled_decay != 0 ? k->coupled_decay * value : 0);
    if (!is_float16)
        bounds->ratio = INFINITY;
    const double direction = rule->bound(k, known->uses, effective, bounds);
    allow_compact_rounding(known->precision, bounds);
    /* An update below half the spacing of the largest floats, 2^103, overflows no wider value. */
    const double room = is_float16 ? 65504 - value : 0x1p102;
    return known->gradient <= FLT_MAX && rt_fits_float(effective) && rt_fits_float(direction) &&
           k->learning_rate * direction < room;
}
