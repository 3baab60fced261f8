// Cross-entropy, plain and with adjusted logits. rows.hpp describes the methods of a formula.
#pragma once

#include "kernels/losses/rows.hpp"

namespace {

// A row's targets are a hard mass on its class, a soft mass on every column (from label smoothing
// or from probabilities), or both. Each mass is a probability times its class's weight.
template <Labels Kind, bool Soft>
struct CrossEntropy : ByRows<Kind == Labels::none ? 2 : 1, 1, Kind, Soft> {
    // `top` is the largest logit, and 1 + rest is the sum of exp(x - top). The 1 is kept apart:
    // when one logit leads by far, adding it would round `rest`, and so the loss, to 0.
    template <class T> struct Summary {
        T top = T(-largest<T>), rest = T(-1);
        T mass = T(0), spread = T(0); // of the soft targets q: the sums of q and of q * (top - x)
    };

    template <class T> struct Row {
        T value, at_class, top, rest, mass, factor;
    };

    template <class T> static RT_INLINE T sharpen(const Settings<T> &k, T x) {
        return Kind == Labels::diagonal ? k.sharpness * x : x;
    }

    // logit - top, which is 0 for the top logit even if that is infinite.
    template <class T> static RT_INLINE T below(const Settings<T> &k, T top, T logit) {
        return sharpen(k, at_most(T(0), logit - top));
    }

    template <class T> static RT_INLINE T soft_mass(const Settings<T> &k, const T *x, T weight) {
        if constexpr (Kind == Labels::none)
            return weight * multiply_add(k.hard_share, x[1], k.soft_share);
        else
            return weight * k.soft_share;
    }

    template <class T>
    static RT_INLINE void take(const Settings<T> &k, Summary<T> &s, const T *x, T weight) {
        const T gap = absolute(x[0] - s.top), ratio = exponential_of_nonpositive(sharpen(k, -gap));
        const auto rises = x[0] > s.top;
        s.rest = multiply_add(s.rest, select(rises, ratio, T(1)), ratio);
        s.top = at_least(s.top, x[0]);
        if constexpr (Soft) {
            const T mass = soft_mass(k, x, weight);
            s.spread = s.spread + weigh(select(rises, s.mass, mass), gap);
            s.mass = s.mass + mass;
        }
    }

    template <class T>
    static RT_INLINE Summary<T> merge(const Settings<T> &k, Summary<T> a, const Summary<T> &b) {
        const T gap = absolute(b.top - a.top), ratio = exponential_of_nonpositive(sharpen(k, -gap));
        const auto rises = b.top > a.top;
        a.rest = multiply_add(select(rises, a.rest, b.rest) + T(1), ratio,
                              select(rises, b.rest, a.rest));
        a.top = at_least(a.top, b.top);
        if constexpr (Soft) {
            a.spread = a.spread + b.spread + weigh(select(rises, a.mass, b.mass), gap);
            a.mass = a.mass + b.mass;
        }
        return a;
    }

    // softmax * mass - own, where `own` is the column's mass and `ratio` is exp(x - top). The terms
    // are arranged so that nothing cancels when all the mass is on the top logit.
    template <class T> static RT_INLINE T gradient(const Row<T> &row, T ratio, T own) {
        return (multiply_add(ratio, row.mass, -own) - own * row.rest) * row.factor;
    }

    template <class T>
    static RT_INLINE Row<T> finish(const Settings<T> &k, const Summary<T> &s, const Facts<T> &f) {
        const auto kept = f.kept > T(0);
        const T hard = k.hard_share * f.label, gap = below(k, s.top, f.logit);
        Row<T> row;
        row.top = s.top;
        // Logits that are all -inf have no softmax.
        row.rest = select(kept, select(s.rest < T(0), T(NAN), s.rest), T(0));
        row.mass = select(kept, Soft ? hard + s.mass : hard, T(0));
        row.factor = select(kept, sharpen(k, f.upstream) / (T(1) + row.rest), T(0));
        row.value = multiply_add(row.mass, log_one_plus(row.rest), weigh(hard, -gap));
        row.value = select(kept, Soft ? row.value + s.spread : row.value, T(0));
        row.at_class = gradient(row, exponential_of_nonpositive(gap),
                                multiply_add(k.soft_share, f.label, hard));
        return row;
    }

    template <class T>
    static RT_INLINE void output(const Settings<T> &k, const Row<T> &row, const T *x, T weight,
                                 T *y) {
        const T ratio = exponential_of_nonpositive(below(k, row.top, x[0]));
        y[0] =
            Soft ? gradient(row, ratio, soft_mass(k, x, weight)) : ratio * (row.mass * row.factor);
    }
};

// Cross-entropy of softcap * tanh(x / softcap) / temperature, plus z_loss * logsumexp^2, which also
// gives the entropy of the softmax. It is a formula of its own so that the plain one stays short.
template <Labels Kind>
struct AdjustedCrossEntropy : ByRows<Kind == Labels::none ? 2 : 1, 1, Kind, true> {
    using Plain = CrossEntropy<Kind, true>;
    static constexpr bool has_entropy = true;

