// Runs an elementwise formula over one tile.
#pragma once

#include "kernels/cpu/loss_functions.hpp"
#include "kernels/cpu/prefetch.hpp"
#include "kernels/losses.hpp"

namespace {

template <class Formula, class S, class Stored> class ElementLoop {
    using T = Lanes<S>;

    const rt_loss_job job; // a copy, so that the compiler knows that stores leave it alone
    const Settings<T> k;
    Accumulator<S> sum;
    uint64_t weight_index = 0;

    RT_INLINE T next_weights() {
        if (!Formula::weighted || !job.weights)
            return T(1);
        const Stored *weights = typed<Stored>(job.weights);
        if (weight_index + T::width < job.weight_count) {
            weight_index += T::width;
            return T::read(weights + weight_index - T::width);
        }
        return T::generate([&](uint64_t) {
            const S weight = load<S>(weights + weight_index);
            weight_index = weight_index + 1 < job.weight_count ? weight_index + 1 : 0;
            return weight;
        });
    }

    RT_INLINE void evaluate(uint64_t at, uint64_t count) {
        T x[Formula::inputs], y[Formula::outputs];
#pragma GCC unroll 4
        for (int i = 0; i < Formula::inputs; i++)
            x[i] = T::read(typed<Stored>(job.inputs[i]) + at, count);
        const T value = Formula::evaluate(k, x, next_weights(), y);
        sum.add(value, count);
        if (job.values)
            value.write(typed<Stored>(job.values) + at, count);
        if (!job.outputs[0])
            return;
        T factor(job.scale);
        if (job.upstreams)
            factor = factor * T::read(typed<Stored>(job.upstreams) + at, count);
#pragma GCC unroll 4
        for (int i = 0; i < Formula::outputs; i++)
            (factor * y[i]).write(typed<Stored>(job.outputs[i]) + at, count);
    }

  public:
    RT_INLINE explicit ElementLoop(const rt_loss_job &job) : job(job), k(job) {}

    RT_INLINE double run(uint64_t tile) {
        auto [at, end] = tile_of_loss(job, tile).rows;
        weight_index = job.weights ? at % job.weight_count : 0;
        for (; at + T::width <= end; at += T::width) {
            for (int i = 0; i < Formula::inputs; i++)
                prefetch_after(typed<Stored>(job.inputs[i]) + at);
            evaluate(at, T::width);
        }
        if (at < end)
            evaluate(at, end - at);
        return sum.total();
    }
};

} // namespace
