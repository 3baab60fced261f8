// Runs an elementwise formula over one tile.
#pragma once

#include "kernels/cpu/loss_functions.hpp"
#include "kernels/losses/losses.hpp"

namespace {

template <class Formula, class S> class ElementLoop {
    using T = Lanes<S>;

    const rt_loss_job job; // a copy, so that the compiler need not reload it after a store
    const Settings<T> k;
    Accumulator<S> sum;
    uint64_t weight_index = 0;

    RT_INLINE T next_weights() {
        if (!Formula::weighted || !job.weights.data)
            return T(1);
        if (weight_index + T::width < job.weights.size) {
            weight_index += T::width;
            return T::read(job.weights, weight_index - T::width);
        }
        S weights[T::width];
#pragma GCC unroll 1
        for (S &weight : weights) {
            weight = load<S>(job.weights, weight_index);
            weight_index = weight_index + 1 < job.weights.size ? weight_index + 1 : 0;
        }
        return T::read({weights, T::width, dtype_of<S>}, 0);
    }

    RT_INLINE void evaluate(uint64_t at, uint64_t count) {
        T x[Formula::inputs], y[Formula::outputs];
#pragma GCC unroll 4
        for (int i = 0; i < Formula::inputs; i++)
            x[i] = T::read(job.inputs[i], at, count);
        const T value = Formula::evaluate(k, x, next_weights(), y);
        sum.add(value, count);
        if (job.values.data)
            value.write(job.values, at, count);
        if (!job.outputs[0].data)
            return;
        T factor(job.scale);
        if (job.upstreams.data)
            factor = factor * T::read(job.upstreams, at, count);
#pragma GCC unroll 4
        for (int i = 0; i < Formula::outputs; i++)
            (factor * y[i]).write(job.outputs[i], at, count);
    }

  public:
    RT_INLINE explicit ElementLoop(const rt_loss_job &job) : job(job), k(job) {}

    RT_INLINE double run(uint64_t tile) {
        auto [at, end] = tile_of_loss(job, tile).rows;
        weight_index = job.weights.data ? at % job.weights.size : 0;
        for (; at + T::width <= end; at += T::width) {
            for (int i = 0; i < Formula::inputs; i++)
                T::prefetch_after(job.inputs[i], at);
            evaluate(at, T::width);
        }
        if (at < end)
            evaluate(at, end - at);
        return sum.total();
    }
};

} // namespace
