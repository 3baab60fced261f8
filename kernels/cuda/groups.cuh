// Four neighbouring elements of an operand in any format, as one thread holds them. Fetching is
// apart from decoding, so that all of a thread's loads are in flight before the first is needed.
#pragma once

#include "kernels/cuda/block.cuh"

namespace {

constexpr int group_size = 4;
template <class Element> using Group = Pack<Element, group_size>;

// Where a thread's group lies in its tile. Elements past `count` read as zeros.
struct Place {
    uint64_t offset;
    int count;

    RT_INLINE Place(uint64_t offset, uint64_t size)
        : offset(offset),
          count(offset < size ? int(at_most(size - offset, uint64_t(group_size))) : 0) {}

    template <class Element> RT_INLINE bool is_whole(const Element *array) const {
        return count == group_size && uintptr_t(array) % alignof(Group<Element>) == 0;
    }

    template <class Element> RT_INLINE Group<Element> read(const Element *array) const {
        if (is_whole(array))
            return *reinterpret_cast<const Group<Element> *>(array + offset);
        Group<Element> group = {};
        for (int i = 0; i < group_size; i++)
            if (i < count)
                group.of[i] = array[offset + i];
        return group;
    }

    template <class Element>
    RT_INLINE void write(Element *array, const Group<Element> &group) const {
        if (is_whole(array))
            *reinterpret_cast<Group<Element> *>(array + offset) = group;
        else
            for (int i = 0; i < group_size; i++)
                if (i < count)
                    array[offset + i] = group.of[i];
    }
};

template <class T> struct Fetched {
    uint32_t elements[group_size * sizeof(T) / 4], extras[2];

    template <class Format> RT_INLINE void fetch(const Tile &tile, int operand, Place place) {
        const auto group = place.read(tile.elements<Format>(operand));
        if constexpr (sizeof group <= sizeof elements) {
            memcpy(elements, &group, sizeof group);
        } else {
            const Group<T> narrowed = {
                {T(group.of[0]), T(group.of[1]), T(group.of[2]), T(group.of[3])}};
            memcpy(elements, &narrowed, sizeof narrowed);
        }
        if constexpr (Format::extras == Extras::per_element) {
            const auto remainders = place.read(tile.extras<Format>(operand));
            memcpy(extras, &remainders, sizeof remainders);
        } else if constexpr (Format::extras == Extras::per_block) {
            extras[0] =
                place.count ? tile.extras<Format>(operand)[place.offset / RT_BLOCK_SIZE] : 0;
        }
    }

    template <class Format> RT_INLINE Group<T> decode() const {
        Group<T> numbers;
        if constexpr (sizeof(typename Format::Element) > sizeof(T)) {
            memcpy(&numbers, elements, sizeof numbers);
        } else {
            Group<typename Format::Element> group;
            Group<typename Format::Extra> own = {};
            memcpy(&group, elements, sizeof group);
            if (Format::extras == Extras::per_element)
                memcpy(&own, extras, sizeof own);
            for (int i = 0; i < group_size; i++) {
                const int32_t extra = Format::extras == Extras::per_block ? extras[0] : own.of[i];
                if constexpr (Format::is_coded)
                    numbers.of[i] = same_bits<float>(Format::decode(int32_t(group.of[i]), extra));
                else
                    numbers.of[i] = group.of[i];
            }
        }
        return numbers;
    }
};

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

template <class Format, class T>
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
            if (place.count > 0 && place.offset % RT_BLOCK_SIZE == 0)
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
