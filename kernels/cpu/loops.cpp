// The CPU kernels. The build compiles this file once per instruction set, naming its one exported
// function through RT_RUN_TILES.
#include "kernels/cpu/apply.hpp"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/measure.hpp"
#include "kernels/float_mode.h"

namespace {

template <class Visitor>
void for_each_tile(const rt_batch &batch, uint64_t begin, uint64_t end, Visitor visit) {
    const rt_span *span = span_of_tile(batch, begin), *last = batch.spans + batch.span_count - 1;
    for (uint64_t index = begin; index < end; index++) {
        if (span != last && span[1].first_tile == index)
            span++;
        visit(tile_of_span(*span, index), index);
    }
}

template <class Formula> void run_formula(const rt_batch &batch, uint64_t begin, uint64_t end) {
    bool flushing = false;
    for_each_tile(batch, begin, end, [&](const Tile &tile, uint64_t index) {
        const rt_span &span = tile.span;
        const rt_constants &constants = batch.constants[span.row];
        if (flushing != (Formula::may_flush_subnormals && !span.exact)) {
            flushing = !flushing;
            rt_float_mode_set(flushing);
        }
        if (batch.task == RT_TASK_REHEARSE)
            batch.findings[index] =
                rehearse_tile(loop_for<Formula, double>(span.uses), constants, tile);
        else if (computes_in_double(span))
            apply_tile(loop_for<Formula, double>(span.uses), constants, tile);
        else
            apply_float_tile<Formula>(constants, tile);
    });
}

} // namespace

void RT_RUN_TILES(const void *work, uint64_t begin, uint64_t end) {
    const rt_batch &batch = *static_cast<const rt_batch *>(work);
    const rt_float_mode callers = rt_float_mode_enter();
    if (batch.task == RT_TASK_MEASURE)
        for_each_tile(batch, begin, end, [&](const Tile &tile, uint64_t index) {
            batch.findings[index].extent = measure_tile<MeasureLoop>(batch, tile);
        });
    else
        with_formula(batch.formula,
                     [&](auto formula) { run_formula<decltype(formula)>(batch, begin, end); });
    rt_float_mode_leave(callers);
}
