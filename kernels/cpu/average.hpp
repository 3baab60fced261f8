// Advances the average of a tile's values. It has a loop of its own, which follows the formula's a
// short run at a time and so finds the new values in the cache.
#pragma once

#include "kernels/average.hpp"
#include "kernels/cpu/coding.hpp"

namespace {

template <class T> void average_run(const rt_constants &constants, const Tile &run) {
    const T keep = T(constants.average_keep), gain = T(constants.average_gain);
    const rt_format format = run.span.formats[RT_VALUE];
    for (uint64_t offset = 0; offset < run.size; offset += part_size) {
        const Tile part = run.part(offset, part_size);
        T *const average = static_cast<T *>(run.span.average) + part.begin;
        alignas(64) T decoded[part_size];
        const T *value = decoded;
        if (format == dtype_of<T>)
            value = part.elements<Plain<T>>(RT_VALUE);
        else
            with_format<remainder_formats>(
                format, [&](auto coded) { decode_part<decltype(coded)>(part, RT_VALUE, decoded); });
        for (uint64_t i = 0; i < part_size; i += 64 / sizeof(T))
            prefetch(average + i, run.size * sizeof(T));
#pragma omp simd
        for (uint64_t i = 0; i < part.size; i++)
            average[i] = advance_average(keep, gain, average[i], value[i]);
    }
}

// Calls `apply` on each run of the tile, and then takes that run into the average.
template <class Apply>
RT_INLINE void apply_and_average(const rt_constants &constants, const Tile &tile, Apply apply) {
    constexpr uint64_t run_size = 2 * part_size;
    for (uint64_t offset = 0; offset < tile.size; offset += run_size) {
        const Tile run = tile.part(offset, run_size);
        apply(run);
        if (tile.span.formats[RT_VALUE] == RT_FLOAT64)
            average_run<double>(constants, run);
        else
            average_run<float>(constants, run);
    }
}

} // namespace
