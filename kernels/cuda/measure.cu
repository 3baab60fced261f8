// The largest magnitude and the sum of squares of each tile.
#include "kernels/cuda/groups.cuh"
#include "kernels/magnitude.hpp"

namespace {

// Which thread adds which element, and in what order, does not depend on alignment or type.
template <class Element, rt_measurement Measurement> struct MeasureLoop {
    using T = Wide<Element>;
    static constexpr unsigned loads_in_flight = sizeof(Element) < 4 ? 8 : 4;

    double sum = 0;
    Magnitude<T> largest = 0;

    RT_INLINE void take(const Group<Element> &group, double scale) {
        for (const T x : group.of) {
            largest = at_least(largest, magnitude_of<Measurement>(x));
            if (Measurement == RT_MEASURE_SQUARES)
                sum = add_square(sum, x, scale);
        }
    }

    template <class Place>
    RT_INLINE uint64_t take_rounds(const Element *data, uint64_t at, uint64_t end, double scale) {
        for (; at < end; at += loads_in_flight * elements_per_round) {
            Group<Element> groups[loads_in_flight];
#pragma unroll
            for (unsigned i = 0; i < loads_in_flight; i++)
                groups[i] = Place{at + i * elements_per_round, end}.read(data);
#pragma unroll
            for (unsigned i = 0; i < loads_in_flight; i++)
                take(groups[i], scale);
        }
        return at;
    }

    static RT_INLINE rt_extent run(const Element *data, uint64_t size, double scale) {
        MeasureLoop loop;
        const uint64_t whole =
            holds_groups(data) ? size - size % (loads_in_flight * elements_per_round) : 0;
        const uint64_t at =
            loop.take_rounds<WholePlace>(data, threadIdx.x * group_size, whole, scale);
        loop.take_rounds<AnyPlace>(data, at, size, scale);
        return {number_of<T>(loop.largest), loop.sum};
    }
};

__global__ void __launch_bounds__(rt_cuda_block_threads) measure(rt_batch batch) {
    const Tile tile = tile_of_block(batch);
    if (tile.span.is_idle)
        return;
    const rt_extent own = measure_tile<MeasureLoop>(tile);
    const double largest =
        number_of<double>(reduce_block(magnitude_of<RT_MEASURE_LARGEST>(own.largest),
                                       [](int64_t a, int64_t b) { return at_least(a, b); }));
    const double sum =
        reduce_block(rt_squares_within(own, largest), [](double a, double b) { return a + b; });
    if (threadIdx.x == 0)
        batch.findings[blockIdx.x].extent = {largest, sum};
}

} // namespace

rt_cuda_kernel rt_cuda_measure_kernel() { return measure; }
