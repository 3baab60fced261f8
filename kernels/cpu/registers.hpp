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

#include "kernels/halves.hpp"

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

template <class S> struct RegisterOf {
    typedef S Type __attribute__((vector_size(register_bytes)));
};
template <class S> using Register = typename RegisterOf<S>::Type;

using Words = Register<int32_t>;
constexpr uint64_t word_count = register_bytes / 4;

template <> struct Kin<Words> {
    using Unsigned = Register<uint32_t>;
    using Float = Register<float>;
    template <class To, class From> static RT_INLINE To convert(From x) {
        return __builtin_convertvector(x, To);
    }
};

template <class Small> struct SmallWordsOf {
    typedef Small Type __attribute__((vector_size(word_count * sizeof(Small))));
};

// A register of 8- or 16-bit integers, each widened to 32. GCC 12 makes slow work of the portable
// conversions, which then cost more than the formula does.
template <class Small> RT_INLINE Words load_words(const Small *from) {
#ifdef RT_INTRINSIC
    typedef long long Source __attribute__((vector_size(register_bytes / 2)));
    if constexpr (sizeof(Small) == 2) {
        Source halves;
        memcpy(&halves, from, sizeof halves);
        return Words(Small(-1) < 0 ? RT_INTRINSIC(cvtepi16_epi32)(halves)
                                   : RT_INTRINSIC(cvtepu16_epi32)(halves));
    } else {
        const auto *at = reinterpret_cast<const __m128i *>(from);
        const __m128i bytes = word_count == 8 ? _mm_loadl_epi64(at) : _mm_loadu_si128(at);
        return Words(Small(-1) < 0 ? RT_INTRINSIC(cvtepi8_epi32)(bytes)
                                   : RT_INTRINSIC(cvtepu8_epi32)(bytes));
    }
#else
    typename SmallWordsOf<Small>::Type small;
    memcpy(&small, from, sizeof small);
    return __builtin_convertvector(small, Words);
#endif
}

// Keeps the low bits of each word.
template <class Small> RT_INLINE void store_words(Small *to, Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    constexpr bool bytes = sizeof(Small) == 1;
    const __m256i picks = _mm256_set1_epi64x(bytes ? 0x0c080400 : 0x0d0c090805040100);
    const __m256i order = _mm256_setr_epi32(0, bytes ? 4 : 1, 4, 5, 0, 0, 0, 0);
    const __m128i small = _mm256_castsi256_si128(
        _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(__m256i(words), picks), order));
#else
    const auto small = __builtin_convertvector(words, typename SmallWordsOf<Small>::Type);
#endif
    memcpy(to, &small, word_count * sizeof(Small));
}

} // namespace
