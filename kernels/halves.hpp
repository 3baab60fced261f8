// The 16-bit floats. Both convert through a code: the magnitude's own 15 bits, followed by 16 more
// bits of fraction. Rounding a code, or keeping its low half as a remainder, is then the same
// integer arithmetic for both, and none of it depends on the floating-point mode.
#pragma once

#include <string.h>

#include "kernels/scalar.hpp"

namespace {

constexpr int32_t float_infinity_bits = 0x7f800000;

RT_INLINE int32_t bits_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

RT_INLINE float float_of(int32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

RT_INLINE int32_t magnitude_bits(float x) { return bits_of(x) & INT32_MAX; }

struct BrainCodes {
    static constexpr int32_t infinity = float_infinity_bits;

    static RT_INLINE int32_t encode(int32_t magnitude) { return at_most(magnitude, 0x7fc00000); }
    static RT_INLINE int32_t decode(int32_t code) { return code; }
};

struct IeeeCodes {
    static constexpr int32_t infinity = 0x7c000000, least_normal = 1 << 26, rebias = 112 << 23;

    static RT_INLINE int32_t encode(int32_t magnitude) {
        constexpr int32_t boundary = rebias + (least_normal >> 3);
        const int32_t above = at_most(at_least(magnitude, boundary) - boundary, 30 << 23);
        const int32_t code = int32_t(float_of(at_most(magnitude, boundary)) * 0x1p40f) + above * 8;
        return magnitude > float_infinity_bits ? 0x7e000000 : code;
    }

    static RT_INLINE int32_t decode(int32_t code) {
        const int32_t normal = (code >> 3) + (code >= infinity ? 2 * rebias : rebias);
        return code < least_normal ? bits_of(float(code) * 0x1p-40f) : normal;
    }
};

template <class CodesOf> struct Half {
    using Codes = CodesOf;
    uint16_t bits;

    Half() = default;

    // Rounds to nearest, ties to even.
    RT_INLINE explicit Half(float x) {
        const int32_t code = Codes::encode(magnitude_bits(x));
        *this = truncate(code + 0x7fff + (code >> 16 & 1), x);
    }

    RT_INLINE operator float() const { return with_code(code()); }

    static RT_INLINE Half from_bits(uint32_t bits) {
        Half half;
        half.bits = uint16_t(bits);
        return half;
    }

    static RT_INLINE Half truncate(int32_t code, float sign) {
        return from_bits(uint32_t(code | (bits_of(sign) & INT32_MIN)) >> 16);
    }

    RT_INLINE int32_t word() const { return int32_t(uint32_t(bits) << 16); }
    RT_INLINE int32_t code() const { return word() & INT32_MAX; }

    // The number with this sign and that code.
    RT_INLINE float with_code(int32_t code) const {
        return float_of(Codes::decode(code) | (word() & INT32_MIN));
    }
};

using BFloat16 = Half<BrainCodes>;
using Float16 = Half<IeeeCodes>;

} // namespace
