// Operands that are not stored in the type that a loop computes in pass through buffers on the
// stack, a stretch of a tile at a time.
#pragma once

#include "kernels/cpu/prefetch.hpp"
#include "kernels/tiles.hpp"

namespace {

constexpr uint64_t stretch_size = 4 * RT_BLOCK_SIZE;

template <class Element> RT_INLINE void prefetch_next_stretch(const Element *elements) {
    for (uint64_t byte = 0; byte < stretch_size * sizeof(Element); byte += 64)
        prefetch(elements, stretch_size * sizeof(Element) + byte);
}

// Calls `run` on each block's range. The usual count is a constant, for the compiler to unroll by.
template <class Run> RT_INLINE void for_each_block(uint64_t size, Run run) {
    uint64_t begin = 0;
    for (; begin + RT_BLOCK_SIZE <= size; begin += RT_BLOCK_SIZE)
        run(begin, uint64_t(RT_BLOCK_SIZE));
    if (begin < size)
        run(begin, size - begin);
}

template <class Format, class T>
__attribute__((noinline, flatten)) void decode_stretch(const Tile &stretch, int operand,
                                                       T *__restrict to) {
    const auto *__restrict elements = stretch.elements<Format>(operand);
    const auto *__restrict extras = stretch.extras<Format>(operand);
    prefetch_next_stretch(elements);
    if constexpr (Format::extras == Extras::per_element)
        prefetch_next_stretch(extras);
    for_each_block(stretch.size, [&](uint64_t begin, uint64_t count) {
        const auto scale = Format::extras == Extras::per_block ? extras[begin / RT_BLOCK_SIZE] : 0;
#pragma omp simd
        for (uint64_t i = begin; i < begin + count; i++)
            to[i] = T(Format::decode(elements[i],
                                     Format::extras == Extras::per_element ? extras[i] : scale));
    });
}

template <class Format, class T> RT_INLINE auto scale_of_block(const T *block, uint64_t count) {
    int32_t largest = 0, below_smallest = INT32_MAX;
    for (uint64_t i = 0; i < count; i++) {
        const int32_t magnitude = magnitude_bits(float(block[i]));
        largest = at_least(largest, magnitude);
        below_smallest = at_most(below_smallest, Format::below(magnitude));
    }
    return Format::scale_for(largest, below_smallest);
}

template <class Format, class T>
__attribute__((noinline, flatten)) void
encode_stretch(const Tile &stretch, int operand, const T *__restrict from, uint32_t random_key) {
    auto *__restrict elements = stretch.elements<Format>(operand);
    auto *__restrict extras = stretch.extras<Format>(operand);
    if constexpr (Format::extras == Extras::per_block)
        for_each_block(stretch.size, [&](uint64_t begin, uint64_t count) {
            extras[begin / RT_BLOCK_SIZE] = scale_of_block<Format>(from + begin, count);
        });
    for_each_block(stretch.size, [&](uint64_t begin, uint64_t count) {
        typename Format::Extra scale = 0;
        if constexpr (Format::extras == Extras::per_block)
            scale = extras[begin / RT_BLOCK_SIZE];
        RandomBits random = stretch.random_bits(random_key, operand, begin);
        for (uint64_t i = begin; i < begin + count; i++)
            elements[i] = Format::encode(from[i], random.next(),
                                         Format::extras == Extras::per_element ? extras[i] : scale);
    });
}

template <class T> class Stage {
    alignas(64) T buffers[RT_OPERAND_COUNT][stretch_size];

    bool is_buffered(int operand) const { return operands[operand] == buffers[operand]; }

  public:
    T *operands[RT_OPERAND_COUNT];

    // With `buffer_all`, the loop's results stay out of memory until `store`.
    void load(const Tile &stretch, bool buffer_all) {
        const rt_span &span = stretch.span;
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
            if (!is_used(span.uses, operand))
                operands[operand] = nullptr;
            else if (!buffer_all && span.formats[operand] == dtype_of<T>)
                operands[operand] = stretch.elements<Plain<T>>(operand);
            else
                operands[operand] = buffers[operand];
            if (is_read(span.uses, operand) && is_buffered(operand))
                with_format<with_all>(span.formats[operand], [&](auto format) {
                    decode_stretch<decltype(format)>(stretch, operand, buffers[operand]);
                });
        }
    }

    void store(const Tile &stretch, uint32_t random_key) {
        const rt_span &span = stretch.span;
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_buffered(operand) && is_written(span.uses, operand))
                with_format<with_all>(span.formats[operand], [&](auto format) {
                    encode_stretch<decltype(format)>(stretch, operand, buffers[operand],
                                                     random_key);
                });
    }
};

} // namespace
