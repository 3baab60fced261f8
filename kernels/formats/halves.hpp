// The 16-bit floats. Both convert through a code: the magnitude's own 15 bits, followed by 16 more
// bits of fraction. Rounding a code, or keeping its low half as a remainder, is then the same
// integer arithmetic for both, and none of it depends on the floating-point mode.
//
// A float32 travels as its bits, in an `I` that is int32_t, or on a CPU a vector of them.
#pragma once

#include "kernels/scalar.hpp"

namespace {

RT_CONSTANT int32_t infinity_bits = 0x7f800000, magnitude_mask = 0x7fffffff, sign_bit = ~0x7fffffff;

// The types that go with an I.
template <class I> struct Kin {
    using Lane = int32_t;
    using Unsigned = uint32_t;
    using Float = float;
    template <class To, class From> static RT_INLINE To convert(From x) { return To(x); }
};
template <class I> using Unsigned = typename Kin<I>::Unsigned;

template <class I> RT_INLINE I all(int32_t x) { return I{} + typename Kin<I>::Lane(x); }

// An I with lanes of 16 bits holds only the high halves of float32s.
template <class I> RT_INLINE constexpr int32_t bits_missing() {
    return 32 - 8 * int32_t(sizeof(typename Kin<I>::Lane));
}

// A CPU may have one instruction for each of these, which compilers do not find. `x` and `amount`
// are not negative.
template <class I> RT_INLINE I excess_over(I x, I amount) { return at_least(I(x - amount), I{}); }
template <class I> RT_INLINE I zero_with(I value, I x) { return x == 0 ? I{} : value; }
// Where `other` is 0, `x` has to be.
template <class I> RT_INLINE I with_sign_of(I x, I other) { return other < 0 ? -x : x; }

struct BrainCodes {
    static RT_CONSTANT int32_t infinity = infinity_bits;

    template <class I> static RT_INLINE I encode(I magnitude) {
        return at_most(magnitude, all<I>(0x7fc00000));
    }

    template <class I> static RT_INLINE I decode(I code) { return code; }
};

struct IeeeCodes {
    static RT_CONSTANT int32_t infinity = 0x7c000000, least_normal = 1 << 26, rebias = 112 << 23;

    template <class I> static RT_INLINE I encode(I magnitude) {
        const I boundary = all<I>(rebias + (least_normal >> 3));
        const auto below = same_bits<typename Kin<I>::Float>(at_most(magnitude, boundary));
        const I above = at_most(at_least(magnitude, boundary) - boundary, all<I>(30 << 23));
        const I code = Kin<I>::template convert<I>(below * 0x1p40f) + (above << 3);
        return magnitude > infinity_bits ? all<I>(0x7e000000) : code;
    }

    template <class I> static RT_INLINE I decode(I code) {
        const auto subnormal = Kin<I>::template convert<typename Kin<I>::Float>(code) * 0x1p-40f;
        const I normal = (code >> 3) + (code >= infinity ? all<I>(2 * rebias) : all<I>(rebias));
        return code < least_normal ? same_bits<I>(subnormal) : normal;
    }
};

template <class CodesOf> struct Half {
    using Codes = CodesOf;
    uint16_t bits;

    template <class I> static RT_INLINE I word_of(I element) {
        return I(Unsigned<I>(element) << 16);
    }

    // The high half of a code, with the sign of a float32.
    template <class I> static RT_INLINE I truncate(I code, I number) {
        return (code | (number & sign_bit)) >> 16;
    }

    template <class I> static RT_INLINE I widen(I element) {
        return Codes::decode(word_of(element) & magnitude_mask) | (word_of(element) & sign_bit);
    }

    // To nearest, ties to even.
    template <class I> static RT_INLINE I round(I number) {
        const I code = Codes::encode(number & magnitude_mask);
        return truncate(code + 0x7fff + (code >> 16 & 1), number);
    }

    Half() = default;
    RT_INLINE explicit Half(float x) : bits(uint16_t(round(same_bits<int32_t>(x)))) {}
    RT_INLINE operator float() const { return same_bits<float>(widen(int32_t(bits))); }
};

using BFloat16 = Half<BrainCodes>;
using Float16 = Half<IeeeCodes>;

} // namespace
