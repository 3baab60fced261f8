// The formats, applied to a pair of registers at a time.
#pragma once

#include "kernels/cpu/pairs.hpp"
#include "kernels/formats/formats.hpp"

namespace {

// A pair as it is stored. Formats without remainders ignore them.
struct Codes {
    Shorts elements, remainders;
};

struct RandomPair {
    Unsigned<Words> first, second;

    // `bits` are those of the pair's first element.
    template <Order order> static RT_INLINE RandomPair from(uint32_t bits) {
        Unsigned<Words> offsets = {};
        for (uint32_t lane = 0; lane < word_count; lane++)
            offsets[lane] = place_of<order>(lane) * random_stride;
        return {offsets + bits, offsets + (bits + pair_gap<order> * random_stride)};
    }

    RT_INLINE void advance() {
        first += uint32_t(pair_size * random_stride);
        second += uint32_t(pair_size * random_stride);
    }
};

// Serves any format without blocks, by running it on each register of words.
template <class Format> struct OnWords {
    static RT_INLINE Pair decode(Codes codes, int32_t) {
        const Pair elements = join(Shorts{}, codes.elements);
        const Pair remainders = join(codes.remainders >> 15, codes.remainders);
        return {Format::decode(elements.first, remainders.first),
                Format::decode(elements.second, remainders.second)};
    }

    static RT_INLINE Codes encode(Pair numbers, RandomPair random, int32_t) {
        Pair remainders = {};
        const Pair elements = {Format::encode(numbers.first, random.first, remainders.first),
                               Format::encode(numbers.second, random.second, remainders.second)};
        return {saturated(elements), saturated(remainders)};
    }
};

// A bfloat16 is the high half of its float32.
template <class Format> struct OnBFloat16 : OnWords<Format> {
    static RT_INLINE Pair decode(Codes codes, int32_t) { return join(codes.elements, Shorts{}); }
};

template <class Format> struct OnPairs : OnWords<Format> {};
template <> struct OnPairs<Nearest<BFloat16>> : OnBFloat16<Nearest<BFloat16>> {};
template <> struct OnPairs<StochasticBFloat16> : OnBFloat16<StochasticBFloat16> {};

template <class Byte> struct OnPairs<Blocks<Byte>> {
    using Format = Blocks<Byte>;

    static RT_INLINE Pair decode(Codes codes, int32_t scale) {
        return join(Format::decode(codes.elements, scale), Shorts{});
    }

    static RT_INLINE Codes encode(Pair numbers, RandomPair random, int32_t scale) {
        const Pair dithered = {Format::dither(numbers.first, random.first, scale),
                               Format::dither(numbers.second, random.second, scale)};
        return {Format::truncate(high_halves(dithered), saturated(numbers), scale), Shorts{}};
    }
};

// A faster coder that is right for most numbers. `was_right` tells afterwards if it was for all.
template <class Format> struct ShortCut {
    static constexpr bool exists = false;
};

// A bfloat16 and its remainder are the halves of a float32, with the low one read as signed. The
// rest of the format keeps a remainder from crossing zero or infinity. Either crossing shows as a
// magnitude of 2^127 or more, since a borrow from zero leaves all ones.
template <class Remainder> struct ShortCut<WithRemainder<BFloat16, Remainder>> {
    using Format = WithRemainder<BFloat16, Remainder>;
    using Bits = Unsigned<Shorts>;
    static constexpr bool exists = true;
    static constexpr int16_t high_half_of_limit = 0x7f00;

    Shorts largest_decoded = {}; // of the high halves
    Words largest_encoded = {};

    RT_INLINE Pair decode(Codes codes, int32_t) {
        const Shorts high = Shorts(Bits(codes.elements) + Bits(codes.remainders < 0));
        largest_decoded = at_least(largest_decoded, high & INT16_MAX);
        return join(high, Shorts(Bits(codes.remainders) << Format::dropped_bits));
    }

    RT_INLINE Codes encode(Pair numbers, RandomPair random, int32_t) {
        largest_encoded = at_least(largest_encoded, at_least(numbers.first & magnitude_mask,
                                                             numbers.second & magnitude_mask));
        const Pair dithered = {Format::dither(numbers.first, random.first),
                               Format::dither(numbers.second, random.second)};
        const Shorts low = low_halves(dithered);
        return {Shorts(Bits(high_halves(dithered)) - Bits(low < 0)), low >> Format::dropped_bits};
    }

    RT_INLINE bool was_right() const {
        return is_none(Words(largest_decoded >= high_half_of_limit) |
                       (largest_encoded >= int32_t(high_half_of_limit) << 16));
    }
};

// Calls `run` with the format's ShortCut. If it has none, or that was wrong, uses the full coder.
template <class Format, class Run> RT_INLINE void with_quickest_way(Run run) {
    if constexpr (ShortCut<Format>::exists) {
        ShortCut<Format> short_cut;
        run(short_cut);
        if (short_cut.was_right())
            return;
    }
    OnPairs<Format> in_full;
    run(in_full);
}

} // namespace
