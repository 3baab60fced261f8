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
                prefetch_far_after(operands[operand] + begin);
#pragma omp simd
        for (uint64_t i = 0; i < line; i++)
            apply_element<Formula, Uses>(k, operands, begin + i);
    }
#pragma omp simd
    for (uint64_t i = whole; i < size; i++)
        apply_element<Formula, Uses>(k, operands, i);
}

template <unsigned Uses, class Visitor> RT_INLINE void for_each_slot(Visitor visit) {
#pragma GCC unroll 4
    for (int slot = 0; slot < RT_SLOT_LIMIT; slot++)
        if (is_read(Uses, RT_SLOT + slot))
            visit(slot);
}

// Decodes and encodes bfloat16 slots inside the formula's loop. That takes so few instructions that
// the CPU runs them while it waits for the square root and the division. The tile's size must be a
// multiple of RT_BLOCK_SIZE.
template <class Formula, unsigned Uses>
void bfloat16_slots_loop(const rt_constants &constants, const Tile &tile) {
    using Format = StochasticBFloat16;
    const Constants<float> k = constants_of<float>(constants, tile.span);
    float *const value = tile.elements<Plain<float>>(RT_VALUE);
    float *const gradient = tile.elements<Plain<float>>(RT_GRADIENT);
    uint16_t *slots[RT_SLOT_LIMIT] = {};
    uint32_t first_random[RT_SLOT_LIMIT] = {};
    for_each_slot<Uses>([&](int slot) {
        slots[slot] = tile.elements<Format>(RT_SLOT + slot);
        first_random[slot] = tile.random_at(uint32_t(constants.random_key), RT_SLOT + slot, 0);
    });
    Unsigned<Words> random = random_lanes();
    for (uint64_t pair = 0, size = tile.size; pair < size; pair += 2 * word_count) {
        Words codes[RT_SLOT_LIMIT][2], unused;
#pragma GCC unroll 2
        for (uint64_t half = 0; half < 2; half++, random += uint32_t(word_count * random_stride)) {
            const uint64_t at = pair + half * word_count;
            alignas(64) float numbers[RT_SLOT_LIMIT][word_count];
            float *const operands[] = {value + at, gradient + at, numbers[0], numbers[1],
                                       numbers[2]};
            if (half == 0 || register_bytes == 64)
                prefetch_far_after(value + at), prefetch_far_after(gradient + at);
            for_each_slot<Uses>([&](int slot) {
                if (half == 0)
                    prefetch_far_after(slots[slot] + at);
                const Words decoded = Format::decode(load_words(slots[slot] + at), Words{});
                memcpy(numbers[slot], &decoded, sizeof decoded);
            });
#pragma omp simd
            for (uint64_t i = 0; i < word_count; i++)
                apply_element<Formula, Uses>(k, operands, i);
            for_each_slot<Uses>([&](int slot) {
                codes[slot][half] =
                    Format::encode(words_at(numbers[slot]), random + first_random[slot], unused);
            });
        }
        for_each_slot<Uses>(
            [&](int slot) { store_words(slots[slot] + pair, codes[slot][0], codes[slot][1]); });
    }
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

template <class T> using VectorLoop = void (*)(const Constants<T> &, T *const *, uint64_t);

template <class Formula, class T> VectorLoop<T> loop_for(unsigned uses) {
    return with_uses<Formula>(uses, []<unsigned Uses> { return &vector_loop<Formula, Uses, T>; });
}

template <class T>
void apply_tile(VectorLoop<T> loop, const rt_constants &constants, const Tile &tile) {
    const Constants<T> k = constants_of<T>(constants, tile.span);
    const uint64_t stride = is_all_in<T>(tile.span) ? tile.size : part_size;
    Stage<T> stage;
    for (uint64_t offset = 0; offset < tile.size; offset += stride) {
        const Tile part = tile.part(offset, stride);
        stage.load(part, false);
        loop(k, stage.operands, part.size);
        stage.store(part, uint32_t(constants.random_key));
    }
}

template <class Formula> void apply_float_tile(const rt_constants &constants, Tile tile) {
    const rt_span &span = tile.span;
    const bool has_bfloat16_slots = span.formats[RT_VALUE] == RT_FLOAT32 &&
                                    span.formats[RT_GRADIENT] == RT_FLOAT32 &&
                                    span.formats[RT_SLOT] == RT_FORMAT_STOCHASTIC_BFLOAT16;
    const uint64_t whole = has_bfloat16_slots ? tile.size / RT_BLOCK_SIZE * RT_BLOCK_SIZE : 0;
    with_uses<Formula>(span.uses, [&]<unsigned Uses> {
        if constexpr (is_read(Uses, RT_GRADIENT) && is_read(Uses, RT_SLOT) &&
                      !(Uses & RT_ONLY_READS_LAST_SLOT))
            if (whole > 0) {
                bfloat16_slots_loop<Formula, Uses>(constants, tile.part(0, whole));
                tile.begin += whole, tile.size -= whole;
            }
        apply_tile(vector_loop<Formula, Uses, float>, constants, tile);
    });
}

rt_finding rehearse_tile(VectorLoop<double> loop, const rt_constants &constants, const Tile &tile) {
    const Constants<double> k = constants_of<double>(constants, tile.span);
    const unsigned uses = tile.span.uses;
    Stage<double> stage;
    double before[part_size] = {}, largest = 0;
    uint64_t misfit = RT_NO_MISFIT;
    for (uint64_t offset = 0; offset < tile.size; offset += part_size) {
        const Tile part = tile.part(offset, part_size);
        stage.load(part, true);
        if (is_read(uses, RT_VALUE))
            memcpy(before, stage.operands[RT_VALUE], part.size * sizeof(double));
        loop(k, stage.operands, part.size);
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
