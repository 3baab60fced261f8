// Runs a formula over one tile. There is one vector loop, over arrays of the type that it computes
// in; operands of another type pass through a buffer on the stack, a block at a time.
#pragma once

#include "kernels/cpu/prefetch.hpp"
#include "kernels/formulas.hpp"
#include "kernels/tiles.hpp"

namespace {

template <class Formula, unsigned Uses, class T>
RT_INLINE void apply_element(const Constants<T> &k, T *const *operands, uint64_t i) {
    T x[RT_OPERAND_COUNT];
#pragma GCC unroll 8
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        x[operand] = is_read(Uses, operand) ? operands[operand][i] : T(0);
    Formula::apply(k, Uses, x);
#pragma GCC unroll 8
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (holds_result(Uses, operand))
            operands[operand][i] = x[operand];
    if (Uses & RT_CLEARS_GRADIENT)
        operands[RT_GRADIENT][i] = 0;
}

template <class Formula, unsigned Uses, class T>
void vector_loop(const Constants<T> &constants, T *const *arrays, uint64_t size) {
    // Copies, so that the compiler knows that stores leave them alone.
    const Constants<T> k = constants;
    T *const operands[RT_OPERAND_COUNT] = {arrays[0], arrays[1], arrays[2], arrays[3], arrays[4]};
    constexpr uint64_t line = 64 / sizeof(T);
    const uint64_t whole = size / line * line;
    for (uint64_t begin = 0; begin < whole; begin += line) {
#pragma GCC unroll 8
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_read(Uses, operand))
                prefetch_after(operands[operand] + begin);
#pragma omp simd
        for (uint64_t i = 0; i < line; i++)
            apply_element<Formula, Uses>(k, operands, begin + i);
    }
#pragma omp simd
    for (uint64_t i = whole; i < size; i++)
        apply_element<Formula, Uses>(k, operands, i);
}

template <class T> using VectorLoop = void (*)(const Constants<T> &, T *const *, uint64_t);

// Walks the subsets of the formula's optional bits, from all of them down to none.
template <class Formula, class T, unsigned Chosen = Formula::optional>
VectorLoop<T> loop_for(unsigned uses) {
    if constexpr (Chosen != 0)
        if ((uses & Formula::optional) != Chosen)
            return loop_for<Formula, T, (Chosen - 1) & Formula::optional>(uses);
    return vector_loop<Formula, Formula::always | Chosen, T>;
}

template <class To, class From> void convert(To *to, const From *from, uint64_t size) {
#pragma omp simd
    for (uint64_t i = 0; i < size; i++)
        to[i] = To(from[i]);
}

constexpr uint64_t block_size = 512;

template <class T> struct Block {
    alignas(64) T buffers[RT_OPERAND_COUNT][block_size];
    T *operands[RT_OPERAND_COUNT];

    bool is_buffered(int operand) const { return operands[operand] == buffers[operand]; }

    void load(const Tile &tile, bool buffer_all) {
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
            const bool read = is_read(tile.span.uses, operand);
            if (!read && operand != RT_VALUE)
                operands[operand] = nullptr;
            else if (!buffer_all && type_of(tile.span, operand) == dtype_of<T>)
                operands[operand] = tile.operand<T>(operand);
            else
                operands[operand] = buffers[operand];
            if (read && is_buffered(operand))
                with_operand(tile, operand,
                             [&](auto *from) { convert(buffers[operand], from, tile.size); });
        }
    }

    void store(const Tile &tile) const {
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_buffered(operand) && is_written(tile.span.uses, operand))
                with_operand(tile, operand,
                             [&](auto *to) { convert(to, buffers[operand], tile.size); });
    }
};

RT_INLINE Tile part_of(const Tile &tile, uint64_t offset, uint64_t most) {
    return {tile.span, tile.begin + offset, at_most(tile.size - offset, most)};
}

template <class T>
void apply_tile(VectorLoop<T> loop, const rt_constants &constants, const Tile &tile) {
    const rt_span &span = tile.span;
    const Constants<T> k(constants, span.value_type);
    const bool in_place = span.value_type == dtype_of<T> &&
                          (span.gradient_type == dtype_of<T> || !is_read(span.uses, RT_GRADIENT));
    const uint64_t stride = in_place ? tile.size : block_size;
    Block<T> block;
    for (uint64_t offset = 0; offset < tile.size; offset += stride) {
        const Tile part = part_of(tile, offset, stride);
        block.load(part, false);
        loop(k, block.operands, part.size);
        block.store(part);
    }
}

uint64_t first_misfit(const Block<double> &block, const Tile &tile) {
    uint64_t first = RT_NO_MISFIT;
    with_operand(tile, RT_VALUE, [&](auto *before) {
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            for (uint64_t i = 0; holds_result(tile.span.uses, operand) && i < tile.size; i++)
                first = at_most(first,
                                misfit_of(tile, i, operand, before[i], block.buffers[operand][i]));
    });
    return first;
}

uint64_t rehearse_tile(VectorLoop<double> loop, const rt_constants &constants, const Tile &tile) {
    const Constants<double> k(constants, tile.span.value_type);
    Block<double> block;
    uint64_t misfit = RT_NO_MISFIT;
    for (uint64_t offset = 0; offset < tile.size && misfit == RT_NO_MISFIT; offset += block_size) {
        const Tile part = part_of(tile, offset, block_size);
        block.load(part, true);
        loop(k, block.operands, part.size);
        misfit = first_misfit(block, part);
    }
    return misfit;
}

} // namespace
