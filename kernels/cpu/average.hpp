// Advances the average of a tile's values. It has a loop of its own, which follows the formula's a
// part at a time and so finds the new values in the cache.
#pragma once

#include "kernels/average.hpp"
#include "kernels/cpu/coding.hpp"

namespace {

template <class T> void average_part(const rt_constants &constants, const Tile &part) {
    const T keep = T(constants.average_keep), gain = T(constants.average_gain);
    T *const average = static_cast<T *>(part.span.average) + part.begin;
    for (uint64_t i = 0; i < part_size; i += 64 / sizeof(T))
        prefetch_far_after(average + i);
    alignas(64) T decoded[part_size];
    const T *value = decoded;
    if (part.span.formats[RT_VALUE] == dtype_of<T>)
        value = part.elements<Plain<T>>(RT_VALUE);
    else
        with_format<remainder_formats>(part.span.formats[RT_VALUE], [&](auto format) {
            decode_part<decltype(format)>(part, RT_VALUE, decoded);
        });
#pragma omp simd
    for (uint64_t i = 0; i < part.size; i++)
        average[i] = advance_average(keep, gain, average[i], value[i]);
}

// Calls `apply` on each part of the tile, and then takes that part into the average. With longer
// parts memory would stand idle for longer: four times the length measured 15% slower.
template <class Apply>
RT_INLINE void apply_and_average(const rt_constants &constants, const Tile &tile, Apply apply) {
    for (uint64_t offset = 0; offset < tile.size; offset += part_size) {
        const Tile part = tile.part(offset, part_size);
        apply(part);
        if (tile.span.formats[RT_VALUE] == RT_FLOAT64)
            average_part<double>(constants, part);
        else
            average_part<float>(constants, part);
    }
}

} // namespace
