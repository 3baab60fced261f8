// Formulas that read a row twice. `take` folds each element into a Summary, in any order, and
// `merge` joins summaries. `finish` turns the row's summary into a Row, which holds its value and
// all that `output` needs for each element. Both structs hold nothing but fields of type T.
#pragma once

#include "kernels/losses/math.hpp"

namespace {

// What is known of a row before it is read.
template <class T> struct Facts {
    T upstream;
    T kept;  // 0 for a row that is ignored, else 1
    T label; // the weight of the row's class, or whether its pair is similar
    T logit; // of the row's class
};

enum class Labels { none, similarity, classes, diagonal };

template <int Inputs, int Outputs, Labels Kind = Labels::none, bool Weighted = false>
struct ByRows {
    static constexpr int inputs = Inputs, outputs = Outputs;
    static constexpr bool by_rows = true, weighted = Weighted;
    static constexpr Labels labels = Kind;
    // The output at the row's class is not `output`'s, but Row::at_class.
    static constexpr bool has_class = Kind == Labels::classes || Kind == Labels::diagonal;
};

// A row's targets are a hard mass on its class, a soft mass on every column, or both.
template <Labels Kind, bool Soft>
struct CrossEntropy : ByRows<Kind == Labels::none ? 2 : 1, 1, Kind, Soft> {
    // The softmax's denominator is 1 + rest. The top logit's own 1 is left out, or it would round
    // away the loss of a confident row.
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

    // 0 for the top logit, even if it is infinite.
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

    // softmax * mass - own, arranged to be exact where all the mass is on the top logit.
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

struct OneSum {
    template <class T> struct Summary {
        T sum = T(0);
    };

    template <class T> struct Row {
        T value, factor;
    };

    template <class T>
    static RT_INLINE Summary<T> merge(const Settings<T> &, Summary<T> a, const Summary<T> &b) {
        return {a.sum + b.sum};
    }
};

// Added under every square root, so that a length of zero has a gradient.
constexpr double least_square = 1e-12;

struct Contrastive : ByRows<2, 2, Labels::similarity>, OneSum {
    template <class T>
    static RT_INLINE void take(const Settings<T> &, Summary<T> &s, const T *x, T) {
        s.sum = multiply_add(x[0] - x[1], x[0] - x[1], s.sum);
    }

    template <class T>
    static RT_INLINE Row<T> finish(const Settings<T> &k, const Summary<T> &s, const Facts<T> &f) {
        const T square = s.sum + T(least_square), distance = square_root(square);
        const T shortfall = at_least(k.threshold - distance, T(0));
        const auto similar = f.label > T(0);
        return {T(0.5) * select(similar, square, shortfall * shortfall),
                f.upstream * select(similar, T(1), -shortfall / distance)};
    }

    template <class T>
    static RT_INLINE void output(const Settings<T> &, const Row<T> &row, const T *x, T, T *y) {
        y[0] = weigh(row.factor, x[0] - x[1]);
        y[1] = -y[0];
    }
};

// From the mean and the log-variance.
struct GaussianKl : ByRows<2, 2>, OneSum {
    // exp(x) - 1 - x, which cancels near 0.
    template <class T> static RT_INLINE T series_past_line(T x) {
        constexpr int degree = is_single<T> ? 10 : 18;
        return x * x * exponential_series<2, degree>(x);
    }

    template <class T>
    static RT_INLINE void take(const Settings<T> &, Summary<T> &s, const T *x, T) {
        const T excess = select(absolute(x[1]) < T(1), series_past_line(x[1]),
                                exponential(x[1]) - T(1) - at_most(x[1], T(largest<T>)));
        s.sum = s.sum + multiply_add(x[0], x[0], excess);
    }

    template <class T>
    static RT_INLINE Row<T> finish(const Settings<T> &, const Summary<T> &s, const Facts<T> &f) {
        return {T(0.5) * s.sum, f.upstream};
    }

    template <class T>
    static RT_INLINE void output(const Settings<T> &, const Row<T> &row, const T *x, T, T *y) {
        y[0] = row.factor * x[0];
        y[1] =
            T(0.5) * row.factor *
            select(absolute(x[1]) < T(1), series_past_line(x[1]) + x[1], exponential(x[1]) - T(1));
    }
};

// Rows scaled to unit length or, given the gradient of those as a second input, the rows' gradient.
template <bool Backward> struct Normalize : ByRows<Backward ? 2 : 1, 1> {
    template <class T> static constexpr double shrink = is_single<T> ? 0x1p-90 : 0x1p-600;

    template <class T> struct Summary {
        T squares = T(0), shrunk_squares = T(0); // the second, for when the first overflows
        T product = T(0);
    };

    template <class T> struct Row {
        T value, inverse_length, projection, factor;
    };

    template <class T>
    static RT_INLINE void take(const Settings<T> &, Summary<T> &s, const T *x, T) {
        const T shrunk = T(shrink<T>) * x[0];
        s.squares = multiply_add(x[0], x[0], s.squares);
        s.shrunk_squares = multiply_add(shrunk, shrunk, s.shrunk_squares);
        if constexpr (Backward)
            s.product = multiply_add(x[0], x[1], s.product);
    }

    template <class T>
    static RT_INLINE Summary<T> merge(const Settings<T> &, Summary<T> a, const Summary<T> &b) {
        return {a.squares + b.squares, a.shrunk_squares + b.shrunk_squares, a.product + b.product};
    }

    template <class T>
    static RT_INLINE Row<T> finish(const Settings<T> &, const Summary<T> &s, const Facts<T> &f) {
        const auto fits = s.squares < T(largest<T>);
        const T inverse = select(fits, T(1), T(shrink<T>)) /
                          square_root(select(fits, s.squares + T(least_square), s.shrunk_squares));
        return {T(0), inverse, s.product * inverse, f.upstream * inverse};
    }

    template <class T>
    static RT_INLINE void output(const Settings<T> &, const Row<T> &row, const T *x, T, T *y) {
        if constexpr (Backward)
            y[0] = row.factor * multiply_add(x[0] * row.inverse_length, -row.projection, x[1]);
        else
            y[0] = row.factor * x[0];
    }
};

} // namespace
