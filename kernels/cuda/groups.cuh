// Four neighbouring elements of an operand in any format, as one thread holds them.
#pragma once

#include "kernels/cuda/block.cuh"

namespace {

constexpr int group_size = 4;
constexpr unsigned elements_per_round = rt_cuda_block_threads * group_size;

// Aligned so that it is read or written in one access, or two for float64.
template <class Element>
struct alignas(sizeof(Element) < 4 ? group_size * sizeof(Element) : 16) Group {
    Element of[group_size];
};

template <class Element> RT_INLINE bool holds_groups(const Element *array) {
    return uintptr_t(array) % alignof(Group<Element>) == 0;
}

// A thread's group in a tile, where that is known to be aligned and complete.
struct WholePlace {
    uint64_t offset;

    RT_INLINE WholePlace(uint64_t offset, uint64_t) : offset(offset) {}
    RT_INLINE bool is_inside() const { return true; }

    template <class Element> RT_INLINE Group<Element> read(const Element *array) const {
        return *reinterpret_cast<const Group<Element> *>(array + offset);
    }

    template <class Element>
    RT_INLINE void write(Element *array, const Group<Element> &group) const {
        *reinterpret_cast<Group<Element> *>(array + offset) = group;
    }
};

// A group that may be unaligned or incomplete. Elements past the end read as zeros.
struct AnyPlace {
    uint64_t offset, size;

    RT_INLINE bool is_inside() const { return offset < size; }

    template <class Element> RT_INLINE Group<Element> read(const Element *array) const {
        Group<Element> group = {};
        for (int i = 0; i < group_size; i++)
            if (offset + i < size)
                group.of[i] = array[offset + i];
        return group;
    }

    template <class Element>
    RT_INLINE void write(Element *array, const Group<Element> &group) const {
        for (int i = 0; i < group_size; i++)
            if (offset + i < size)
                array[offset + i] = group.of[i];
    }
};

template <class Format, class T, class Place>
RT_INLINE Group<T> load_group(const Tile &tile, int operand, Place place) {
    const auto group = place.read(tile.elements<Format>(operand));
    Group<typename Format::Extra> remainders = {};
    int32_t scale = 0;
    if constexpr (Format::extras == Extras::per_element)
        remainders = place.read(tile.extras<Format>(operand));
    if constexpr (Format::extras == Extras::per_block)
        if (place.is_inside())
            scale = tile.extras<Format>(operand)[place.offset / RT_BLOCK_SIZE];
    Group<T> numbers;
    for (int i = 0; i < group_size; i++)
        if constexpr (Format::is_coded)
            numbers.of[i] = same_bits<float>(
                Format::decode(int32_t(group.of[i]),
                               Format::extras == Extras::per_block ? scale : remainders.of[i]));
        else
            numbers.of[i] = T(group.of[i]);
    return numbers;
}

// All lanes of a warp must call this together.
template <class Format> RT_INLINE int32_t scale_of_block(const Group<int32_t> &numbers) {
    constexpr unsigned lanes = RT_BLOCK_SIZE / group_size;
    typename Format::template Range<int32_t> range;
    for (const int32_t number : numbers.of)
        range.take(number);
    range.largest =
        reduce_warp(range.largest, lanes, [](auto a, auto b) { return at_least(a, b); });
    range.below_smallest =
        reduce_warp(range.below_smallest, lanes, [](auto a, auto b) { return at_most(a, b); });
    return Format::scale_for(range);
}

template <class Format, class T, class Place>
RT_INLINE void store_group(const Tile &tile, int operand, Place place, const Group<T> &numbers,
                           uint32_t random_key) {
    Group<typename Format::Element> group;
    if constexpr (Format::is_coded) {
        Group<int32_t> bits;
        for (int i = 0; i < group_size; i++)
            bits.of[i] = same_bits<int32_t>(to_encodable<Format>(numbers.of[i]));
        int32_t extra = 0;
        if constexpr (Format::extras == Extras::per_block) {
            extra = scale_of_block<Format>(bits);
            if (place.is_inside() && place.offset % RT_BLOCK_SIZE == 0)
                tile.extras<Format>(operand)[place.offset / RT_BLOCK_SIZE] = int16_t(extra);
        }
        Group<typename Format::Extra> remainders;
        const uint32_t random = tile.random_at(random_key, operand, place.offset);
        for (int i = 0; i < group_size; i++) {
            group.of[i] = Format::encode(bits.of[i], random + i * random_stride, extra);
            remainders.of[i] = extra;
        }
        if constexpr (Format::extras == Extras::per_element)
            place.write(tile.extras<Format>(operand), remainders);
    } else {
        for (int i = 0; i < group_size; i++)
            group.of[i] = numbers.of[i];
    }
    place.write(tile.elements<Format>(operand), group);
}

} // namespace