    template <class T> struct Summary {
        typename Plain::template Summary<T> plain;
        T moment = T(0); // the sum of (top - x) * exp(x - top)
    };

    // The z-loss and the entropy add exp(x - top) * (pull + tilt * (x - top)) to x's gradient.
    template <class T> struct Row {
        T value, at_class, entropy, kept, pull, tilt;
        typename Plain::template Row<T> plain;
    };

    template <class T> struct Adjusted {
        T logit, slope; // and its derivative with respect to the logit that was given
    };

    template <class T> static RT_INLINE Adjusted<T> adjust(const Settings<T> &k, T x) {
        if (!k.has_softcap)
            return {k.sharpness * x, k.sharpness};
        // With e = exp(-2 |t|), tanh |t| = (1 - e) / (1 + e). Near 0, a series gives 1 - e.
        constexpr int degree = is_single<T> ? 8 : 15;
        const T exponent = T(-2) * absolute(x) * k.inverse_softcap;
        const T e = exponential_of_nonpositive(exponent), inverse = T(1) / (T(1) + e);
        const T shortfall = select(exponent > T(-0.5),
                                   -exponent * exponential_series<1, degree>(exponent), T(1) - e);
        const T size = k.softcap * (shortfall * inverse) * k.sharpness;
        return {select(x < T(0), -size, size), T(4) * e * inverse * inverse * k.sharpness};
    }

    template <class T>
    static RT_INLINE void take(const Settings<T> &k, Summary<T> &s, const T *x, T weight) {
        const T adjusted[] = {adjust(k, x[0]).logit, x[AdjustedCrossEntropy::inputs - 1]};
        s.moment = merged_moment(s, adjusted[0], T(0), T(0));
        Plain::take(k, s.plain, adjusted, weight);
    }

    template <class T>
    static RT_INLINE Summary<T> merge(const Settings<T> &k, Summary<T> a, const Summary<T> &b) {
        a.moment = merged_moment(a, b.plain.top, b.plain.rest, b.moment);
        a.plain = Plain::merge(k, a.plain, b.plain);
        return a;
    }

    template <class T>
    static RT_INLINE Row<T> finish(const Settings<T> &k, const Summary<T> &s, const Facts<T> &given,
                                   T entropy_upstream) {
        const auto kept = given.kept > T(0);
        const Adjusted<T> own = adjust(k, given.logit);
        const Facts<T> facts = {given.upstream, given.kept, given.label, own.logit};
        Row<T> row;
        row.plain = Plain::finish(k, s.plain, facts);
        const T log_sum = log_one_plus(row.plain.rest), inverse = T(1) / (T(1) + row.plain.rest);
        const T logsumexp = select(kept, row.plain.top + log_sum, T(0));
        const T mean_gap = s.moment * inverse, z_slope = weigh(k.z_loss, logsumexp);
        row.kept = given.kept;
        row.value = row.plain.value + weigh(z_slope, logsumexp);
        row.entropy = select(kept, log_sum + mean_gap, T(0));
        row.tilt = -entropy_upstream * inverse;
        row.pull = multiply_add(T(2) * z_slope, row.plain.factor, row.tilt * mean_gap);
        row.at_class = complete(k, row, own, row.plain.at_class);
        return row;
    }

    template <class T>
    static RT_INLINE void output(const Settings<T> &k, const Row<T> &row, const T *x, T weight,
                                 T *y) {
        const Adjusted<T> own = adjust(k, x[0]);
        const T adjusted[] = {own.logit, x[AdjustedCrossEntropy::inputs - 1]};
        Plain::output(k, row.plain, adjusted, weight, y);
        y[0] = complete(k, row, own, y[0]);
    }

  private:
    // The moment of a summary's elements together with others, which have this top, rest and
    // moment. The side with the lower top is moved to the higher one.
    template <class T>
    static RT_INLINE T merged_moment(const Summary<T> &s, T top, T rest, T moment) {
        const T gap = absolute(top - s.plain.top), ratio = exponential_of_nonpositive(-gap);
        const auto rises = top > s.plain.top;
        const T lower = multiply_add(gap, select(rises, s.plain.rest, rest) + T(1),
                                     select(rises, s.moment, moment));
        return select(rises, moment, s.moment) + weigh(ratio, lower);
    }

    // The gradient of a logit as it was given, from the plain gradient of the adjusted one.
    template <class T>
    static RT_INLINE T complete(const Settings<T> &k, const Row<T> &row, const Adjusted<T> &own,
                                T plain) {
        const T gap = Plain::below(k, row.plain.top, own.logit);
        const T added =
            weigh(exponential_of_nonpositive(gap), multiply_add(row.tilt, gap, row.pull));
        return select(row.kept > T(0), own.slope * (plain + added), T(0));
    }
};

} // namespace
