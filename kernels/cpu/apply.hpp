// Runs a formula over one tile, with one vector loop over arrays of the type that it computes in.
#pragma once

#include "kernels/cpu/staging.hpp"
#include "kernels/formulas.hpp"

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

template <class T>
void apply_tile(VectorLoop<T> loop, const rt_constants &constants, const Tile &tile) {
    const Constants<T> k = constants_of<T>(constants, tile.span);
    const uint64_t stride = is_all_in<T>(tile.span) ? tile.size : stretch_size;
    Stage<T> stage;
    for (uint64_t offset = 0; offset < tile.size; offset += stride) {
        const Tile stretch = tile.part(offset, stride);
        stage.load(stretch, false);
        loop(k, stage.operands, stretch.size);
        stage.store(stretch, uint32_t(constants.random_key));
    }
}

rt_finding rehearse_tile(VectorLoop<double> loop, const rt_constants &constants, const Tile &tile) {
    const Constants<double> k = constants_of<double>(constants, tile.span);
    const unsigned uses = tile.span.uses;
    Stage<double> stage;
    double before[stretch_size] = {}, largest = 0;
    uint64_t misfit = RT_NO_MISFIT;
    for (uint64_t offset = 0; offset < tile.size; offset += stretch_size) {
        const Tile stretch = tile.part(offset, stretch_size);
        stage.load(stretch, true);
        if (is_read(uses, RT_VALUE))
            memcpy(before, stage.operands[RT_VALUE], stretch.size * sizeof(double));
        loop(k, stage.operands, stretch.size);
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            for (uint64_t i = 0; holds_result(uses, operand) && i < stretch.size; i++)
                misfit = at_most(
                    misfit, misfit_of(stretch, i, operand, before[i], stage.operands[operand][i]));
        for (uint64_t i = 0; i < stretch.size; i++)
            largest = at_least(largest, absolute(stage.operands[RT_VALUE][i]));
    }
    return {.rehearsal = {largest, misfit}};
}

} // namespace
