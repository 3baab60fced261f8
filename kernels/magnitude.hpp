// Magnitudes as integers: they order as the numbers do, with infinity and then NaN on top, so one
// integer maximum both bounds an array and tests it for finiteness.
#pragma once

#include <string.h>

#include "kernels/step/squares.h"
#include "kernels/tiles.hpp"

namespace {

template <class T> struct BitsOf;
template <> struct BitsOf<float> {
    using Type = int32_t;
    static constexpr Type not_a_number = INT32_MAX;
};
template <> struct BitsOf<double> {
    using Type = int64_t;
    static constexpr Type not_a_number = INT64_MAX;
};
template <class T> using Magnitude = typename BitsOf<T>::Type;

template <rt_measurement Measurement, class T> RT_INLINE Magnitude<T> magnitude_of(T x) {
    Magnitude<T> bits;
    memcpy(&bits, &x, sizeof bits);
    if (Measurement == RT_MEASURE_NONNEGATIVE && x < 0)
        return BitsOf<T>::not_a_number;
    return bits & BitsOf<T>::not_a_number;
}

template <class T> RT_INLINE double number_of(Magnitude<T> magnitude) {
    T x;
    memcpy(&x, &magnitude, sizeof x);
    return x;
}

// The square of a float32 is exact in double, so only float64 ever needs the scale.
template <class T> RT_INLINE double add_square(double sum, T x, double scale) {
    const double scaled = sizeof(T) == 4 ? double(x) : double(x) * scale;
    return multiply_add(scaled, scaled, sum);
}

// An int8 slot is measured through its scales: each converts to a bound on its block's elements.
template <class Format> struct ScaleOf {
    int16_t scale;
    RT_INLINE operator float() const { return Format::bound(scale); }
};

// The type in which an element is measured: double for double, and float for all others.
template <class Element> struct WideOf {
    using Type = float;
};
template <> struct WideOf<double> {
    using Type = double;
};
template <class Element> using Wide = typename WideOf<Element>::Type;

template <template <class, rt_measurement> class Loop, class Element>
RT_INLINE rt_extent measure_as(const Tile &tile, double scale) {
    const Element *data = tile.elements<Plain<Element>>(RT_VALUE);
    switch (tile.span.measurement) {
    case RT_MEASURE_SQUARES: return Loop<Element, RT_MEASURE_SQUARES>::run(data, tile.size, scale);
    case RT_MEASURE_LARGEST: return Loop<Element, RT_MEASURE_LARGEST>::run(data, tile.size, scale);
    default: return Loop<Element, RT_MEASURE_NONNEGATIVE>::run(data, tile.size, scale);
    }
}

template <template <class, rt_measurement> class Loop, class Byte>
RT_INLINE rt_extent measure_scales(const Tile &tile) {
    using Scale = ScaleOf<Blocks<Byte>>;
    return Loop<Scale, RT_MEASURE_LARGEST>::run(tile.elements<Plain<Scale>>(RT_VALUE), tile.size,
                                                1);
}

// Squares that are out of float64's range are summed once more, with their shift.
template <template <class, rt_measurement> class Loop>
RT_INLINE rt_extent measure_doubles(const Tile &tile) {
    for (double scale = 1;;) {
        const rt_extent extent = measure_as<Loop, double>(tile, scale);
        const int shift = rt_shift_for(extent.largest);
        if (shift == 0 || scale != 1 || tile.span.measurement != RT_MEASURE_SQUARES)
            return extent;
        scale = ldexp(1.0, shift);
    }
}

// Runs a backend's Loop<element type, measurement> on a tile.
template <template <class, rt_measurement> class Loop>
RT_INLINE rt_extent measure_tile(const Tile &tile) {
    switch (tile.span.formats[RT_VALUE]) {
    case RT_FLOAT32: return measure_as<Loop, float>(tile, 1);
    case RT_FLOAT64: return measure_doubles<Loop>(tile);
    case RT_FLOAT16: return measure_as<Loop, Float16>(tile, 1);
    case RT_INT8: return measure_scales<Loop, int8_t>(tile);
    case RT_UINT8: return measure_scales<Loop, uint8_t>(tile);
    default: return measure_as<Loop, BFloat16>(tile, 1);
    }
}

} // namespace
