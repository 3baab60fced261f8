// How numbers are stored. A format is a decode before the formula and an encode after it, so there
// is still one loop. Besides its elements, a format may have an array of extras: one per element,
// or one per block. docs/memory.md gives the layouts, which checkpoints depend on.
#pragma once

#include "kernels/halves.hpp"

namespace {

enum class Extras { none, per_element, per_block };

template <class Stored> struct Plain {
    using Element = Stored;
    using Extra = int16_t;
    static constexpr Extras extras = Extras::none;

    static RT_INLINE Element decode(Element element, Extra) { return element; }
    template <class T> static RT_INLINE Element encode(T x, uint32_t, Extra &) {
        return Element(x);
    }
};

// Rounding up at random, as often as the dropped bits say, leaves an average that moves slowly free
// to move. Only what was computed in double can be close enough to overflow to need saturating.
struct StochasticBFloat16 : Plain<BFloat16> {
    template <class T> static RT_INLINE Element encode(T x, uint32_t random, Extra &) {
        if constexpr (sizeof(T) == 8)
            x = at_most(at_least(x, -0x1.fep127), 0x1.fep127);
        return Element::from_bits((uint32_t(bits_of(float(x))) + (random >> 16)) >> 16);
    }
};

// A 16-bit value is the nearest to the float32 that training follows; the remainder is the signed
// difference of their codes. It is less than half a step, so it cannot undo an overwritten value.
template <class Stored, class Remainder> struct WithRemainder {
    using Element = Stored;
    using Extra = Remainder;
    using Codes = typename Stored::Codes;
    static constexpr Extras extras = Extras::per_element;
    static constexpr int dropped_bits = 16 - 8 * sizeof(Remainder);

    static RT_INLINE float decode(Element element, Extra remainder) {
        const int32_t code = element.code();
        const int32_t difference = code < Codes::infinity ? remainder * (1 << dropped_bits) : 0;
        return element.with_code(at_least(code + difference, 0));
    }

    template <class T> static RT_INLINE Element encode(T exact, uint32_t random, Extra &remainder) {
        const float x = float(exact);
        int32_t code = Codes::encode(magnitude_bits(x));
        if constexpr (dropped_bits > 0)
            code += int32_t(random >> (32 - dropped_bits));
        if (magnitude_bits(x) < float_infinity_bits)
            code = at_most(code, Codes::infinity - 0x8001);
        remainder = Extra(code >> dropped_bits);
        return Element::truncate(code + 0x8000, x);
    }
};

// A byte picks a float32 from a grid that its block shares: the floats with 2 to 5 bits of
// fraction, downwards from the block's largest magnitude. The finest grid that reaches the block's
// smallest is taken, so an outlier costs precision, not the small elements. The grids nest, so that
// a block can change its grid without rounding its elements again.
template <class Byte> struct Blocks {
    using Element = Byte;
    using Extra = int16_t; // the index of the grid's origin, and then two bits that choose the grid
    static constexpr Extras extras = Extras::per_block;
    static constexpr bool is_signed = Byte(-1) < 0;
    static constexpr int32_t levels = is_signed ? 127 : 255, finest = 18, coarsest = 21;

    static RT_INLINE int32_t shift_of(Extra scale) { return finest + (scale & 3); }
    static RT_INLINE int32_t origin_of(Extra scale) { return uint16_t(scale) >> 2; }

    // The minimum of these over a block passes over its zeros.
    static RT_INLINE int32_t below(int32_t magnitude) { return (magnitude - 1) & INT32_MAX; }

    static RT_INLINE Extra scale_for(int32_t largest, int32_t below_smallest) {
        largest = at_most(largest, float_infinity_bits - 1);
        const int32_t smallest = at_most(below_smallest, largest - 1) + 1;
        int32_t shift = finest;
        for (int32_t grid = finest; grid < coarsest; grid++)
            shift += ((largest - 1) >> grid) + 1 - (smallest >> grid) >= levels;
        const int32_t top =
            at_most(((largest - 1) >> shift) + 1, (float_infinity_bits >> shift) - 1);
        return Extra(at_least(top - levels, 0) << 2 | (shift - finest));
    }

    // At least any magnitude in the block; infinite for a scale that no block has.
    static RT_INLINE float bound(Extra scale) {
        const int32_t shift = shift_of(scale);
        return float_of(at_most(origin_of(scale) + levels, float_infinity_bits >> shift) << shift);
    }

    static RT_INLINE float decode(Element element, Extra scale) {
        const int32_t code = element, level = at_least(code, -code);
        const uint32_t magnitude = uint32_t(level + origin_of(scale)) << shift_of(scale);
        return float_of(level != 0 ? int32_t(magnitude) | (code & INT32_MIN) : 0);
    }

    // Below the grid, a second moment rounds up, so that no update grows; the others become 0.
    template <class T> static RT_INLINE Element encode(T exact, uint32_t random, Extra &scale) {
        const int32_t shift = shift_of(scale), magnitude = magnitude_bits(float(exact));
        const int32_t index = int32_t((uint32_t(magnitude) + (random >> (32 - shift))) >> shift);
        const int32_t least = is_signed ? 0 : at_most(magnitude, 1);
        const int32_t level = at_most(at_least(index - origin_of(scale), least), levels);
        return Element(is_signed && bits_of(float(exact)) < 0 ? -level : level);
    }
};

// Encoders round by the top bits of these. The key is drawn afresh for each step, so what one
// element sees is uniform and independent from step to step; across elements, multiples of the
// golden ratio spread the errors more evenly than a hash would, for one addition each.
struct RandomBits {
    static constexpr uint32_t stride = 0x9e3779b1;
    uint32_t first;

    RT_INLINE RandomBits(uint32_t key, int operand, uint32_t element)
        : first(key * (0xc2b2ae35U + 0x3c6ef372U * uint32_t(operand)) + element * stride) {}

    RT_INLINE uint32_t next() { return (first += stride) - stride; }
};

// The families of formats that an operand can be in, so that no others are compiled for it.
enum { with_halves = 1, with_remainders = 2, with_compact = 4, with_all = 7 };

template <unsigned Families, class Visitor>
RT_INLINE void with_format(rt_format format, Visitor visit) {
    if (format == RT_FLOAT32)
        return visit(Plain<float>{});
    if constexpr (Families & with_halves) {
        if (format == RT_BFLOAT16)
            return visit(Plain<BFloat16>{});
        if (format == RT_FLOAT16)
            return visit(Plain<Float16>{});
    }
    if constexpr (Families & with_remainders) {
        if (format == RT_FORMAT_BFLOAT16_AND_INT16)
            return visit(WithRemainder<BFloat16, int16_t>{});
        if (format == RT_FORMAT_BFLOAT16_AND_INT8)
            return visit(WithRemainder<BFloat16, int8_t>{});
        if (format == RT_FORMAT_FLOAT16_AND_INT16)
            return visit(WithRemainder<Float16, int16_t>{});
        if (format == RT_FORMAT_FLOAT16_AND_INT8)
            return visit(WithRemainder<Float16, int8_t>{});
    }
    if constexpr (Families & with_compact) {
        if (format == RT_FORMAT_STOCHASTIC_BFLOAT16)
            return visit(StochasticBFloat16{});
        if (format == RT_INT8)
            return visit(Blocks<int8_t>{});
        if (format == RT_UINT8)
            return visit(Blocks<uint8_t>{});
    }
    visit(Plain<double>{});
}

} // namespace
