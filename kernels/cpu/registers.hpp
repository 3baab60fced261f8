// The vector registers of the instruction set that is being compiled for.
#pragma once

#ifdef __AVX2__
#pragma GCC diagnostic push
#ifndef __clang__ // GCC 12 warns about its own AVX-512 minimum and maximum
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "kernels/formats/halves.hpp"

namespace {

#if defined(__AVX512F__)
constexpr int register_bytes = 64;
#define RT_INTRINSIC(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int register_bytes = 32;
#define RT_INTRINSIC(name) _mm256_##name
#else
constexpr int register_bytes = 16;
#endif

template <class S, int Bytes> struct VectorOf {
    typedef S Type __attribute__((vector_size(Bytes)));
};
template <class S> using Register = typename VectorOf<S, register_bytes>::Type;

using Words = Register<int32_t>;
constexpr uint64_t word_count = register_bytes / 4;

template <> struct Kin<Words> {
    using Lane = int32_t;
    using Unsigned = Register<uint32_t>;
    using Float = Register<float>;
    template <class To, class From> static RT_INLINE To convert(From x) {
        return __builtin_convertvector(x, To);
    }
};

// A register of 16-bit integers, each widened to 32. GCC 12 makes slow work of the portable
// conversions, which then cost more than the formula does.
RT_INLINE Words load_words(const int16_t *from) {
    VectorOf<int16_t, register_bytes / 2>::Type halves;
    memcpy(&halves, from, sizeof halves);
#ifdef RT_INTRINSIC
    return Words(RT_INTRINSIC(cvtepi16_epi32)(VectorOf<long long, sizeof halves>::Type(halves)));
#else
    return __builtin_convertvector(halves, Words);
#endif
}

// Narrows two registers, whose words must fit an int16_t.
RT_INLINE void store_words(int16_t *to, Words first, Words second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m256i halves = _mm256_packs_epi32(__m256i(first), __m256i(second));
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(to), _mm256_permute4x64_epi64(halves, 0xd8));
#else
    using Narrow = VectorOf<int16_t, register_bytes / 2>::Type;
    const auto low = __builtin_convertvector(first, Narrow);
    const auto high = __builtin_convertvector(second, Narrow);
    memcpy(to, &low, sizeof low);
    memcpy(to + word_count, &high, sizeof high);
#endif
}

// Lane i of the result is lane pick(i) of `a` followed by `b`.
template <int (*pick)(int), int... Lane, class Vector>
RT_INLINE Vector shuffle(Vector a, Vector b) {
    if constexpr (sizeof...(Lane) < sizeof a / sizeof a[0])
        return shuffle<pick, Lane..., int(sizeof...(Lane))>(a, b);
    else
#ifdef __clang__
        return __builtin_shufflevector(a, b, pick(Lane)...);
#else
        return __builtin_shuffle(a, b, decltype(a < b){pick(Lane)...});
#endif
}

template <int Odd> constexpr int of_pairs(int lane) {
    return (lane & 2 ? word_count : 0) + (lane & ~3) + (lane & 1) * 2 + Odd;
}
template <int Odd> constexpr int of_sections(int lane) {
    return (lane / 4 * 2 + Odd) * 4 + lane % 4;
}

// Reduces `Count` registers at once, at least 4, into a lane each.
template <uint64_t Count, uint64_t Width = word_count, class Vector, class Combine>
RT_INLINE Vector reduce(const Vector *registers, Combine combine) {
    if constexpr (Width == 1) {
        return registers[0];
    } else {
        constexpr uint64_t half = Width / 2;
        const Vector a = reduce<Count, half>(registers, combine);
        const Vector b = half < Count ? reduce<Count, half>(registers + half, combine) : a;
        if constexpr (Width > 4)
            return combine(shuffle<of_sections<0>>(a, b), shuffle<of_sections<1>>(a, b));
        // As floats, two registers take one instruction to shuffle.
        const auto x = Register<float>(a), y = Register<float>(b);
        return combine(Vector(shuffle<of_pairs<0>>(x, y)), Vector(shuffle<of_pairs<1>>(x, y)));
    }
}

} // namespace
