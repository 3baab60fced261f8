// Runs a formula over each tile. One launch covers spans of every type and precision, so that no
// failure can fall between two parts of a write.
#include "kernels/cuda/apply.cuh"

namespace {

// All that a skipped step does.
RT_INLINE void clear_gradient(const Tile &tile) {
    const uint64_t halves = rt_dtype_size(tile.span.formats[RT_GRADIENT]) / sizeof(uint16_t);
    uint16_t *gradient = static_cast<uint16_t *>(tile.span.operands[RT_GRADIENT]);
    for (uint64_t i = threadIdx.x; i < tile.size * halves; i += rt_cuda_block_threads)
        gradient[tile.begin * halves + i] = 0;
}

template <class Formula>
__global__ void __launch_bounds__(rt_cuda_block_threads, 4) apply(rt_batch batch) {
    const Tile tile = tile_of_block(batch);
    if (is_rule<Formula> && tile.span.is_idle) {
        if (tile.span.uses & RT_CLEARS_GRADIENT)
            clear_gradient(tile);
        return;
    }
    apply_in_any_layout<Formula>(batch.constants[tile.span.row], tile);
}

template <class Formula>
__global__ void __launch_bounds__(rt_cuda_block_threads) rehearse(rt_batch batch) {
    const Tile tile = tile_of_block(batch);
    if (tile.span.is_idle)
        return;
    report_rehearsal(batch, rehearse_tile<Formula>(batch.constants[tile.span.row], tile));
}

// A rule that reduces has its kernel in reductions.cu.
template <class Formula> constexpr bool is_staged = false;
template <class Rule> constexpr bool is_staged<Stepping<Rule>> = reduces<Rule>;

} // namespace

// Only what the host asks of a device is compiled.
rt_cuda_kernel rt_cuda_formula_kernel(rt_task task, rt_formula formula) {
    rt_cuda_kernel kernel = nullptr;
    with_formula(formula, [&]<class Formula>(Formula) {
        if constexpr (Formula::is_rehearsed && !is_staged<Formula>)
            if (task == RT_TASK_REHEARSE)
                kernel = rehearse<Formula>;
        if constexpr (Formula::is_applied_on_devices && !is_staged<Formula>)
            if (task == RT_TASK_APPLY)
                kernel = apply<Formula>;
    });
    return kernel;
}
