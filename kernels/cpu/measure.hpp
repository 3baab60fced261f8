// The largest magnitude and the sum of squares of one tile.
#pragma once

#include "kernels/cpu/prefetch.hpp"
#include "kernels/magnitude.hpp"

namespace {

// The order of the sum is fixed by these lanes, not by the vector width or the array's alignment.
template <class Element, rt_measurement Measurement> struct MeasureLoop {
    using T = Wide<Element>;
    // A core reads fastest from several places at once.
    static constexpr uint64_t streams = 4, width = 16;

    double sums[width] = {};
    Magnitude<T> largest[width] = {};

    template <uint64_t Streams>
    RT_INLINE void take(const Element *data, uint64_t stride, uint64_t lanes, double scale) {
#pragma omp simd
        for (uint64_t lane = 0; lane < lanes; lane++) {
            double sum = 0;
            Magnitude<T> top = largest[lane];
#pragma GCC unroll 8
            for (uint64_t stream = 0; stream < Streams; stream++) {
                const T x = data[stream * stride + lane];
                top = at_least(top, magnitude_of<Measurement>(x));
                sum = add_square(sum, x, scale);
            }
            largest[lane] = top;
            if (Measurement == RT_MEASURE_SQUARES)
                sums[lane] += sum;
        }
    }

    static rt_extent run(const Element *data, uint64_t size, double scale) {
        MeasureLoop loop;
        const uint64_t stride = size / (streams * width) * width;
        for (uint64_t i = 0; i < stride; i += width) {
            for (uint64_t stream = 0; stream < streams; stream++)
                prefetch_after(data + stream * stride + i);
            loop.template take<streams>(data + i, stride, width, scale);
        }
        for (uint64_t i = streams * stride; i < size; i += width)
            loop.template take<1>(data + i, 0, at_most(size - i, width), scale);

        double sum = 0;
        Magnitude<T> top = 0;
        for (uint64_t lane = 0; lane < width; lane++) {
            sum += loop.sums[lane];
            top = at_least(top, loop.largest[lane]);
        }
        return {number_of<T>(top), sum};
    }
};

} // namespace
