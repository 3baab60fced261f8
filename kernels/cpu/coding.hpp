// Decodes and encodes one operand of a part of a tile, to and from a buffer of numbers.
#pragma once

#include "kernels/cpu/pair_formats.hpp"
#include "kernels/tiles.hpp"

namespace {

// Shorter parts spend their time starting loops, and longer ones outgrow the first-level cache.
constexpr uint64_t block_size = RT_BLOCK_SIZE, part_size = 8 * block_size;
// Without AVX-512, arithmetic limits the speed, and float32 parts of twice that size are 5% faster.
template <class T>
constexpr uint64_t longest_part = sizeof(T) == 4 && register_bytes < 64 ? 2 * part_size : part_size;

template <class To, class From> RT_INLINE void convert(To *to, const From *from, uint64_t size) {
#pragma omp simd
    for (uint64_t i = 0; i < size; i++)
        to[i] = To(from[i]);
}

// The arrays of a coded operand, from the start of a block.
template <class Format> struct Coded {
    using Element = typename Format::Element;
    using Extra = typename Format::Extra;
    static constexpr bool has_blocks = Format::extras == Extras::per_block;
    static constexpr bool has_remainders = Format::extras == Extras::per_element;

    Element *elements;
    Extra *extras;

    static RT_INLINE Coded of(const Tile &part, int operand) {
        return {part.elements<Format>(operand), part.extras<Format>(operand)};
    }

    RT_INLINE int32_t scale_at(uint64_t at) const {
        return has_blocks ? extras[at / block_size] : 0;
    }
};

// `size` is a whole number of blocks, here and in the next function.
template <Order order, class Format>
__attribute__((noinline)) void decode_blocks(Coded<Format> from, float *to, uint64_t size) {
    with_quickest_way<Format>([=](auto &way) __attribute__((always_inline)) {
        for (uint64_t block = 0; block < size; block += block_size) {
            const int32_t scale = from.scale_at(block);
#pragma GCC unroll 4
            for (uint64_t i = 0; i < block_size; i += pair_size) {
                Codes codes = {load_shorts<order>(from.elements + block + i), Shorts{}};
                if constexpr (Coded<Format>::has_remainders)
                    codes.remainders = load_shorts<order>(from.extras + block + i);
                store_pair(to + block + i, way.decode(codes, scale));
            }
        }
    });
}

template <Order order, class Format>
__attribute__((noinline)) void encode_blocks(Coded<Format> to, const float *from, uint64_t size,
                                             uint32_t first_random) {
    with_quickest_way<Format>([=](auto &way) __attribute__((always_inline)) {
        RandomPair random = RandomPair::from<order>(first_random);
        for (uint64_t block = 0; block < size; block += block_size) {
            const int32_t scale = to.scale_at(block);
#pragma GCC unroll 1
            for (uint64_t i = 0; i < block_size; i += 2 * pair_size) {
                const uint64_t at = block + i;
                const Codes first = way.encode(load_pair(from + at), random, scale);
                random.advance();
                const Codes second = way.encode(load_pair(from + at + pair_size), random, scale);
                random.advance();
                store_shorts<order>(to.elements + at, first.elements, second.elements);
                if constexpr (Coded<Format>::has_remainders)
                    store_shorts<order>(to.extras + at, first.remainders, second.remainders);
            }
        }
    });
}

RT_INLINE uint64_t in_whole_blocks(uint64_t size) { return size / block_size * block_size; }

// Encoding reads whole blocks, so a buffer must end in zeros. One that was decoded already does.
template <class T> RT_INLINE void pad_last_block(T *numbers, uint64_t size) {
    if (size % block_size != 0)
        memset(numbers + size, 0, (block_size - size % block_size) * sizeof *numbers);
}

// Codes a part's incomplete last block, through a copy that is padded with zeros.
template <class Format> class LastBlock {
    typename Format::Element elements[block_size] = {};
    typename Format::Extra remainders[block_size] = {};
    const Tile rest;
    const Coded<Format> real;

    RT_INLINE LastBlock(const Tile &part, int operand)
        : rest(part.part(in_whole_blocks(part.size), block_size)),
          real(Coded<Format>::of(rest, operand)) {}

    RT_INLINE Coded<Format> padded() {
        return {elements, Coded<Format>::has_remainders ? remainders : real.extras};
    }

    RT_INLINE void copy(Coded<Format> to, Coded<Format> from) const {
        memcpy(to.elements, from.elements, rest.size * sizeof *elements);
        if constexpr (Coded<Format>::has_remainders)
            memcpy(to.extras, from.extras, rest.size * sizeof *remainders);
    }

  public:
    static __attribute__((noinline)) void decode(const Tile &part, int operand, float *to) {
        LastBlock last(part, operand);
        last.copy(last.padded(), last.real);
        decode_blocks<Order::memory>(last.padded(), to + in_whole_blocks(part.size), block_size);
    }

    static __attribute__((noinline)) void encode(const Tile &part, int operand, float *from,
                                                 uint32_t random_key) {
        LastBlock last(part, operand);
        encode_blocks<Order::memory>(last.padded(), from + in_whole_blocks(part.size), block_size,
                                     last.rest.random_at(random_key, operand, 0));
        last.copy(last.real, last.padded());
    }
};

// `order` applies only to whole blocks decoded to float32. Other elements keep their stored order.
template <class Format, class T, Order order = Order::memory>
__attribute__((noinline)) void decode_part(const Tile &part, int operand, T *to) {
    if constexpr (!Format::is_coded) {
        convert(to, part.elements<Format>(operand), part.size);
    } else if constexpr (sizeof(T) == 8) {
        float numbers[part_size];
        decode_part<Format>(part, operand, numbers);
        convert(to, numbers, part.size);
    } else {
        if (part.size % block_size != 0)
            LastBlock<Format>::decode(part, operand, to);
        decode_blocks<order>(Coded<Format>::of(part, operand), to, in_whole_blocks(part.size));
    }
}

// Sets the scales of an 8-bit operand, for as many blocks at once as a register has lanes.
template <class Format>
__attribute__((noinline)) void choose_scales(const Tile &part, int operand, const float *numbers) {
    using Range = typename Format::template Range<Words>;
    constexpr uint64_t group = word_count < 8 ? word_count : 8;
    const uint64_t count = (part.size + block_size - 1) / block_size;
    for (uint64_t first = 0; first < count; first += group) {
        Words largest[group];
        Unsigned<Words> below_smallest[group];
        for (uint64_t block = 0; block < group; block++) {
            Range range;
            for (uint64_t i = 0; first + block < count && i < block_size; i += pair_size) {
                const Pair pair = load_pair(numbers + (first + block) * block_size + i);
                range.take(pair.first), range.take(pair.second);
            }
            largest[block] = range.largest, below_smallest[block] = range.below_smallest;
        }
        const Shorts words = Shorts(Format::scale_for(
            Range{reduce<group>(largest, [](auto a, auto b) { return at_least(a, b); }),
                  reduce<group>(below_smallest, [](auto a, auto b) { return at_most(a, b); })}));
        const Shorts scales = shuffle<even>(words, words);
        int16_t *const to = part.extras<Format>(operand) + first;
        if (first + group <= count) // a constant size makes it one instruction
            memcpy(to, &scales, group * sizeof *to);
        else
            memcpy(to, &scales, (count - first) * sizeof *to);
    }
}

// From float32, an 8-bit operand takes the scales that `choose_scales` has set.
template <class Format, class T, Order order = Order::memory>
__attribute__((noinline)) void encode_part(const Tile &part, int operand, T *from,
                                           uint32_t random_key) {
    if constexpr (!Format::is_coded) {
        convert(part.elements<Format>(operand), from, part.size);
    } else if constexpr (sizeof(T) == 8) {
        float numbers[part_size];
        for (uint64_t i = 0; i < part.size; i++)
            numbers[i] = to_encodable<Format>(from[i]);
        pad_last_block(numbers, part.size);
        if constexpr (Coded<Format>::has_blocks)
            choose_scales<Format>(part, operand, numbers);
        encode_part<Format>(part, operand, numbers, random_key);
    } else {
        if (part.size % block_size != 0)
            LastBlock<Format>::encode(part, operand, from, random_key);
        encode_blocks<order>(Coded<Format>::of(part, operand), from, in_whole_blocks(part.size),
                             part.random_at(random_key, operand, 0));
    }
}

} // namespace
