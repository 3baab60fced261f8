// Decodes and encodes one operand of a part of a tile, to and from a buffer of `part_size` numbers.
#pragma once

#include "kernels/cpu/prefetch.hpp"
#include "kernels/cpu/registers.hpp"
#include "kernels/tiles.hpp"

namespace {

constexpr uint64_t blocks_per_part = 4, part_size = blocks_per_part * RT_BLOCK_SIZE;

template <class Element> RT_INLINE void prefetch_next_part(const Element *elements) {
    for (uint64_t byte = 0; byte < part_size * sizeof(Element); byte += 64)
        prefetch(elements, part_size * sizeof(Element) + byte);
}

template <class To, class From> RT_INLINE void convert(To *to, const From *from, uint64_t size) {
#pragma omp simd
    for (uint64_t i = 0; i < size; i++)
        to[i] = To(from[i]);
}

RT_INLINE Words words_at(const float *numbers) {
    Words words;
    memcpy(&words, numbers, sizeof words);
    return words;
}

// What the random bits of neighbouring elements add to those of the first.
RT_INLINE Unsigned<Words> random_lanes() {
    Unsigned<Words> random = {};
    for (uint32_t lane = 0; lane < word_count; lane++)
        random[lane] = lane * random_stride;
    return random;
}

// A whole part of a coded format. The last one of a tile is padded with zeros, in a copy.
template <class Format> struct WholePart {
    using Element = typename Format::Element;
    using Extra = typename Format::Extra;
    static constexpr bool has_blocks = Format::extras == Extras::per_block;
    static constexpr bool has_remainders = Format::extras == Extras::per_element;

    Element *elements;
    Extra *extras;

    RT_INLINE void decode(float *to) const {
        for (uint64_t block = 0; block < part_size; block += RT_BLOCK_SIZE) {
            const int32_t scale = has_blocks ? extras[block / RT_BLOCK_SIZE] : 0;
            for (uint64_t i = block; i < block + RT_BLOCK_SIZE; i += word_count) {
                Words number = load_words(elements + i);
                if constexpr (has_blocks)
                    number = Format::decode(number, scale);
                else
                    number =
                        Format::decode(number, has_remainders ? load_words(extras + i) : Words{});
                memcpy(to + i, &number, sizeof number);
            }
        }
    }

    RT_INLINE void encode(const float *from, uint32_t first_random) const {
        if constexpr (has_blocks)
            choose_scales(from);
        Unsigned<Words> random = random_lanes() + first_random;
        for (uint64_t block = 0; block < part_size; block += RT_BLOCK_SIZE) {
            const int32_t scale = has_blocks ? extras[block / RT_BLOCK_SIZE] : 0;
            for (uint64_t i = block; i < block + RT_BLOCK_SIZE; i += 4 * word_count) {
                Words codes[4], remainders[4];
                for (uint64_t j = 0; j < 4; j++, random += uint32_t(word_count * random_stride)) {
                    const Words number = words_at(from + i + j * word_count);
                    if constexpr (has_blocks)
                        codes[j] = Format::encode(number, random, scale);
                    else
                        codes[j] = Format::encode(number, random, remainders[j]);
                }
                store_words(elements + i, codes);
                if constexpr (has_remainders)
                    store_words(extras + i, remainders);
            }
        }
    }

  private:
    RT_INLINE void choose_scales(const float *from) const {
        static_assert(blocks_per_part == 4);
        using Range = typename Format::template Range<Words>;
        Words largest[4];
        Unsigned<Words> below_smallest[4];
        for (uint64_t block = 0; block < 4; block++) {
            Range range;
            for (uint64_t i = 0; i < RT_BLOCK_SIZE; i += word_count)
                range.take(words_at(from + block * RT_BLOCK_SIZE + i));
            largest[block] = range.largest, below_smallest[block] = range.below_smallest;
        }
        const Words scales = Format::scale_for(
            Range{reduce(largest, [](auto a, auto b) { return at_least(a, b); }),
                  reduce(below_smallest, [](auto a, auto b) { return at_most(a, b); })});
        for (uint64_t block = 0; block < 4; block++)
            extras[block] = Extra(scales[block]);
    }
};

// Calls `code` on a full-size part. A shorter one goes through a padded copy, which is copied back
// if `writes`.
template <class Format, class Code>
RT_INLINE void with_whole(const Tile &part, int operand, bool writes, Code code) {
    using Whole = WholePart<Format>;
    const Whole real = {part.elements<Format>(operand), part.extras<Format>(operand)};
    typename Format::Element elements[part_size];
    typename Format::Extra extras[part_size];
    const bool is_padded = part.size < part_size;
    const auto copy = [&](Whole to, Whole from) {
        const uint64_t blocks = (part.size + RT_BLOCK_SIZE - 1) / RT_BLOCK_SIZE;
        memcpy(to.elements, from.elements, part.size * sizeof *elements);
        if constexpr (Format::extras != Extras::none)
            memcpy(to.extras, from.extras,
                   (Whole::has_blocks ? blocks : part.size) * sizeof *extras);
    };
    if (is_padded && !writes) {
        memset(elements, 0, sizeof elements);
        memset(extras, 0, sizeof extras);
        copy({elements, extras}, real);
    }
    code(is_padded ? Whole{elements, extras} : real);
    if (is_padded && writes)
        copy(real, {elements, extras});
}

template <class Format, class T>
__attribute__((noinline)) void decode_part(const Tile &part, int operand, T *to) {
    prefetch_next_part(part.elements<Format>(operand));
    if constexpr (Format::extras == Extras::per_element)
        prefetch_next_part(part.extras<Format>(operand));
    if constexpr (!Format::is_coded) {
        convert(to, part.elements<Format>(operand), part.size);
    } else if constexpr (sizeof(T) == 4) {
        with_whole<Format>(part, operand, false, [&](auto whole) { whole.decode(to); });
    } else {
        float numbers[part_size];
        decode_part<Format>(part, operand, numbers);
        convert(to, numbers, part.size);
    }
}

template <class Format, class T>
__attribute__((noinline)) void encode_part(const Tile &part, int operand, T *from,
                                           uint32_t random_key) {
    if constexpr (!Format::is_coded) {
        convert(part.elements<Format>(operand), from, part.size);
    } else if constexpr (sizeof(T) == 4) {
        if (part.size < part_size)
            memset(from + part.size, 0, (part_size - part.size) * sizeof(T));
        const uint32_t random = part.random_at(random_key, operand, 0);
        with_whole<Format>(part, operand, true, [&](auto whole) { whole.encode(from, random); });
    } else {
        float numbers[part_size];
        for (uint64_t i = 0; i < part.size; i++)
            numbers[i] = to_encodable<Format>(from[i]);
        encode_part<Format>(part, operand, numbers, random_key);
    }
}

} // namespace
