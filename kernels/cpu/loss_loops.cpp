// The CPU kernels of the losses. The build compiles this file once per instruction set, naming its
// one exported function through RT_RUN_LOSS_TILES.
#include "kernels/cpu/isa.h"
#include "kernels/cpu/loss_elements.hpp"
#include "kernels/cpu/loss_rows.hpp"
#include "kernels/float_mode.h"

namespace {

template <class S> rt_loss_tally survey(const rt_loss_job &job, uint64_t tile) {
    rt_loss_tally tally = {0, RT_NO_ROW};
    const Range rows = tile_of_loss(job, tile).rows;
    for (uint64_t row = rows.begin; row < rows.end; row++)
        survey_row<S>(job, row, tally);
    return tally;
}

template <class Formula, class S> rt_loss_tally evaluate(const rt_loss_job &job, uint64_t tile) {
    if constexpr (Formula::by_rows)
        return {RowLoop<Formula, S>(job).run(tile), RT_NO_ROW};
    else
        return {ElementLoop<Formula, S>(job).run(tile), RT_NO_ROW};
}

using Kernel = rt_loss_tally (*)(const rt_loss_job &, uint64_t);

Kernel kernel_for(const rt_loss_job &job) {
    Kernel kernel = nullptr;
    with_precision(job, [&]<class S>(S) {
        with_loss(job.formula, [&]<class Formula>(Formula) {
            kernel = job.stage == RT_STAGE_SURVEY ? survey<S> : evaluate<Formula, S>;
        });
    });
    return kernel;
}

} // namespace

void RT_RUN_LOSS_TILES(const void *work, uint64_t begin, uint64_t end) {
    const rt_loss_job &job = *static_cast<const rt_loss_job *>(work);
    const Kernel kernel = kernel_for(job);
    const rt_float_mode callers = rt_float_mode_enter();
    rt_float_mode_set(job.stage != RT_STAGE_SURVEY);
    for (uint64_t tile = begin; tile < end; tile++)
        job.tallies[tile] = kernel(job, tile);
    rt_float_mode_leave(callers);
}
