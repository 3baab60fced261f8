// Operands that are not stored in the type that a loop computes in pass through buffers on the
// stack, a part of a tile at a time.
#pragma once

#include "kernels/cpu/coding.hpp"

namespace {

template <class T> class Stage {
    alignas(64) T buffers[RT_OPERAND_COUNT][part_size];

    bool is_buffered(int operand) const { return operands[operand] == buffers[operand]; }

  public:
    T *operands[RT_OPERAND_COUNT];

    // With `buffer_all`, the loop's results stay out of memory until `store`.
    void load(const Tile &part, bool buffer_all) {
        const rt_span &span = part.span;
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
            if (!is_used(span.uses, operand))
                operands[operand] = nullptr;
            else if (!buffer_all && span.formats[operand] == dtype_of<T>)
                operands[operand] = part.elements<Plain<T>>(operand);
            else
                operands[operand] = buffers[operand];
            if (is_read(span.uses, operand) && is_buffered(operand))
                with_format<all_formats>(span.formats[operand], [&](auto format) {
                    decode_part<decltype(format)>(part, operand, buffers[operand]);
                });
        }
    }

    void store(const Tile &part, uint32_t random_key) {
        const rt_span &span = part.span;
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_buffered(operand) && is_written(span.uses, operand))
                with_format<all_formats>(span.formats[operand], [&](auto format) {
                    encode_part<decltype(format)>(part, operand, buffers[operand], random_key);
                });
    }
};

} // namespace
