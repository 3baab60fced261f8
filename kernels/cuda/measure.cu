// The largest magnitude and the sum of squares of each tile.
#include "kernels/cuda/block.cuh"
#include "kernels/magnitude.hpp"

namespace {

// Which thread adds which element, and in what order, does not depend on alignment or type.
template <class T, rt_measurement Measurement> struct MeasureLoop {
    using Group = Pack<T, 4>;
    static constexpr unsigned loads_in_flight = 4, stride = rt_cuda_block_threads * Group::size;

    double sum = 0;
    Magnitude<T> largest = 0;

    RT_INLINE void take(const Group &group, double scale) {
        for (const T x : group.of) {
            largest = at_least(largest, magnitude_of<Measurement>(x));
            if (Measurement == RT_MEASURE_SQUARES)
                sum = add_square(sum, x, scale);
        }
    }

    static RT_INLINE Group load(const T *data, uint64_t begin, uint64_t size) {
        if (begin + Group::size <= size && is_pack_aligned(data))
            return *reinterpret_cast<const Group *>(data + begin);
        Group group;
        for (int i = 0; i < Group::size; i++)
            group.of[i] = begin + i < size ? data[begin + i] : T(0);
        return group;
    }

    static RT_INLINE rt_extent run(const T *data, uint64_t size, double scale) {
        MeasureLoop loop;
        for (uint64_t i = threadIdx.x * Group::size; i < size; i += loads_in_flight * stride) {
            Group groups[loads_in_flight];
            for (unsigned j = 0; j < loads_in_flight; j++)
                groups[j] = load(data, i + j * stride, size);
            for (const Group &group : groups)
                loop.take(group, scale);
        }
        return {number_of<T>(loop.largest), loop.sum};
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
