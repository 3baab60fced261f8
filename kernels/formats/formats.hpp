// How numbers are stored. A format is a decode before the formula and an encode after it, so there
// is still one loop. Besides its elements, a format may have an array of extras: one per element,
// or one per block. docs/memory.md gives the layouts, which checkpoints depend on.
#pragma once

#include "kernels/formats/halves.hpp"

namespace {

enum class Extras { none, per_element, per_block };

// float32 and float64, which need only a conversion.
template <class Stored> struct Plain {
    using Element = Stored;
    using Extra = int16_t;
    static RT_CONSTANT Extras extras = Extras::none;
    static RT_CONSTANT bool is_coded = false;
};

// The others map integers to and from the bits of a float32, through
//     I decode(I element, extra)
//     I encode(I number, Unsigned<I> random, extra)
// A 16-bit element is encoded with its sign extended.
// `extra` is an I per element, which encode sets, or the block's scale. `Largest` is the most that
// encode takes.
#define RT_CODED(ElementType, kind, ExtraType, Largest)                                            \
    using Element = ElementType;                                                                   \
    using Extra = ExtraType;                                                                       \
    static RT_CONSTANT Extras extras = Extras::kind;                                               \
    static RT_CONSTANT bool is_coded = true;                                                       \
    static RT_CONSTANT float largest = (Largest)

// Clamps a double to what the format can encode. A float needs no clamp: it comes from a proved
// step, which stays far below that.
template <class Format, class T> RT_INLINE float to_encodable(T x) {
    return sizeof(T) == 4 ? float(x)
                          : float(at_most(at_least(x, T(-Format::largest)), T(Format::largest)));
}

template <class Stored> struct Nearest {
    RT_CODED(uint16_t, none, int16_t, INFINITY);

    template <class I> static RT_INLINE I decode(I element, I) { return Stored::widen(element); }
    template <class I> static RT_INLINE I encode(I number, Unsigned<I>, RT_THREAD I &) {
        return Stored::round(number);
    }
};

// Rounds up at random, with the dropped bits as the probability. Rounding to nearest would freeze
// an average whose changes are smaller than half a step.
struct StochasticBFloat16 {
    RT_CODED(uint16_t, none, int16_t, 0x1.fep127f);

