// Runs a formula over each tile. One launch covers spans of every type and precision, so that no
// failure can fall between two parts of a write.
#include "kernels/cuda/groups.cuh"
#include "kernels/formulas.hpp"

namespace {

// Lets the compiler drop what a formula can never use.
template <class Formula> RT_INLINE unsigned uses_of(const rt_span &span) {
    return Formula::always | (span.uses & Formula::optional);
}

// The common case: whole 16-byte packs, all of the type that the formula computes in.
template <class T> RT_INLINE bool is_packed(const Tile &tile, unsigned uses) {
    bool packed = is_all_in<T>(tile.span) && tile.size % Pack<T>::size == 0;
#pragma unroll
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        packed &= !is_used(uses, operand) || is_pack_aligned(tile.elements<Plain<T>>(operand));
    return packed;
}

template <class Formula, class T, class Numbers>
RT_INLINE void apply_to_each(const Constants<T> &k, unsigned uses, Numbers *numbers) {
#pragma unroll
    for (int i = 0; i < Numbers::size; i++) {
        T x[RT_OPERAND_COUNT];
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            x[operand] = numbers[operand].of[i];
        Formula::apply(k, uses, x);
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            numbers[operand].of[i] = operand == RT_GRADIENT ? 0 : x[operand];
    }
}

template <class Formula, class T>
RT_INLINE void apply_packs(const rt_constants &constants, const Tile &tile) {
    const Constants<T> k = constants_of<T>(constants, tile.span);
    const unsigned uses = uses_of<Formula>(tile.span), count = unsigned(tile.size) / Pack<T>::size;
    Pack<T> *arrays[RT_OPERAND_COUNT] = {};
#pragma unroll
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        if (is_used(uses, operand))
            arrays[operand] = reinterpret_cast<Pack<T> *>(tile.elements<Plain<T>>(operand));

    for (unsigned i = threadIdx.x; i < count; i += rt_cuda_block_threads) {
        Pack<T> packs[RT_OPERAND_COUNT] = {};
#pragma unroll
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_read(uses, operand))
                packs[operand] = arrays[operand][i];
        apply_to_each<Formula>(k, uses, packs);
#pragma unroll
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            if (is_written(uses, operand))
                arrays[operand][i] = packs[operand];
    }
}

template <class Formula>
__device__ __noinline__ void apply_double_packs(const rt_constants &constants, const Tile tile) {
    apply_packs<Formula, double>(constants, tile);
}

// Calls visit(operand, format) for each operand that `is_wanted`. State is loaded on the host, so
// here only slots are compact.
template <int Operand = 0, class Visitor>
RT_INLINE void for_each_operand(const rt_span &span, unsigned uses,
                                bool (*is_wanted)(unsigned, int), Visitor visit) {
    constexpr unsigned families = Operand == RT_VALUE      ? with_halves | with_remainders
                                  : Operand == RT_GRADIENT ? with_halves
                                                           : with_compact;
    if (is_wanted(uses, Operand))
        with_format<families>(span.formats[Operand], [&](auto format) { visit(Operand, format); });
    if constexpr (Operand + 1 < RT_OPERAND_COUNT)
        for_each_operand<Operand + 1>(span, uses, is_wanted, visit);
}

template <class T>
RT_INLINE void load_groups(const Tile &tile, unsigned uses, Place place, Group<T> *numbers) {
    Fetched<T> fetched[RT_OPERAND_COUNT] = {};
    for_each_operand(tile.span, uses, is_read, [&](int operand, auto format) {
        fetched[operand].template fetch<decltype(format)>(tile, operand, place);
    });
    for_each_operand(tile.span, uses, is_read, [&](int operand, auto format) {
        numbers[operand] = fetched[operand].template decode<decltype(format)>();
    });
}

constexpr unsigned elements_per_round = rt_cuda_block_threads * group_size;

// Not inlined, so that the common case keeps its registers to itself. Every thread goes through
// every round, since the lanes of a block of int8 state agree on its scale.
template <class Formula, class T>
__device__ __noinline__ void apply_groups(const rt_constants &constants, const Tile tile) {
    const Constants<T> k = constants_of<T>(constants, tile.span);
    const unsigned uses = uses_of<Formula>(tile.span), size = unsigned(tile.size);
    const uint32_t random_key = uint32_t(constants.random_key);
    for (unsigned round = 0; round < size; round += elements_per_round) {
        const Place place(round + threadIdx.x * group_size, size);
        Group<T> numbers[RT_OPERAND_COUNT] = {};
        load_groups(tile, uses, place, numbers);
        apply_to_each<Formula>(k, uses, numbers);
        for_each_operand(tile.span, uses, is_written, [&](int operand, auto format) {
            store_group<decltype(format)>(tile, operand, place, numbers[operand], random_key);
        });
    }
}

template <class Formula>
__global__ void __launch_bounds__(rt_cuda_block_threads, 4) apply(rt_batch batch) {
    const Tile tile = tile_of_block(batch);
    const rt_constants &constants = batch.constants[tile.span.row];
    if (is_packed<double>(tile, uses_of<Formula>(tile.span)))
        apply_double_packs<Formula>(constants, tile);
    else if (computes_in_double(tile.span))
        apply_groups<Formula, double>(constants, tile);
    else if (is_packed<float>(tile, uses_of<Formula>(tile.span)))
        apply_packs<Formula, float>(constants, tile);
    else
        apply_groups<Formula, float>(constants, tile);
}

template <class Formula>
__global__ void __launch_bounds__(rt_cuda_block_threads) rehearse(rt_batch batch) {
    const Tile tile = tile_of_block(batch);
    const Constants<double> k = constants_of<double>(batch.constants[tile.span.row], tile.span);
    const unsigned uses = uses_of<Formula>(tile.span);
    uint64_t misfit = RT_NO_MISFIT;
    double largest = 0;
    for (uint64_t at = threadIdx.x * group_size; at < tile.size; at += elements_per_round) {
        Group<double> numbers[RT_OPERAND_COUNT] = {};
        load_groups(tile, uses, Place(at, tile.size), numbers);
        const Group<double> before = numbers[RT_VALUE];
        apply_to_each<Formula>(k, uses, numbers);
#pragma unroll
        for (int i = 0; i < group_size; i++) {
            for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
                if (holds_result(uses, operand) && at + i < tile.size)
                    misfit = at_most(misfit, misfit_of(tile, at + i, operand, before.of[i],
                                                       numbers[operand].of[i]));
            largest = at_least(largest, absolute(numbers[RT_VALUE].of[i]));
        }
    }
    misfit = reduce_block(misfit, [](uint64_t a, uint64_t b) { return at_most(a, b); });
    largest = reduce_block(largest, [](double a, double b) { return at_least(a, b); });
    if (threadIdx.x == 0)
        batch.findings[blockIdx.x].rehearsal = {largest, misfit};
}

} // namespace

// Only what the host asks of a device is compiled.
rt_cuda_kernel rt_cuda_formula_kernel(rt_task task, rt_formula formula) {
    rt_cuda_kernel kernel = nullptr;
    with_formula(formula, [&]<class Formula>(Formula) {
        if constexpr (Formula::is_rehearsed)
            if (task == RT_TASK_REHEARSE)
                kernel = rehearse<Formula>;
        if constexpr (Formula::is_applied_on_devices)
            if (task == RT_TASK_APPLY)
                kernel = apply<Formula>;
    });
    return kernel;
}
