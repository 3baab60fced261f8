// Formulas that treat every element alone. `evaluate` reads the inputs `x`, sets the outputs `y`
// (gradients, before any upstream factor) and returns the value.
#pragma once

#include "kernels/losses/math.hpp"

namespace {

template <int Inputs, int Outputs, bool Weighted = false> struct Elementwise {
    static constexpr int inputs = Inputs, outputs = Outputs;
    static constexpr bool by_rows = false, weighted = Weighted;
};

struct Mse : Elementwise<2, 1> {
    template <class T> static RT_INLINE T evaluate(const Settings<T> &, const T *x, T, T *y) {
        const T residual = x[0] - x[1];
        y[0] = residual + residual;
        return residual * residual;
    }
};

struct Mae : Elementwise<2, 1> {
    template <class T> static RT_INLINE T evaluate(const Settings<T> &, const T *x, T, T *y) {
        const T residual = x[0] - x[1];
        y[0] = select(residual > T(0), T(1), select(residual < T(0), T(-1), residual));
        return absolute(residual);
    }
};

struct Huber : Elementwise<2, 1> {
    template <class T> static RT_INLINE T evaluate(const Settings<T> &k, const T *x, T, T *y) {
        const T residual = x[0] - x[1];
        y[0] = at_most(at_least(residual, -k.threshold), k.threshold);
        return y[0] * multiply_add(y[0], T(-0.5), residual);
    }
};

// The terms for a target of 1 and of 0 are computed apart, each as a product of positive numbers,
// so that a logit far from 0 loses no accuracy to a subtraction.
struct BinaryCrossEntropy : Elementwise<2, 1, true> {
    template <class T>
    static RT_INLINE T evaluate(const Settings<T> &k, const T *x, T weight, T *y) {
        const T logit = x[0], no = T(1) - x[1], yes = k.positive_weight * weight * x[1];
        const T odds = exponential_of_nonpositive(-absolute(logit));
        const auto says_yes = logit > T(0);
        y[0] = select(says_yes, no - yes * odds, no * odds - yes) / (T(1) + odds);
        return multiply_add(no + yes, log_one_plus(odds),
                            weigh(select(says_yes, no, yes), absolute(logit)));
    }
};

// From the mean, the log-variance and the noise.
struct Sample : Elementwise<3, 1> {
    template <class T> static RT_INLINE T evaluate(const Settings<T> &, const T *x, T, T *y) {
        y[0] = x[0] + weigh(x[2], exponential(T(0.5) * x[1]));
        return T(0);
    }
};

// From the log-variance, the noise and the sample's gradient.
struct SampleBackward : Elementwise<3, 2> {
    template <class T> static RT_INLINE T evaluate(const Settings<T> &, const T *x, T, T *y) {
        y[0] = x[2];
        y[1] = weigh(T(0.5) * x[1] * x[2], exponential(T(0.5) * x[0]));
        return T(0);
    }
};

// The weight is the factor. An ignored row's gradient stays 0 even if that is infinite.
struct Rescale : Elementwise<1, 1, true> {
    template <class T>
    static RT_INLINE T evaluate(const Settings<T> &, const T *x, T weight, T *y) {
        y[0] = weigh(x[0], weight);
        return T(0);
    }
};

} // namespace
