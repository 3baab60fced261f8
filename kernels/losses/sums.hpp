// Row formulas that need only a few sums over each row. rows.hpp describes their methods.
#pragma once

#include "kernels/losses/rows.hpp"

namespace {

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
        const T half = multiply_add(T(0), f.label, T(0.5)); // NaN for a bad label
        return {half * select(similar, square, shortfall * shortfall),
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
