// Advances the average of a part's values. It has a loop of its own, which follows the formula's
// and so finds the new values in the cache.
#pragma once

#include "kernels/average.hpp"
#include "kernels/cpu/coding.hpp"
#include "kernels/cpu/prefetch.hpp"

namespace {

template <class T> void average_part_in(const rt_constants &constants, const Tile &part) {
    const T keep = T(constants.average_keep), gain = T(constants.average_gain);
    T *const average = static_cast<T *>(part.span.average) + part.begin;
    alignas(64) T decoded[longest_part<T>];
    const T *value = decoded;
    if (part.span.formats[RT_VALUE] == dtype_of<T>)
        value = part.elements<Plain<T>>(RT_VALUE);
    else
        with_format<remainder_formats>(part.span.formats[RT_VALUE], [&](auto format) {
            decode_part<decltype(format)>(part, RT_VALUE, decoded);
        });
    const auto advance = [&](uint64_t begin, uint64_t count) __attribute__((always_inline)) {
#pragma omp simd
        for (uint64_t i = begin; i < begin + count; i++)
            average[i] = advance_average(keep, gain, average[i], value[i]);
    };
    // The formula's loop prefetches every other array. The average is prefetched here, so that
    // memory is kept busy during this loop too.
    constexpr uint64_t line = 64 / sizeof(T);
    const uint64_t whole = part.size / line * line;
    for (uint64_t begin = 0; begin < whole; begin += line) {
        prefetch(average + begin, longest_part<T> * sizeof(T));
        advance(begin, line);
    }
    advance(whole, part.size - whole);
}

__attribute__((noinline)) inline void average_part(const rt_constants &constants,
                                                   const Tile &part) {
    if (part.span.formats[RT_VALUE] == RT_FLOAT64)
        average_part_in<double>(constants, part);
    else
        average_part_in<float>(constants, part);
}

} // namespace
