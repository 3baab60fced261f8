// The CPU kernels. The build compiles this file once per instruction set, naming its one exported
// function through RT_RUN_TILES.
#include "kernels/cpu/apply.hpp"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/measure.hpp"
#include "kernels/cpu/unaligned.hpp"
#include "kernels/float_mode.h"

namespace {

using TileLoop = rt_finding (*)(const rt_batch &batch, const Tile &tile, bool &is_flushing);

rt_finding measure(const rt_batch &, const Tile &tile, bool &) {
    return {.extent = measure_tile<MeasureLoop>(tile)};
}

// `is_flushing` is the thread's present mode for subnormals, which is slow to set.
template <class Formula>
rt_finding run_formula(const rt_batch &batch, const Tile &tile, bool &is_flushing) {
    const rt_span &span = tile.span;
    const rt_constants &constants = batch.constants[span.row];
    if (is_flushing != (Formula::may_flush_subnormals && !span.exact)) {
        is_flushing = !is_flushing;
        rt_float_mode_set(is_flushing);
    }
    if (batch.task == RT_TASK_REHEARSE)
        return rehearse_tile(loop_for<Formula, double>(span.uses), constants, tile);
    if (computes_in_double(span))
        apply_tile(loop_for<Formula, double>(span.uses), constants, tile);
    else
        apply_tile(loop_for<Formula, float>(span.uses), constants, tile);
    return {};
}

// The rows of a sparse gradient lie anywhere, and each is done before memory could answer for the
// next. Spans that follow one another in memory need no help.
constexpr int spans_ahead = 8;
constexpr uint64_t most_bytes_ahead = 512, nearby_bytes = 4096;

RT_INLINE void prefetch_if_far(const rt_span &span, const rt_span &before) {
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
        const void *start = span.operands[operand];
        if (uintptr_t(start) - uintptr_t(before.operands[operand]) < nearby_bytes)
            continue;
        const uint64_t bytes = span.size * rt_dtype_size(span.formats[operand]);
        for (uint64_t offset = 0; offset < at_most(bytes, most_bytes_ahead); offset += 64)
            prefetch(start, offset);
    }
}

void for_each_tile(const rt_batch &batch, uint64_t begin, uint64_t end, TileLoop loop) {
    bool is_flushing = false;
    const auto run = [&](const Tile &tile) { return loop(batch, tile, is_flushing); };
    const rt_span *span = span_of_tile(batch, begin), *last = batch.spans + batch.span_count - 1;
    for (uint64_t index = begin; index < end; index++) {
        if (span != last && span[1].first_tile == index)
            span++;
        if (last - span >= spans_ahead && span->first_tile == index)
            prefetch_if_far(span[spans_ahead], span[spans_ahead - 1]);
        const Tile tile = tile_of_span(*span, index);
        const rt_finding found =
            has_unaligned_value(*span) ? through_aligned_copy(batch.task, tile, run) : run(tile);
        if (batch.task != RT_TASK_APPLY)
            batch.findings[index] = found;
    }
}

} // namespace

void RT_RUN_TILES(const void *work, uint64_t begin, uint64_t end) {
    const rt_batch &batch = *static_cast<const rt_batch *>(work);
    const rt_float_mode callers = rt_float_mode_enter();
    TileLoop loop = measure;
    if (batch.task != RT_TASK_MEASURE)
        with_formula(batch.formula, [&](auto formula) { loop = run_formula<decltype(formula)>; });
    for_each_tile(batch, begin, end, loop);
    rt_float_mode_leave(callers);
}
