// Runs a tile whose value is at an odd address, as those of a mapped weights file can be.
#pragma once

#include "kernels/tiles.hpp"

namespace {

RT_INLINE bool has_unaligned_value(const rt_span &span) {
    return uintptr_t(span.operands[RT_VALUE]) & (rt_dtype_size(span.formats[RT_VALUE]) - 1);
}

// A NaN, once found, stays.
RT_INLINE double larger(double a, double b) { return a != a ? a : at_least(b, a); }

// The loops get the value a part at a time, in an aligned copy that stays in the cache. `run`
// returns what it found in the part; only an RT_TASK_APPLY has written to it.
template <class Run>
__attribute__((noinline)) rt_finding through_aligned_copy(rt_task task, const Tile &tile, Run run) {
    constexpr uint64_t most = 64 * RT_BLOCK_SIZE;
    alignas(64) double copy[most];
    const uint64_t element_size = rt_dtype_size(tile.span.formats[RT_VALUE]);
    rt_span span = tile.span;
    rt_finding all = {};
    if (task == RT_TASK_REHEARSE)
        all.rehearsal.misfit = RT_NO_MISFIT;
    for (uint64_t offset = 0; offset < tile.size; offset += most) {
        const Tile part = tile.part(offset, most);
        const uint64_t skipped = part.begin * element_size, bytes = part.size * element_size;
        char *own = static_cast<char *>(tile.span.operands[RT_VALUE]) + skipped;
        memcpy(copy, own, bytes);
        // The loops add `begin` to every operand, so this one has to start that far before the
        // copy. NOLINTNEXTLINE(performance-no-int-to-ptr)
        span.operands[RT_VALUE] = reinterpret_cast<void *>(uintptr_t(copy) - skipped);
        const rt_finding found = run(Tile{span, part.begin, part.size});
        if (task == RT_TASK_APPLY) {
            memcpy(own, copy, bytes);
        } else if (task == RT_TASK_MEASURE) {
            all.extent.largest = larger(all.extent.largest, found.extent.largest);
            all.extent.sum_of_squares += found.extent.sum_of_squares;
        } else {
            all.rehearsal.largest_value =
                larger(all.rehearsal.largest_value, found.rehearsal.largest_value);
            all.rehearsal.misfit = at_most(all.rehearsal.misfit, found.rehearsal.misfit);
        }
    }
    return all;
}

} // namespace
