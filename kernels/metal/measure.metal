// The largest magnitude and the sum of squares of each RT_PARTIAL_SIZE elements. Metal has no
// double and may flush subnormals, so all of this is integer arithmetic on the elements' bits.
#include "kernels/formats/formats.hpp"
#include "kernels/metal/arguments.h"

namespace {

// An element's bits as a float32. For an int8 slot, those of the bound that a block's scale gives.
RT_INLINE int32_t bits_at(const device uint8_t *elements, uint32_t format, uint32_t index) {
    if (format == RT_FLOAT32)
        return reinterpret_cast<const device int32_t *>(elements)[index];
    const int32_t element = reinterpret_cast<const device uint16_t *>(elements)[index];
    switch (format) {
    case RT_BFLOAT16: return BFloat16::widen(element);
    case RT_FLOAT16: return Float16::widen(element);
    case RT_INT8: return same_bits<int32_t>(Blocks<int8_t>::bound(element));
    default: return same_bits<int32_t>(Blocks<uint8_t>::bound(element));
    }
}

// A magnitude is its significand, below 2^24, times 2^(exponent - 150).
RT_INLINE int32_t exponent_of(int32_t magnitude) { return at_least(magnitude >> 23, 1); }

RT_INLINE uint64_t squared_significand(int32_t magnitude) {
    const uint32_t significand = uint32_t(magnitude - ((exponent_of(magnitude) - 1) << 23));
    return uint64_t(significand) * significand;
}

// A sum of squares is kept relative to the largest magnitude so far. This converts it when that
// grows. What drops off is less than 2^-46 of the larger's square.
RT_INLINE uint64_t rescaled(uint64_t squares, int32_t from, int32_t to) {
    return squares >> at_most(2 * (exponent_of(to) - exponent_of(from)), 63);
}

} // namespace

kernel void measure(constant rt_metal_arguments &arguments [[buffer(0)]],
                    const device uint8_t *elements [[buffer(1)]],
                    device rt_metal_partial *partials [[buffer(2)]],
                    uint32_t group [[threadgroup_position_in_grid]],
                    uint32_t simd_group [[simdgroup_index_in_threadgroup]],
                    uint32_t lane [[thread_index_in_simdgroup]]) {
    const uint32_t partial = group * RT_SIMD_GROUPS + simd_group, size = arguments.size;
    const uint32_t begin = partial * RT_PARTIAL_SIZE, end = at_most(begin + RT_PARTIAL_SIZE, size);
    if (begin >= size)
        return;

    int32_t largest = 0;
    uint64_t squares = 0; // at the scale of `largest`
    for (uint32_t index = begin + lane; index < end; index += RT_SIMD_WIDTH) {
        const int32_t bits = bits_at(elements, arguments.formats[RT_VALUE], index);
        int32_t magnitude = bits & magnitude_mask;
        if (arguments.measurement == RT_MEASURE_NONNEGATIVE && bits < 0 && magnitude > 0)
            magnitude = magnitude_mask; // a NaN
        const int32_t before = largest;
        largest = at_least(largest, magnitude);
        if (arguments.measurement == RT_MEASURE_SQUARES)
            squares = rescaled(squares, before, largest) +
                      rescaled(squared_significand(magnitude), magnitude, largest);
    }

    // SIMD groups add at most 32 bits, which each half of the sum over the lanes just fits.
    static_assert(uint64_t(RT_PARTIAL_SIZE) << (48 - RT_PARTIAL_LOW_BITS) <= uint64_t(1) << 32, "");
    const int32_t overall = metal::simd_max(largest);
    squares = rescaled(squares, largest, overall);
    const uint32_t high = metal::simd_sum(uint32_t(squares >> RT_PARTIAL_LOW_BITS));
    const uint32_t low = metal::simd_sum(uint32_t(squares) % (1U << RT_PARTIAL_LOW_BITS));
    if (lane == 0) {
        partials[partial].largest = overall;
        partials[partial].exponent = 2 * (exponent_of(overall) - 150);
        partials[partial].high = high;
        partials[partial].low = low;
    }
}
