// Applies or rehearses a formula on one tile, with a whole block.
#pragma once

#include "kernels/average.hpp"
#include "kernels/cuda/groups.cuh"
#include "kernels/formulas.hpp"
#include "kernels/magnitude.hpp"

namespace {

// Lets the compiler drop what a formula can never use.
template <class Formula> RT_INLINE unsigned uses_of(const rt_span &span) {
    return Formula::always | (span.uses & Formula::optional);
}

template <class Formula> constexpr bool is_rule = Formula::optional & RT_CLEARS_GRADIENT;

// The slot that eval mode adds to the values, which is bfloat16 where the others are int8.
template <class Formula> constexpr int evaluated_operand = -1;
template <class Rule>
    requires requires { Rule::evaluation; }
constexpr int evaluated_operand<Stepping<Rule>> = RT_SLOT + Rule::evaluation.slot;

// A layout says which formats each operand may be in. This one takes any span. A formula that is
// not a rule may be given an array of any format in the gradient's place.
template <class Formula> struct AnyLayout {
    using Place = AnyPlace;

    static RT_INLINE constexpr unsigned formats(int operand) {
        if (operand == RT_VALUE)
            return (is_rule<Formula> ? wide_formats : float_formats) | remainder_formats;
        if (operand == RT_GRADIENT)
            return is_rule<Formula> ? float_formats : all_formats;
        return slot_formats;
    }
};

// The common layouts get their own code, for whole warps of aligned groups, because choosing
// formats at run time takes as long as moving the bytes.
template <class Formula, rt_format Value, rt_format Gradient, rt_format Slot> struct FixedLayout {
    using Place = WholePlace;

    static RT_INLINE constexpr unsigned formats(int operand) {
        if (operand < RT_SLOT)
            return 1U << (operand == RT_VALUE ? Value : Gradient);
        if (is_rule<Formula> && is_input_slot(Formula::always, operand)) // a direction
            return Value == RT_FLOAT64 ? 1U << RT_FLOAT64 : 1U << RT_FORMAT_STOCHASTIC_BFLOAT16;
        if (Slot == RT_INT8 && operand == evaluated_operand<Formula>)
            return 1U << RT_FORMAT_STOCHASTIC_BFLOAT16;
        return 1U << (Slot == RT_INT8 && is_read(Formula::squares, operand) ? rt_format(RT_UINT8)
                                                                            : Slot);
    }
};

// Calls visit(operand, format) for each operand that `is_wanted`.
template <class Layout, int Operand = 0, class Visitor>
RT_INLINE void for_each_operand(const rt_span &span, unsigned uses,
                                bool (*is_wanted)(unsigned, int), Visitor visit) {
    if (is_wanted(uses, Operand))
        with_format<Layout::formats(Operand)>(span.formats[Operand],
                                              [&](auto format) { visit(Operand, format); });
    if constexpr (Operand + 1 < RT_OPERAND_COUNT)
        for_each_operand<Layout, Operand + 1>(span, uses, is_wanted, visit);
}

template <class Layout, class T>
RT_INLINE void load_groups(const Tile &tile, unsigned uses, typename Layout::Place place,
                           Group<T> *numbers) {
    for_each_operand<Layout>(tile.span, uses, is_read, [&](int operand, auto format) {
        numbers[operand] = load_group<decltype(format), T>(tile, operand, place);
    });
}

template <class Formula, class T>
RT_INLINE void apply_to_each(const Constants<T> &k, unsigned uses, Group<T> *numbers) {
#pragma unroll
    for (int i = 0; i < group_size; i++) {
        T x[RT_OPERAND_COUNT];
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            x[operand] = numbers[operand].of[i];
        Formula::apply(k, uses, x);
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            numbers[operand].of[i] = operand == RT_GRADIENT ? 0 : x[operand];
    }
}

template <class Stored, class Place, class T>
RT_INLINE void advance_averages(const rt_constants &constants, const Tile &tile, Place place,
                                const Group<T> &values) {
    const Stored keep = Stored(constants.average_keep), gain = Stored(constants.average_gain);
    Stored *const average = static_cast<Stored *>(tile.span.average) + tile.begin;
    Group<Stored> group = place.read(average);
    for (int i = 0; i < group_size; i++)
        group.of[i] = advance_average(keep, gain, group.of[i], Stored(values.of[i]));
    place.write(average, group);
}

constexpr unsigned elements_per_warp = warp_size * group_size;

// A warp stays together, since the lanes of a block of int8 state agree on its scale.
// Not inlined, so that each layout has all the registers to itself.
template <class Formula, class Layout, class T>
__device__ __noinline__ void apply_tile(const rt_constants &constants, const Tile tile) {
    const rt_span &span = tile.span;
    const Constants<T> k = constants_of<T>(constants, span);
    const uint32_t random_key = uint32_t(constants.random_key);
    const unsigned uses = uses_of<Formula>(span), size = unsigned(tile.size);
    const unsigned end = (size + elements_per_warp - 1) / elements_per_warp * elements_per_warp;
    for (unsigned at = threadIdx.x * group_size; at < end; at += elements_per_round) {
        const typename Layout::Place place = {at, size};
        Group<T> numbers[RT_OPERAND_COUNT] = {};
        load_groups<Layout>(tile, uses, place, numbers);
        apply_to_each<Formula>(k, uses, numbers);
        for_each_operand<Layout>(span, uses, is_written, [&](int operand, auto format) {
            store_group<decltype(format)>(tile, operand, place, numbers[operand], random_key);
        });
        // The average comes last, so that it can reuse the registers that held the slots.
        if (is_rule<Formula> && span.uses & RT_KEEPS_AVERAGE) {
            if (sizeof(T) == 8 && span.formats[RT_VALUE] == RT_FLOAT64)
                advance_averages<T>(constants, tile, place, numbers[RT_VALUE]);
            else
                advance_averages<float>(constants, tile, place, numbers[RT_VALUE]);
        }
    }
}

RT_INLINE bool has_whole_warps(const Tile &tile) {
    uintptr_t addresses = uintptr_t(tile.span.extras[RT_VALUE]) |
                          uintptr_t(tile.span.extras[RT_GRADIENT]) | uintptr_t(tile.span.average);
    for (const void *operand : tile.span.operands)
        addresses |= uintptr_t(operand);
    return addresses % 16 == 0 && tile.size % elements_per_warp == 0;
}

// Applies the formula if the span has this layout. The first slot decides the others' formats.
template <class Formula, rt_format Value, rt_format Gradient, rt_format Slot>
RT_INLINE bool try_layout(const rt_constants &constants, const Tile &tile) {
    using Layout = FixedLayout<Formula, Value, Gradient, Slot>;
    const rt_span &span = tile.span;
    constexpr bool has_slots = is_rule<Formula> || is_read(Formula::always, RT_SLOT);
    const bool suits =
        span.formats[RT_VALUE] == Value &&
        (span.formats[RT_GRADIENT] == Gradient || !is_read(span.uses, RT_GRADIENT)) &&
        (!has_slots || Layout::formats(RT_SLOT) >> span.formats[RT_SLOT] & 1);
    if (suits)
        apply_tile<Formula, Layout, Wide<typename Named<Value>::Format::Element>>(constants, tile);
    return suits;
}

template <class Formula, rt_format Value, rt_format WithInt8, rt_format Gradient>
RT_INLINE bool try_precisions(const rt_constants &constants, const Tile &tile) {
    return try_layout<Formula, Value, Gradient, RT_FLOAT32>(constants, tile) ||
           try_layout<Formula, Value, Gradient, RT_FORMAT_STOCHASTIC_BFLOAT16>(constants, tile) ||
           try_layout<Formula, WithInt8, Gradient, RT_INT8>(constants, tile);
}

template <class Formula> RT_INLINE bool try_usual_layouts(const rt_constants &k, const Tile &tile) {
    if constexpr (is_rule<Formula>)
        return try_precisions<Formula, RT_FLOAT32, RT_FLOAT32, RT_FLOAT32>(k, tile) ||
               try_precisions<Formula, RT_FORMAT_BFLOAT16_AND_INT16, RT_FORMAT_BFLOAT16_AND_INT8,
                              RT_BFLOAT16>(k, tile) ||
               try_layout<Formula, RT_FORMAT_FLOAT16_AND_INT16, RT_FLOAT16, RT_FLOAT32>(k, tile);
    else if constexpr (is_read(Formula::always, RT_SLOT)) // the look-ahead
        return try_precisions<Formula, RT_BFLOAT16, RT_BFLOAT16, RT_FLOAT32>(k, tile) ||
               try_precisions<Formula, RT_BFLOAT16, RT_BFLOAT16, RT_BFLOAT16>(k, tile);
    else
        return try_layout<Formula, RT_FLOAT32, RT_FLOAT32, RT_FLOAT32>(k, tile) ||
               try_layout<Formula, RT_BFLOAT16, RT_BFLOAT16, RT_FLOAT32>(k, tile) ||
               try_layout<Formula, RT_FLOAT32, RT_FORMAT_BFLOAT16_AND_INT16, RT_FLOAT32>(k, tile);
}

template <class Formula>
RT_INLINE void apply_in_any_layout(const rt_constants &constants, const Tile &tile) {
    if (has_whole_warps(tile) &&
        ((!tile.span.exact && try_usual_layouts<Formula>(constants, tile)) ||
         try_layout<Formula, RT_FLOAT64, RT_FLOAT64, RT_FLOAT64>(constants, tile)))
        return;
    if (computes_in_double(tile.span))
        apply_tile<Formula, AnyLayout<Formula>, double>(constants, tile);
    else
        apply_tile<Formula, AnyLayout<Formula>, float>(constants, tile);
}

// Returns what this thread found.
template <class Formula>
RT_INLINE rt_finding rehearse_tile(const rt_constants &constants, const Tile &tile) {
    const Constants<double> k = constants_of<double>(constants, tile.span);
    const unsigned uses = uses_of<Formula>(tile.span);
    uint64_t misfit = RT_NO_MISFIT;
    double largest = 0;
    for (uint64_t at = threadIdx.x * group_size; at < tile.size; at += elements_per_round) {
        Group<double> numbers[RT_OPERAND_COUNT] = {};
        load_groups<AnyLayout<Formula>>(tile, uses, {at, tile.size}, numbers);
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
    rt_finding found;
    found.rehearsal = {largest, misfit};
    return found;
}

RT_INLINE void report_rehearsal(const rt_batch &batch, const rt_finding &own) {
    auto [largest, misfit] = own.rehearsal;
    misfit = reduce_block(misfit, [](uint64_t a, uint64_t b) { return at_most(a, b); });
    largest = reduce_block(largest, [](double a, double b) { return at_least(a, b); });
    if (threadIdx.x == 0)
        batch.findings[blockIdx.x].rehearsal = {largest, misfit};
}

} // namespace
