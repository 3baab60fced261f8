// How every backend finds a tile and its operands.
#pragma once

#include "kernels/scalar.hpp"

namespace {

struct Tile {
    const rt_span &span;
    uint64_t begin, size;

    template <class T> RT_INLINE T *operand(int which) const {
        return static_cast<T *>(span.operands[which]) + begin;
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
    const uint64_t begin = (tile - span.first_tile) * span.tile_size;
    return {span, begin, at_most(span.size - begin, span.tile_size)};
}

RT_INLINE constexpr bool is_read(unsigned uses, int operand) { return uses >> operand & 1; }

RT_INLINE constexpr bool holds_result(unsigned uses, int operand) {
    return operand == RT_VALUE || (operand >= RT_SLOT && is_read(uses, operand));
}

RT_INLINE constexpr bool is_written(unsigned uses, int operand) {
    return operand == RT_GRADIENT ? uses & RT_CLEARS_GRADIENT : holds_result(uses, operand);
}

RT_INLINE rt_dtype type_of(const rt_span &span, int operand) {
    return operand == RT_GRADIENT ? span.gradient_type : span.value_type;
}

RT_INLINE bool computes_in_double(const rt_span &span) {
    return span.exact || span.value_type == RT_FLOAT64;
}

template <class Visitor> RT_INLINE void with_operand(const Tile &tile, int operand, Visitor visit) {
    if (type_of(tile.span, operand) == RT_FLOAT32)
        visit(tile.operand<float>(operand));
    else
        visit(tile.operand<double>(operand));
}

// A value that was not finite before is not the step's doing.
RT_INLINE uint64_t misfit_of(const Tile &tile, uint64_t i, int operand, double value_before,
                             double result) {
    const bool excused = operand == RT_VALUE && !fits(value_before, RT_FLOAT64);
    return fits(result, tile.span.value_type) || excused
               ? RT_NO_MISFIT
               : (tile.begin + i) * RT_OPERAND_COUNT + operand;
}

} // namespace
