// Operands that are not stored in the type that a loop computes in pass through buffers on the
// stack, a part of a tile at a time.
#pragma once

#include "kernels/cpu/coding.hpp"

namespace {

// The functions of every format, by its number.
template <class T> struct Coders {
    struct {
        void (*decode)(const Tile &, int, T *);
        void (*choose_scales)(const Tile &, int, const T *);
        void (*encode)(const Tile &, int, T *, uint32_t);
    } of[RT_FORMAT_FLOAT16_AND_INT8 + 1] = {};

    template <Order order, class Format> constexpr void add(rt_format format) {
        of[format] = {decode_part<Format, T, order>, nullptr, encode_part<Format, T, order>};
        if constexpr (Format::extras == Extras::per_block && sizeof(T) == 4)
            of[format].choose_scales = choose_scales<Format>;
    }
};

template <class T, Order order>
constexpr Coders<T> coders_for = [] {
    Coders<T> coders;
#define RT_ADD(format, ...) coders.template add<order, __VA_ARGS__>(format);
    RT_ADD(RT_FLOAT64, Plain<double>)
    RT_FOR_EACH_NARROW_FORMAT(RT_ADD)
#undef RT_ADD
    return coders;
}();

template <class T> class Stage {
    alignas(64) T buffers[RT_OPERAND_COUNT][longest_part<T>];
    const Coders<T> *coders = &coders_for<T, Order::memory>;

    bool is_buffered(int operand) const { return operands[operand] == buffers[operand]; }

  public:
    T *operands[RT_OPERAND_COUNT];

    // For a loop that treats all elements alike, and so only needs its operands to agree in order.
    void allow_any_order(const rt_span &span) {
        if constexpr (sizeof(T) == 4) {
            for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
                if (is_used(span.uses, operand) && wide_formats >> span.formats[operand] & 1)
                    return;
            coders = &coders_for<T, Order::dealt>;
        }
    }

    // With `buffer_all`, the loop's results stay out of memory until `store`.
    RT_INLINE void load(const Tile &part, bool buffer_all) {
        const rt_span &span = part.span;
#pragma GCC unroll 8
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
            if (!is_used(span.uses, operand))
                operands[operand] = nullptr;
            else if (!buffer_all && span.formats[operand] == dtype_of<T>)
                operands[operand] = part.elements<Plain<T>>(operand);
            else
                operands[operand] = buffers[operand];
            if (is_buffered(operand) && is_read(span.uses, operand))
                coders->of[span.formats[operand]].decode(part, operand, buffers[operand]);
            else if (is_buffered(operand))
                pad_last_block(buffers[operand], part.size);
        }
    }

    RT_INLINE void store(const Tile &part, uint32_t random_key) {
        const rt_span &span = part.span;
        // Choosing int8 scales has a long latency, so start it for all operands before encoding.
#pragma GCC unroll 8
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_buffered(operand) && holds_result(span.uses, operand))
                if (const auto choose = coders->of[span.formats[operand]].choose_scales)
                    choose(part, operand, buffers[operand]);
#pragma GCC unroll 8
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_buffered(operand) && holds_result(span.uses, operand))
                coders->of[span.formats[operand]].encode(part, operand, buffers[operand],
                                                         random_key);
        if (is_buffered(RT_GRADIENT) && span.uses & RT_CLEARS_GRADIENT) {
            const uint64_t bytes = rt_dtype_size(span.formats[RT_GRADIENT]);
            memset(static_cast<char *>(span.operands[RT_GRADIENT]) + part.begin * bytes, 0,
                   part.size * bytes);
        }
    }
};

} // namespace
