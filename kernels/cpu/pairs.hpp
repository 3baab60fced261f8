// A register of 16-bit lanes holds the high or low halves of a pair of registers of words. Whatever
// needs only one half is then done in half as many instructions.
#pragma once

#include "kernels/cpu/registers.hpp"

namespace {

using Shorts = Register<int16_t>;
constexpr uint64_t pair_size = 2 * word_count;

struct Pair {
    Words first, second;
};

template <> struct Kin<Shorts> {
    using Lane = int16_t;
    using Unsigned = Register<uint16_t>;
};

#ifdef RT_INTRINSIC
using Native = Register<long long>;

template <> RT_INLINE Shorts excess_over(Shorts x, Shorts amount) {
    return Shorts(RT_INTRINSIC(subs_epu16)(Native(x), Native(amount)));
}
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
template <> RT_INLINE Shorts with_sign_of(Shorts x, Shorts other) {
    return Shorts(_mm256_sign_epi16(Native(x), Native(other)));
}
template <> RT_INLINE Shorts zero_with(Shorts value, Shorts x) { return with_sign_of(value, x); }
#endif

// x86 widens and narrows within each 16-byte section of a register, which deals the elements out to
// the pair four at a time. That is the order in which they come for free. Loads and stores take one
// more shuffle to give the order in memory, which only a float32 array beside them needs.
enum class Order { dealt, memory };

constexpr int section_count = register_bytes / 16;

// The index of the element in a lane of the first register. The second's is `pair_gap` further on.
template <Order order> constexpr uint32_t place_of(uint32_t lane) {
    return order == Order::dealt ? lane / 4 * 8 + lane % 4 : lane;
}
template <Order order> constexpr uint32_t pair_gap = order == Order::dealt ? 4 : word_count;

// The patterns for `shuffle`. A piece is the share of a section that belongs to one register.

// From memory's order, so that `join` puts the first half of the elements in the first register.
constexpr int scattered(int piece) { return piece % 2 * section_count + piece / 2; }

// Back to memory's order, after `Count` registers were narrowed into one.
template <int Count> constexpr int gathered(int piece) {
    return piece % section_count * Count + piece / section_count;
}

// Low and high halves in turn, from the first or last four lanes of each section.
template <int Second> constexpr int interleaved(int lane) {
    return lane % 2 * pair_size + lane / 8 * 8 + Second * 4 + lane % 8 / 2;
}

// Undoes `interleaved`. AVX2 takes two shuffles for it: `lows_then_highs`, then `piece_of_each`.
template <int High> constexpr int halves_of_pair(int lane) {
    return lane / 4 % 2 * pair_size + lane / 8 * 8 + lane % 4 * 2 + High;
}
constexpr int lows_then_highs(int lane) { return lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2; }
template <int High> constexpr int piece_of_each(int piece) {
    return piece % 2 * 2 * section_count + piece / 2 * 2 + High;
}

constexpr int even(int lane) { return 2 * lane; }

template <class Piece, int (*pick)(int)> RT_INLINE Shorts shuffle_pieces(Shorts a, Shorts b) {
    return Shorts(shuffle<pick>(Register<Piece>(a), Register<Piece>(b)));
}

RT_INLINE Pair join(Shorts high, Shorts low) {
    return {Words(shuffle<interleaved<0>>(low, high)), Words(shuffle<interleaved<1>>(low, high))};
}

template <int High> RT_INLINE Shorts halves_of(Pair pair) {
    const Shorts a = Shorts(pair.first), b = Shorts(pair.second);
    if constexpr (register_bytes == 32) // AVX2 cannot pick 16-bit lanes from two registers
        return shuffle_pieces<int64_t, piece_of_each<High>>(shuffle<lows_then_highs>(a, a),
                                                            shuffle<lows_then_highs>(b, b));
    else
        return shuffle<halves_of_pair<High>>(a, b);
}
RT_INLINE Shorts low_halves(Pair pair) { return halves_of<0>(pair); }
RT_INLINE Shorts high_halves(Pair pair) { return halves_of<1>(pair); }

RT_INLINE Shorts saturated(Pair pair) {
#ifdef RT_INTRINSIC
    return Shorts(RT_INTRINSIC(packs_epi32)(Native(pair.first), Native(pair.second)));
#else
    const auto clamp = [](Words x) {
        return at_most(at_least(x, all<Words>(INT16_MIN)), all<Words>(INT16_MAX));
    };
    return low_halves({clamp(pair.first), clamp(pair.second)});
#endif
}

template <Order order, class Small> RT_INLINE Shorts load_shorts(const Small *from) {
    using Source = typename VectorOf<Small, pair_size * sizeof(Small)>::Type;
    Source source;
    memcpy(&source, from, sizeof source);
    Shorts shorts;
#ifdef RT_INTRINSIC
    using NativeSource = typename VectorOf<long long, sizeof source>::Type;
    if constexpr (sizeof(Small) == 1)
        shorts = Shorts(Small(-1) < 0 ? RT_INTRINSIC(cvtepi8_epi16)(NativeSource(source))
                                      : RT_INTRINSIC(cvtepu8_epi16)(NativeSource(source)));
    else
#endif
        shorts = __builtin_convertvector(source, Shorts);
    return order == Order::dealt ? shorts : shuffle_pieces<int64_t, scattered>(shorts, shorts);
}

// The lanes must fit a Small.
template <Order order, class Small>
RT_INLINE void store_shorts(Small *to, Shorts first, Shorts second) {
    const auto store = [](Small *at, Shorts x) {
        if constexpr (order == Order::memory && sizeof(Small) == 1)
            x = shuffle_pieces<int32_t, gathered<4>>(x, x);
        else if constexpr (order == Order::memory || sizeof(Small) == 1)
            x = shuffle_pieces<int64_t, gathered<2>>(x, x);
        memcpy(at, &x, sizeof x);
    };
    if constexpr (sizeof(Small) == 2) {
        store(to, first), store(to + pair_size, second);
    } else {
#ifdef RT_INTRINSIC
        store(to,
              Shorts(Small(-1) < 0 ? RT_INTRINSIC(packs_epi16)(Native(first), Native(second))
                                   : RT_INTRINSIC(packus_epi16)(Native(first), Native(second))));
#else
        store(to, shuffle_pieces<int8_t, even>(first, second));
#endif
    }
}

RT_INLINE Pair load_pair(const float *from) {
    Pair pair;
    memcpy(&pair.first, from, sizeof pair.first);
    memcpy(&pair.second, from + word_count, sizeof pair.second);
    return pair;
}

RT_INLINE void store_pair(float *to, Pair pair) {
    memcpy(to, &pair.first, sizeof pair.first);
    memcpy(to + word_count, &pair.second, sizeof pair.second);
}

// Whether no lane is set in the result of a comparison.
template <class Mask> RT_INLINE bool is_none(Mask mask) {
#if defined(__AVX512F__)
    return _mm512_movepi8_mask(Native(mask)) == 0;
#elif defined(__AVX2__)
    return _mm256_movemask_epi8(Native(mask)) == 0;
#else
    const auto two = Register<int64_t>(mask);
    return (two[0] | two[1]) == 0;
#endif
}

} // namespace
