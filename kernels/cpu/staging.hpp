// Operands that are not stored in the type that a loop computes in pass through buffers on the
// stack, a stretch of a tile at a time.
#pragma once

#include "kernels/cpu/coding.hpp"

namespace {

template <class T> class Stage {
    alignas(64) T buffers[RT_OPERAND_COUNT][stretch_size];

    bool is_buffered(int operand) const { return operands[operand] == buffers[operand]; }

  public:
    T *operands[RT_OPERAND_COUNT];

    // With `buffer_all`, the loop's results stay out of memory until `store`.
    void load(const Tile &stretch, bool buffer_all) {
        const rt_span &span = stretch.span;
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
            if (!is_used(span.uses, operand))
                operands[operand] = nullptr;
            else if (!buffer_all && span.formats[operand] == dtype_of<T>)
                operands[operand] = stretch.elements<Plain<T>>(operand);
            else
                operands[operand] = buffers[operand];
            if (is_read(span.uses, operand) && is_buffered(operand))
                with_format<all_formats>(span.formats[operand], [&](auto format) {
                    decode_stretch<decltype(format)>(stretch, operand, buffers[operand]);
                });
        }
    }

    void store(const Tile &stretch, uint32_t random_key) {
        const rt_span &span = stretch.span;
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_buffered(operand) && is_written(span.uses, operand))
                with_format<all_formats>(span.formats[operand], [&](auto format) {
                    encode_stretch<decltype(format)>(stretch, operand, buffers[operand],
                                                     random_key);
                });
    }
};

} // namespace
