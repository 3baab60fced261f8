// How every backend finds a tile and its operands, and judges a rehearsal.
#pragma once

#include "kernels/formats/sets.hpp"
#include "kernels/uses.h"

namespace {

// A tile begins at a multiple of RT_BLOCK_SIZE.
struct Tile {
    const rt_span &span;
    uint64_t begin, size;

    template <class Format> RT_INLINE typename Format::Element *elements(int operand) const {
        return static_cast<typename Format::Element *>(span.operands[operand]) + begin;
    }

    template <class Format> RT_INLINE typename Format::Extra *extras(int operand) const {
        if (Format::extras == Extras::none)
            return nullptr;
        const uint64_t first = Format::extras == Extras::per_block ? begin / RT_BLOCK_SIZE : begin;
        return static_cast<typename Format::Extra *>(span.extras[operand]) + first;
    }

    RT_INLINE uint32_t random_at(uint32_t key, int operand, uint64_t offset) const {
        return random_bits(key, operand, span.random_offset + uint32_t(begin + offset));
    }

    RT_INLINE Tile part(uint64_t offset, uint64_t most) const {
        return {span, begin + offset, at_most(size - offset, most)};
    }
};

RT_INLINE const rt_span *span_of_tile(const rt_batch &batch, uint64_t tile) {
    uint64_t low = 0, high = batch.span_count;
    while (high - low > 1) {
        const uint64_t middle = (low + high) / 2;
        (batch.spans[middle].first_tile <= tile ? low : high) = middle;
    }
    return batch.spans + low;
}

RT_INLINE Tile tile_of_span(const rt_span &span, uint64_t tile) {
    return Tile{span, 0, span.size}.part((tile - span.first_tile) * span.tile_size, span.tile_size);
}

RT_INLINE bool computes_in_double(const rt_span &span) {
    return span.exact || span.formats[RT_VALUE] == RT_FLOAT64;
}

// Whether a loop can work on the arrays as they are.
template <class T> RT_INLINE bool is_all_in(const rt_span &span) {
    bool all = true;
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        all &= !is_used(span.uses, operand) || span.formats[operand] == dtype_of<T>;
    return all;
}

template <class T>
RT_INLINE Constants<T> constants_of(const rt_constants &constants, const rt_span &span) {
    const rt_format storage = span.formats[is_read(span.uses, RT_SLOT) ? RT_SLOT : RT_VALUE];
    return {constants, T(storage == RT_FLOAT64 ? DBL_MIN : FLT_MIN)};
}

// RT_NO_MISFIT if a rehearsed result fits its format, or else a number for its element and operand.
// A value that was already infinite or NaN may stay so.
RT_INLINE uint64_t misfit_of(const Tile &tile, uint64_t i, int operand, double value_before,
                             double result) {
    const bool fits = absolute(result) < rt_overflow_threshold(tile.span.formats[operand]);
    const bool excused = operand == RT_VALUE && !(absolute(value_before) <= DBL_MAX);
    return fits || excused ? RT_NO_MISFIT : (tile.begin + i) * RT_OPERAND_COUNT + operand;
}

} // namespace
