// Prefetches a tile's stored arrays from within a formula's loop, which may itself see only
// buffers. That loop takes most of the time, so the prefetches are spread out. Issued in bursts,
// they would stall the core.
#pragma once

#include "kernels/cpu/prefetch.hpp"
#include "kernels/tiles.hpp"

namespace {

// A loop prefetches once for each run of elements, which fills four cache lines.
template <class T> constexpr uint64_t run_of = 4 * 64 / sizeof(T);

template <class T> class Lookahead {
    enum { remainder = RT_OPERAND_COUNT, array_count };

    uintptr_t places[array_count];
    uint64_t strides[array_count]; // bytes per run, or 0 for an array that is absent

    RT_INLINE void fetch(int array) {
        // With elements smaller than T this repeats some cache lines, which costs less than a test.
#pragma GCC unroll 4
        for (uint64_t byte = 0; byte < run_of<T> * sizeof(T); byte += 64)
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            prefetch_far_after(reinterpret_cast<const void *>(places[array] + byte));
        places[array] += strides[array];
    }

  public:
    RT_INLINE explicit Lookahead(const Tile &tile) {
        const rt_span &span = tile.span;
        const auto aim = [&](int array, const void *first, uint64_t element_size) {
            places[array] = uintptr_t(first) + tile.begin * element_size;
            strides[array] = run_of<T> * element_size;
        };
#pragma GCC unroll 8
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            aim(operand, span.operands[operand], rt_dtype_size(span.formats[operand]));
        aim(remainder, nullptr, 0);
        if (remainder_formats >> span.formats[RT_VALUE] & 1)
            with_format<remainder_formats>(span.formats[RT_VALUE], [&]<class Format>(Format) {
                aim(remainder, span.extras[RT_VALUE], sizeof(typename Format::Extra));
            });
    }

    // A copy for a loop that starts `offset` elements into the tile.
    RT_INLINE Lookahead(const Lookahead &start, uint64_t offset) {
#pragma GCC unroll 8
        for (int array = 0; array < array_count; array++) {
            strides[array] = start.strides[array];
            places[array] = start.places[array] + offset / run_of<T> * strides[array];
        }
    }

    template <unsigned Uses> RT_INLINE void next_run() {
#pragma GCC unroll 8
        for (int array = 0; array < array_count; array++)
            if (array < RT_OPERAND_COUNT ? is_read(Uses, array) : strides[array] != 0)
                fetch(array);
    }
};

} // namespace
