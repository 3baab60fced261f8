// Runs a formula over each tile. One launch covers spans of every type and precision, so that no
// failure can fall between two parts of a write.
#include "kernels/cuda/block.cuh"
#include "kernels/formulas.hpp"

namespace {

// Lets the compiler drop what a formula can never use.
template <class Formula> RT_INLINE unsigned uses_of(const rt_span &span) {
    return Formula::always | (span.uses & Formula::optional);
}

template <class T> RT_INLINE bool is_packed(const Tile &tile, unsigned uses) {
    bool packed = true;
#pragma unroll
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (operand == RT_VALUE || is_read(uses, operand))
            packed &= type_of(tile.span, operand) == dtype_of<T> &&
                      is_pack_aligned(tile.operand<T>(operand));
    return packed;
}

template <class Formula, class T>
RT_INLINE void apply_packs(const Constants<T> &k, const Tile &tile, unsigned uses, unsigned count) {
    Pack<T> *arrays[RT_OPERAND_COUNT] = {};
#pragma unroll
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (operand == RT_VALUE || is_read(uses, operand))
            arrays[operand] = reinterpret_cast<Pack<T> *>(tile.operand<T>(operand));

    for (unsigned i = threadIdx.x; i < count; i += rt_cuda_block_threads) {
        Pack<T> packs[RT_OPERAND_COUNT] = {};
#pragma unroll
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_read(uses, operand))
                packs[operand] = arrays[operand][i];
#pragma unroll
        for (int lane = 0; lane < Pack<T>::size; lane++) {
            T x[RT_OPERAND_COUNT];
            for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
                x[operand] = packs[operand].of[lane];
            Formula::apply(k, uses, x);
            for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
                packs[operand].of[lane] = x[operand];
        }
#pragma unroll
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (holds_result(uses, operand))
                arrays[operand][i] = packs[operand];
        if (uses & RT_CLEARS_GRADIENT)
            arrays[RT_GRADIENT][i] = {};
    }
}

template <class T> RT_INLINE void load_element(const Tile &tile, unsigned uses, uint64_t i, T *x) {
#pragma unroll
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
        x[operand] = 0;
        if (is_read(uses, operand))
            with_operand(tile, operand, [&](auto *array) { x[operand] = T(array[i]); });
    }
}

template <class T> RT_INLINE void store_element(const Tile &tile, unsigned uses, uint64_t i, T *x) {
    x[RT_GRADIENT] = 0;
#pragma unroll
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (is_written(uses, operand))
            with_operand(tile, operand, [&](auto *array) { array[i] = x[operand]; });
}

template <class Formula, class T>
RT_INLINE void apply_tile(const rt_batch &batch, const Tile &tile) {
    const Constants<T> k(batch.constants[tile.span.row], tile.span.value_type);
    const unsigned uses = uses_of<Formula>(tile.span), size = unsigned(tile.size);
    const unsigned packs = is_packed<T>(tile, uses) ? size / Pack<T>::size : 0;
    apply_packs<Formula>(k, tile, uses, packs);
    for (unsigned i = packs * Pack<T>::size + threadIdx.x; i < size; i += rt_cuda_block_threads) {
        T x[RT_OPERAND_COUNT];
        load_element(tile, uses, i, x);
        Formula::apply(k, uses, x);
        store_element(tile, uses, i, x);
    }
}

template <class Formula>
__global__ void __launch_bounds__(rt_cuda_block_threads, 4) apply(rt_batch batch) {
    const Tile tile = tile_of_block(batch);
    if (computes_in_double(tile.span))
        apply_tile<Formula, double>(batch, tile);
    else
        apply_tile<Formula, float>(batch, tile);
}

template <class Formula>
__global__ void __launch_bounds__(rt_cuda_block_threads) rehearse(rt_batch batch) {
    const Tile tile = tile_of_block(batch);
    const Constants<double> k(batch.constants[tile.span.row], tile.span.value_type);
    const unsigned uses = uses_of<Formula>(tile.span);
    uint64_t misfit = RT_NO_MISFIT;
    for (uint64_t i = threadIdx.x; i < tile.size; i += rt_cuda_block_threads) {
        double x[RT_OPERAND_COUNT];
        load_element(tile, uses, i, x);
        const double before = x[RT_VALUE];
        Formula::apply(k, uses, x);
#pragma unroll
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (holds_result(uses, operand))
                misfit = at_most(misfit, misfit_of(tile, i, operand, before, x[operand]));
    }
    misfit = reduce_block(misfit, [](uint64_t a, uint64_t b) { return at_most(a, b); });
    if (threadIdx.x == 0)
        batch.findings[blockIdx.x].misfit = misfit;
}

} // namespace

rt_cuda_kernel rt_cuda_formula_kernel(rt_task task, rt_formula formula) {
    rt_cuda_kernel kernel = nullptr;
    with_formula(formula, [&](auto chosen) {
        using Formula = decltype(chosen);
        kernel = task == RT_TASK_APPLY ? apply<Formula> : rehearse<Formula>;
    });
    return kernel;
}
