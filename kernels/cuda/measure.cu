// The largest magnitude and the sum of squares of each tile.
#include "kernels/cuda/groups.cuh"
#include "kernels/magnitude.hpp"

namespace {

// Which thread adds which element, and in what order, does not depend on alignment or type.
template <class Element, rt_measurement Measurement> struct MeasureLoop {
    using T = Wide<Element>;
    static constexpr unsigned loads_in_flight = sizeof(Element) < 4 ? 8 : 4;
    static constexpr unsigned stride = rt_cuda_block_threads * group_size;

    static RT_INLINE rt_extent run(const Element *data, uint64_t size, double scale) {
        double sum = 0;
        Magnitude<T> largest = 0;
        for (uint64_t i = threadIdx.x * group_size; i < size; i += loads_in_flight * stride) {
            Group<Element> groups[loads_in_flight];
            for (unsigned j = 0; j < loads_in_flight; j++)
                groups[j] = Place(i + j * stride, size).read(data);
            for (const Group<Element> &group : groups)
                for (const T x : group.of) {
                    largest = at_least(largest, magnitude_of<Measurement>(x));
                    if (Measurement == RT_MEASURE_SQUARES)
                        sum = add_square(sum, x, scale);
                }
        }
        return {number_of<T>(largest), sum};
    }
};

__global__ void __launch_bounds__(rt_cuda_block_threads) measure(rt_batch batch) {
    const rt_extent own = measure_tile<MeasureLoop>(batch, tile_of_block(batch));
    const int64_t largest = reduce_block(magnitude_of<RT_MEASURE_LARGEST>(own.largest),
                                         [](int64_t a, int64_t b) { return at_least(a, b); });
    const double sum = reduce_block(own.sum_of_squares, [](double a, double b) { return a + b; });
    if (threadIdx.x == 0)
        *reinterpret_cast<Pack<double> *>(&batch.findings[blockIdx.x]) = {
            {number_of<double>(largest), sum}};
}

} // namespace

rt_cuda_kernel rt_cuda_measure_kernel() { return measure; }
