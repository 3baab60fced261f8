/* The proof that a step can be written in place, in float32, with no overflow and with underflow
 * that is harmless. It is a few operations in double per tensor; docs/guarantee.md has the
 * argument. Every test here is false for a NaN, which is what an unknown bound times zero gives. */
#ifndef RT_PROOF_H
#define RT_PROOF_H

#include <float.h>
#include <math.h>

#include "capi/rules/rules.h"

/* Covers the roundings of one formula in float32. A bound that this inflates too far is measured
 * afresh, so the slack cannot pile up. */
static inline double rt_round_up(double bound) { return bound * (1 + 0x1p-20) + FLT_MIN; }

/* For a bound on a quotient by a root: what underflow takes from the root, epsilon more than gives
 * back. */
static inline double rt_allow_underflow(double bound) { return 2 * bound; }

static inline double rt_bound_first_moment(const rt_constants *k, double moment, double gradient) {
    return rt_round_up(k->first_keep * moment + fabs(k->first_gain) * gradient);
}

static inline double rt_bound_second_moment(const rt_constants *k, double moment, double gradient) {
    return rt_round_up(k->second_keep * moment + k->second_gain * gradient * gradient);
}

/* By Cauchy-Schwarz, from the two recurrences. */
static inline double rt_bound_ratio(const rt_constants *k, double ratio) {
    const double kept = k->first_keep * ratio;
    return rt_round_up(sqrt((kept != 0 ? kept * kept / k->second_keep : 0) +
                            k->first_gain * k->first_gain / k->second_gain));
}

static inline bool rt_fits_float(double bound) { return bound < 0x1p126; }

static inline bool rt_square_fits_float(const rt_constants *k, double bound) {
    return rt_fits_float(bound * k->root_headroom * k->root_headroom);
}

double rt_root_headroom(const rt_constants *k);

/* The part of the proof that is the same for all tensors with these constants. */
bool rt_constants_suit_float(const rt_constants *k);

/* What the rest needs to know of a tensor. */
typedef struct rt_premises {
    unsigned uses;
    rt_dtype value_type;
    rt_state_precision precision;
    double gradient, value; /* the largest magnitudes; the value's for coupled decay or float16 */
} rt_premises;

/* If it holds, `bounds` has advanced to the state after the step. */
bool rt_prove_tensor(const rt_rule_row *rule, const rt_constants *k, const rt_premises *known,
                     rt_bounds *bounds);

#endif