    template <class I> static RT_INLINE I decode(I element, I) { return BFloat16::widen(element); }
    template <class I> static RT_INLINE I encode(I number, Unsigned<I> random, RT_THREAD I &) {
        return I(Unsigned<I>(number) + (random >> 16)) >> 16;
    }
};

// Training follows a float32, which is stored as the nearest 16-bit value and a remainder: the
// signed difference of their codes. The remainder is less than half a step, so if the caller
// overwrites the value, the two still round to what the caller wrote.
template <class Stored, class Remainder> struct WithRemainder {
    RT_CODED(uint16_t, per_element, Remainder, INFINITY);
    using Codes = typename Stored::Codes;
    static RT_CONSTANT int dropped_bits = 16 - 8 * sizeof(Remainder);

    template <class I> static RT_INLINE I decode(I element, I remainder) {
        const I word = Stored::word_of(element), code = word & magnitude_mask;
        const I difference = code < Codes::infinity ? remainder << dropped_bits : I{};
        return Codes::decode(at_least(code + difference, I{})) | (word & sign_bit);
    }

    // Rounds at random the low bits that an 8-bit remainder cannot hold.
    template <class I> static RT_INLINE I dither(I code, Unsigned<I> random) {
        return dropped_bits > 0 ? I(Unsigned<I>(code) + (random >> (32 - dropped_bits) % 32))
                                : code;
    }

    template <class I>
    static RT_INLINE I encode(I number, Unsigned<I> random, RT_THREAD I &remainder) {
        const I magnitude = number & magnitude_mask;
        I code = dither(Codes::encode(magnitude), random);
        code = magnitude < infinity_bits ? at_most(code, all<I>(Codes::infinity - 0x8001)) : code;
        remainder = Stored::word_of(code) >> (16 + dropped_bits);
        return Stored::truncate(code + 0x8000, number);
    }
};

// 8-bit state. The elements of a block share a grid of numbers, and each byte is an index into it.
// A grid is the floats with 2 to 5 bits of fraction, downwards from the block's largest magnitude.
// A block takes the finest grid that reaches down to its smallest magnitude, so an outlier makes
// the grid coarser but does not wipe out small elements. The grids nest, so a block can change its
// grid without rounding its elements again. A scale is the index of the grid's origin, and then two
// bits that choose the grid.
template <class Byte> struct Blocks {
    RT_CODED(Byte, per_block, int16_t, 0x1.cp127f);
    static RT_CONSTANT bool is_signed = Byte(-1) < 0;
    static RT_CONSTANT int32_t levels = is_signed ? 127 : 255, finest = 18, coarsest = 21;

    static RT_INLINE int32_t shift_of(int32_t scale) { return finest + (scale & 3); }
    static RT_INLINE int32_t origin_of(int32_t scale) { return uint16_t(scale) >> 2; }

    template <class I> struct Range {
        I largest = {};
        Unsigned<I> below_smallest = Unsigned<I>{} - 1; // zeros wrap round, and are passed over

        RT_INLINE void take(I number) {
            const I magnitude = number & magnitude_mask;
            largest = at_least(largest, magnitude);
            below_smallest = at_most(below_smallest, Unsigned<I>(magnitude) - 1);
        }
    };

    template <class I> static RT_INLINE I scale_for(Range<I> range) {
        const I below_largest = range.largest - 1;
        const I smallest = I(range.below_smallest + 1);
        I shift = all<I>(finest);
        for (int32_t grid = finest; grid < coarsest; grid++)
            shift = (below_largest >> grid) - (smallest >> grid) < levels - 1 ? shift : shift + 1;
        return at_least((below_largest >> shift) + 1 - levels, I{}) << 2 | (shift - finest);
    }

    // At least any magnitude in the block; infinite for a scale that no block has.
    static RT_INLINE float bound(int32_t scale) {
        const int32_t shift = shift_of(scale);
        return same_bits<float>(at_most(origin_of(scale) + levels, infinity_bits >> shift)
                                << shift);
    }

    // A number on a grid has a low half of 0. So `decode` and `truncate` also work on high halves,
    // in lanes of 16 bits.
    template <class I> static RT_INLINE I decode(I element, int32_t scale) {
        const I level = !is_signed ? element : element < 0 ? -element : element;
        const Unsigned<I> index = Unsigned<I>(level + all<I>(origin_of(scale)));
        const I magnitude = zero_with(I(index << (shift_of(scale) - bits_missing<I>())), level);
        return is_signed ? magnitude | (element & all<I>(sign_bit >> bits_missing<I>()))
                         : magnitude;
    }

    template <class I> static RT_INLINE I encode(I number, Unsigned<I> random, int32_t scale) {
        return truncate(dither(number, random, scale), number, scale);
    }

    // Adds a random fraction of the grid's step to the magnitude.
    template <class I> static RT_INLINE I dither(I number, Unsigned<I> random, int32_t scale) {
        return I(Unsigned<I>(number) + (random >> (32 - shift_of(scale))));
    }

    // A second moment that lies below the grid rounds up, so that no update grows. Other slots
    // become 0 there. Of `number`, it only matters whether it is above 0.
    template <class I> static RT_INLINE I truncate(I dithered, I number, int32_t scale) {
        const I magnitude = dithered & all<I>(magnitude_mask >> bits_missing<I>());
        const I level = excess_over(I(magnitude >> (shift_of(scale) - bits_missing<I>())),
                                    all<I>(origin_of(scale)));
        return is_signed ? with_sign_of(level, dithered)
                         : at_least(level, at_most(number, all<I>(1)));
    }
};

// Encoders round by the top bits of these. The key is drawn afresh for each step, so what one
// element sees is uniform and independent from step to step; across elements, multiples of the
// golden ratio spread the errors more evenly than a hash would, for one addition each.
RT_CONSTANT uint32_t random_stride = 0x9e3779b1;

RT_INLINE uint32_t random_bits(uint32_t key, int operand, uint32_t element) {
    return key * (0xc2b2ae35U + 0x3c6ef372U * uint32_t(operand)) + element * random_stride;
}

// X(name, type) for every format but float64.
#define RT_FOR_EACH_NARROW_FORMAT(X)                                                               \
    X(RT_FLOAT32, Plain<float>)                                                                    \
    X(RT_BFLOAT16, Nearest<BFloat16>)                                                              \
    X(RT_FLOAT16, Nearest<Float16>)                                                                \
    X(RT_FORMAT_BFLOAT16_AND_INT16, WithRemainder<BFloat16, int16_t>)                              \
    X(RT_FORMAT_BFLOAT16_AND_INT8, WithRemainder<BFloat16, int8_t>)                                \
    X(RT_FORMAT_FLOAT16_AND_INT16, WithRemainder<Float16, int16_t>)                                \
    X(RT_FORMAT_FLOAT16_AND_INT8, WithRemainder<Float16, int8_t>)                                  \
    X(RT_FORMAT_STOCHASTIC_BFLOAT16, StochasticBFloat16)                                           \
    X(RT_INT8, Blocks<int8_t>)                                                                     \
    X(RT_UINT8, Blocks<uint8_t>)

} // namespace
