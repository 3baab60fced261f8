// Runs a formula in float32. A SIMD group takes one block, whose lanes agree on the scale of int8
// state. Every choice of format or formula goes the same way for a whole dispatch.
#include "kernels/average.hpp"
#include "kernels/formats/formats.hpp"
#include "kernels/formulas.hpp"
#include "kernels/metal/arguments.h"
#include "kernels/uses.h"

namespace {

enum { per_lane = int(RT_BLOCK_SIZE) / RT_SIMD_WIDTH };

// One lane's elements of every operand. Those past the end are zeros.
struct Lane {
    uint32_t block, first, size;
    float x[per_lane][RT_OPERAND_COUNT];
};

RT_INLINE uint32_t index_of(const thread Lane *lane, int i) {
    return lane->first + uint32_t(i) * RT_SIMD_WIDTH;
}

RT_INLINE bool holds(const thread Lane *lane, int i) { return index_of(lane, i) < lane->size; }

template <class T> RT_INLINE device T *typed(device uint8_t *array) {
    return reinterpret_cast<device T *>(array);
}

struct Load {
    thread Lane *lane;
    int operand;
    device uint8_t *elements, *extras;

    RT_INLINE float at(Plain<float>, uint32_t index) const { return typed<float>(elements)[index]; }

    template <class Format> RT_INLINE float at(Format, uint32_t index) const {
        const int32_t element = typed<typename Format::Element>(elements)[index];
        int32_t extra = 0;
        if (Format::extras == Extras::per_element)
            extra = typed<typename Format::Extra>(extras)[index];
        if (Format::extras == Extras::per_block)
            extra = typed<typename Format::Extra>(extras)[lane->block];
        return same_bits<float>(Format::decode(element, extra));
    }

    template <class Format> RT_INLINE void operator()(Format format) const {
        for (int i = 0; i < per_lane; i++)
            if (holds(lane, i))
                lane->x[i][operand] = at(format, index_of(lane, i));
    }
};

struct Store {
    const thread Lane *lane;
    int operand;
    device uint8_t *elements, *extras;
    uint32_t random_key, random_offset;

    RT_INLINE int32_t bits(int i) const { return same_bits<int32_t>(lane->x[i][operand]); }

    template <class Format> RT_INLINE int32_t store_scale(Format) const { return 0; }

    template <class Byte> RT_INLINE int32_t store_scale(Blocks<Byte>) const {
        typename Blocks<Byte>::template Range<int32_t> range;
        for (int i = 0; i < per_lane; i++)
            range.take(bits(i));
        range.largest = metal::simd_max(range.largest);
        range.below_smallest = metal::simd_min(range.below_smallest);
        const int32_t scale = Blocks<Byte>::scale_for(range);
        if (lane->first % RT_BLOCK_SIZE == 0)
            typed<int16_t>(extras)[lane->block] = int16_t(scale);
        return scale;
    }

    RT_INLINE void operator()(Plain<float>) const {
        for (int i = 0; i < per_lane; i++)
            if (holds(lane, i))
                typed<float>(elements)[index_of(lane, i)] = lane->x[i][operand];
    }

    template <class Format> RT_INLINE void operator()(Format format) const {
        using Element = typename Format::Element;
        using Extra = typename Format::Extra;
        int32_t extra = store_scale(format);
        for (int i = 0; i < per_lane && holds(lane, i); i++) {
            const uint32_t index = index_of(lane, i);
            const uint32_t random = random_bits(random_key, operand, random_offset + index);
            typed<Element>(elements)[index] = Element(Format::encode(bits(i), random, extra));
            if (Format::extras == Extras::per_element)
                typed<Extra>(extras)[index] = Extra(extra);
        }
    }
};

struct Compute {
    thread Lane *lane;
    const thread Constants<float> *k;
    unsigned uses;

    template <class Formula> RT_INLINE void operator()(Formula) const {
        for (int i = 0; i < per_lane; i++) {
            Formula::apply(*k, uses, lane->x[i]);
            lane->x[i][RT_GRADIENT] = 0;
        }
    }
};

template <class Visitor> RT_INLINE void with_narrow_format(uint32_t format, Visitor visit) {
    switch (format) {
#define RT_VISIT(name, ...)                                                                        \
    case name: return visit(__VA_ARGS__{});
        RT_FOR_EACH_NARROW_FORMAT(RT_VISIT)
#undef RT_VISIT
    default: return;
    }
}

} // namespace

kernel void apply(constant rt_metal_arguments &arguments [[buffer(0)]],
                  device uint8_t *value [[buffer(1)]], device uint8_t *gradient [[buffer(2)]],
                  device uint8_t *slot_0 [[buffer(3)]], device uint8_t *slot_1 [[buffer(4)]],
                  device uint8_t *slot_2 [[buffer(5)]], device uint8_t *remainders [[buffer(6)]],
                  device uint8_t *unused [[buffer(7)]], device uint8_t *scales_0 [[buffer(8)]],
                  device uint8_t *scales_1 [[buffer(9)]], device uint8_t *scales_2 [[buffer(10)]],
                  device float *average [[buffer(11)]],
                  uint32_t group [[threadgroup_position_in_grid]],
                  uint32_t simd_group [[simdgroup_index_in_threadgroup]],
                  uint32_t lane_index [[thread_index_in_simdgroup]]) {
    const uint32_t block = group * RT_SIMD_GROUPS + simd_group, uses = arguments.uses;
    if (block * RT_BLOCK_SIZE >= arguments.size)
        return;
    device uint8_t *elements[RT_OPERAND_COUNT] = {value, gradient, slot_0, slot_1, slot_2};
    device uint8_t *extras[RT_OPERAND_COUNT] = {remainders, unused, scales_0, scales_1, scales_2};
    Lane lane = {block, block * RT_BLOCK_SIZE + lane_index, arguments.size, {}};

#pragma clang loop unroll(full)
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (is_read(uses, operand))
            with_narrow_format(arguments.formats[operand],
                               Load{&lane, operand, elements[operand], extras[operand]});

    const Constants<float> k(arguments.constants, FLT_MIN);
    with_formula(arguments.formula, Compute{&lane, &k, uses});

#pragma clang loop unroll(full)
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (is_written(uses, operand))
            with_narrow_format(arguments.formats[operand],
                               Store{&lane, operand, elements[operand], extras[operand],
                                     arguments.random_key, arguments.random_offset});

    for (int i = 0; i < per_lane; i++)
        if (uses & RT_KEEPS_AVERAGE && holds(&lane, i)) {
            const uint32_t index = index_of(&lane, i);
            average[index] = advance_average(k.average_keep, k.average_gain, average[index],
                                             lane.x[i][RT_VALUE]);
        }
}
