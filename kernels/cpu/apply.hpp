// Runs a formula over one tile, with one vector loop over arrays of the type that it computes in.
#pragma once

#include "kernels/cpu/average.hpp"
#include "kernels/cpu/lookahead.hpp"
#include "kernels/cpu/staging.hpp"
#include "kernels/formulas.hpp"

namespace {

template <class Formula, unsigned Uses, class T>
RT_INLINE void apply_element(const Constants<T> &k, T *const *from, T *const *to, uint64_t i) {
    T x[RT_OPERAND_COUNT];
#pragma GCC unroll 8
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        x[operand] = is_read(Uses, operand) ? from[operand][i] : T(0);
    Formula::apply(k, Uses, x);
#pragma GCC unroll 8
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (holds_result(Uses, operand))
            to[operand][i] = x[operand];
    if (Uses & RT_CLEARS_GRADIENT)
        to[RT_GRADIENT][i] = 0;
}

template <class T> constexpr uint64_t line_of = 64 / sizeof(T);

// Left alone, gcc loads an operand again for each use. With AVX-512, every load from an array that
// is not aligned to 64 bytes, as NumPy's are not, crosses two cache lines. Repeating those made a
// step 70% slower, so there a line goes through `copy`, which stays in a register.
template <class T> RT_INLINE T *loaded_once(T *line, [[maybe_unused]] T *copy) {
#ifdef __AVX512F__
    Register<T> numbers;
    memcpy(&numbers, line, sizeof numbers);
    asm("" : "+v"(numbers));
    memcpy(copy, &numbers, sizeof numbers);
    return copy;
#else
    return line;
#endif
}

template <class Formula, unsigned Uses, class T>
RT_INLINE void apply_line(const Constants<T> &k, T *const *operands, uint64_t begin) {
    T *from[RT_OPERAND_COUNT], *to[RT_OPERAND_COUNT];
    alignas(64) T copies[RT_OPERAND_COUNT][line_of<T>];
#pragma GCC unroll 8
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
        to[operand] = is_used(Uses, operand) ? operands[operand] + begin : nullptr;
        from[operand] =
            is_read(Uses, operand) ? loaded_once(to[operand], copies[operand]) : nullptr;
    }
#pragma omp simd
    for (uint64_t i = 0; i < line_of<T>; i++)
        apply_element<Formula, Uses>(k, from, to, i);
}

// The arrays hold `size` elements of a tile, from `offset` on.
template <class Formula, unsigned Uses, class T>
void vector_loop(const Constants<T> &constants, T *const *arrays, uint64_t offset, uint64_t size,
                 const Lookahead<T> &start) {
    // Copies, so that the compiler knows that stores leave them alone.
    const Constants<T> k = constants;
    T *const operands[RT_OPERAND_COUNT] = {arrays[0], arrays[1], arrays[2], arrays[3], arrays[4]};
    constexpr uint64_t run = run_of<T>;
    const uint64_t whole = size / run * run;
    if (whole > 0) {
        Lookahead<T> ahead(start, offset);
        for (uint64_t first = 0; first < whole; first += run) {
            ahead.template next_run<Uses>();
#pragma GCC unroll 1
            for (uint64_t begin = first; begin < first + run; begin += line_of<T>)
                apply_line<Formula, Uses>(k, operands, begin);
        }
    }
#pragma omp simd
    for (uint64_t i = whole; i < size; i++)
        apply_element<Formula, Uses>(k, operands, operands, i);
}

// Calls `visit` with `uses` as a template argument. It tries each subset of the formula's optional
// bits, from all of them down to none.
template <class Formula, unsigned Chosen = Formula::optional, class Visitor>
auto with_uses(unsigned uses, Visitor visit) {
    if constexpr (Chosen != 0)
        if ((uses & Formula::optional) != Chosen)
            return with_uses<Formula, (Chosen - 1) & Formula::optional>(uses, visit);
    return visit.template operator()<Formula::always | Chosen>();
}

template <class T>
using VectorLoop = void (*)(const Constants<T> &, T *const *, uint64_t, uint64_t,
                            const Lookahead<T> &);

template <class Formula, class T> VectorLoop<T> loop_for(unsigned uses) {
    return with_uses<Formula>(uses, []<unsigned Uses> { return &vector_loop<Formula, Uses, T>; });
}

template <class T>
void apply_tile(VectorLoop<T> loop, const rt_constants &constants, const Tile &tile) {
    const Constants<T> k = constants_of<T>(constants, tile.span);
    const bool averages = tile.span.uses & RT_KEEPS_AVERAGE;
    const uint64_t stride = is_all_in<T>(tile.span) && !averages ? tile.size : longest_part<T>;
    const Lookahead<T> ahead(tile);
    Stage<T> stage;
    stage.allow_any_order(tile.span);
    for (uint64_t offset = 0; offset < tile.size; offset += stride) {
        const Tile part = tile.part(offset, stride);
        stage.load(part, false);
        loop(k, stage.operands, offset, part.size, ahead);
        stage.store(part, uint32_t(constants.random_key));
        if (averages)
            average_part(constants, part);
    }
}

rt_finding rehearse_tile(VectorLoop<double> loop, const rt_constants &constants, const Tile &tile) {
    const Constants<double> k = constants_of<double>(constants, tile.span);
    const unsigned uses = tile.span.uses;
    const Lookahead<double> ahead(tile);
    Stage<double> stage;
    double before[part_size] = {}, largest = 0;
    uint64_t misfit = RT_NO_MISFIT;
    for (uint64_t offset = 0; offset < tile.size; offset += part_size) {
        const Tile part = tile.part(offset, part_size);
        stage.load(part, true);
        if (is_read(uses, RT_VALUE))
            memcpy(before, stage.operands[RT_VALUE], part.size * sizeof(double));
        loop(k, stage.operands, offset, part.size, ahead);
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            for (uint64_t i = 0; holds_result(uses, operand) && i < part.size; i++)
                misfit = at_most(
                    misfit, misfit_of(part, i, operand, before[i], stage.operands[operand][i]));
        for (uint64_t i = 0; i < part.size; i++)
            largest = at_least(largest, absolute(stage.operands[RT_VALUE][i]));
    }
    return {.rehearsal = {largest, misfit}};
}

} // namespace
