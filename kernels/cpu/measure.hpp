// The largest magnitude and the sum of squares of one tile.
#pragma once

#include "kernels/cpu/prefetch.hpp"
#include "kernels/cpu/registers.hpp"
#include "kernels/magnitude.hpp"

namespace {

// Compilers load a whole register and then take it apart. Converting half of one at a time,
// straight from memory, takes fewer instructions.
template <class Element> RT_INLINE void to_doubles(double *to, const Element *from, uint64_t size) {
#ifdef RT_INTRINSIC
    constexpr uint64_t count = word_count / 2;
    using Floats = VectorOf<float, 4 * count>::Type;
    if constexpr (__is_same(Element, float) || __is_same(Element, BFloat16))
        for (; size >= count; to += count, from += count, size -= count) {
            Floats floats;
            if constexpr (sizeof(Element) == 4) {
                memcpy(&floats, from, sizeof floats);
            } else {
                const auto *halves = reinterpret_cast<const __m128i *>(from);
#ifdef __AVX512F__
                floats =
                    Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(halves)), 16));
#else
                floats = Floats(_mm_unpacklo_epi16(__m128i{}, _mm_loadl_epi64(halves)));
#endif
            }
            const auto doubles = RT_INTRINSIC(cvtps_pd)(floats);
            memcpy(to, &doubles, sizeof doubles);
        }
#endif
#pragma omp simd
    for (uint64_t i = 0; i < size; i++)
        to[i] = Wide<Element>(from[i]);
}

// An element's magnitude as an integer, in no more bits than the element has.
template <class Element, rt_measurement Measurement> struct Magnitudes {
    using Type = Magnitude<Wide<Element>>;
    static RT_INLINE Type of(Element x) { return magnitude_of<Measurement>(Wide<Element>(x)); }
    static RT_INLINE double number(Type magnitude) { return number_of<Wide<Element>>(magnitude); }
};

template <class Codes, rt_measurement Measurement>
    requires(Measurement != RT_MEASURE_NONNEGATIVE)
struct Magnitudes<Half<Codes>, Measurement> {
    using Type = int16_t;
    static RT_INLINE Type of(Half<Codes> x) { return Type(x.bits & INT16_MAX); }
    static RT_INLINE double number(Type magnitude) { return same_bits<Half<Codes>>(magnitude); }
};

// The order of the sum is fixed by these lanes, not by the vector width or the array's alignment.
template <class Element, rt_measurement Measurement> struct MeasureLoop {
    using Sized = Magnitudes<Element, Measurement>;
    // A core reads fastest from several places at once.
    static constexpr uint64_t streams = 4, width = 16;

    double sums[width] = {};
    typename Sized::Type largest[width] = {};

    template <uint64_t Streams>
    RT_INLINE void take(const Element *data, uint64_t stride, uint64_t lanes, double scale) {
#pragma GCC unroll 8
        for (uint64_t stream = 0; stream < Streams; stream++)
#pragma omp simd
            for (uint64_t lane = 0; lane < lanes; lane++)
                largest[lane] = at_least(largest[lane], Sized::of(data[stream * stride + lane]));
        if constexpr (Measurement == RT_MEASURE_SQUARES) {
            double numbers[Streams][width];
#pragma GCC unroll 8
            for (uint64_t stream = 0; stream < Streams; stream++)
                to_doubles(numbers[stream], data + stream * stride, lanes);
#pragma omp simd
            for (uint64_t lane = 0; lane < lanes; lane++) {
                double sum = 0;
#pragma GCC unroll 8
                for (uint64_t stream = 0; stream < Streams; stream++)
                    sum = add_square(sum, numbers[stream][lane], sizeof(Element) == 8 ? scale : 1);
                sums[lane] += sum;
            }
        }
    }

    static rt_extent run(const Element *data, uint64_t size, double scale) {
        MeasureLoop loop;
        const uint64_t stride = size / (streams * width) * width;
        for (uint64_t i = 0; i < stride; i += width) {
            for (uint64_t stream = 0; stream < streams; stream++)
                prefetch_far_after(data + stream * stride + i);
            loop.template take<streams>(data + i, stride, width, scale);
        }
        for (uint64_t i = streams * stride; i < size; i += width)
            loop.template take<1>(data + i, 0, at_most(size - i, width), scale);

        double sum = 0;
        typename Sized::Type top = 0;
        for (uint64_t lane = 0; lane < width; lane++) {
            sum += loop.sums[lane];
            top = at_least(top, loop.largest[lane]);
        }
        return {Sized::number(top), sum};
    }
};

} // namespace
