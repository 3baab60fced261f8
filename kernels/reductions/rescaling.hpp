// How a rule that looks at whole tensors runs its formula: once to measure it, and once more with
// constants that are the tensor's own.
//
// A factored tensor has no array for its second moment. The formula is given a buffer of estimates
// in its place, with constants that leave a second moment as it is. So it need not know of factors.
#pragma once

#include "kernels/reductions/estimates.hpp"
#include "kernels/rules/registry.hpp"

namespace {

// Calls `visit` with the rule that has this formula, if it is one that reduces.
template <class Visitor> inline void with_reducing_rule(uint32_t formula, Visitor visit) {
    const auto offer = [&]<class Rule>(Rule, uint32_t number) {
        if constexpr (reduces<Rule>)
            if (formula == number)
                visit(Rule{});
    };
    // NOLINTNEXTLINE(bugprone-macro-parentheses): a type
#define RT_OFFER(Rule) offer(Rule{}, formula_of_##Rule);
    RT_FOR_EACH_RULE(RT_OFFER)
#undef RT_OFFER
}

RT_INLINE rt_constants constants_for_formula(const Reduced &tensor) {
    rt_constants k = tensor.constants;
    if (tensor.is_factored())
        k.second_keep = 1, k.second_gain = 0;
    return k;
}

template <class Rule, class Stored>
RT_INLINE Estimates<Stored> estimates_of(const Reduced &tensor) {
    if constexpr (is_factored<Rule>)
        return {tensor.plan, Rule::least_row_mean(tensor.constants), tensor.span.exact != 0};
    else
        return {tensor.plan, 0, false};
}

// Makes a copy of a factored tensor's span read its second moment from `buffer`, which has the
// estimates from element `begin` on.
template <class Stored>
RT_INLINE void point_at_estimates(rt_span &span, const Stored *buffer, uint64_t begin) {
    // Loops add `begin` to every operand. NOLINTNEXTLINE(performance-no-int-to-ptr)
    span.operands[RT_SLOT] = reinterpret_cast<void *>(uintptr_t(buffer) - begin * sizeof(Stored));
    for (int slot = RT_FIRST_FACTOR_SLOT; slot < RT_SLOT_LIMIT; slot++)
        span.operands[RT_SLOT + slot] = nullptr;
}

// Adds one element to the sums. `x` has its operands, and its slots are changed.
template <class Rule, class T>
RT_INLINE void measure_element(const Constants<T> &k, unsigned uses, T *x, double &value_sum,
                               double &direction_sum) {
    T direction = direction_of<Rule>(k, uses, x[RT_GRADIENT], x[RT_VALUE], x + RT_SLOT);
    if constexpr (rescales_decay<Rule>)
        direction = multiply_add(k.learning_rate, direction, k.decoupled_decay * x[RT_VALUE]);
    value_sum = add_square(value_sum, x[RT_VALUE], 1);
    direction_sum = add_square(direction_sum, direction, 1);
}

// Returns the constants with which the formula is run on a tensor that has these sums.
template <class Rule> RT_INLINE rt_constants rescaled(const Reduced &tensor, rt_square_sums sums) {
    const double size = double(tensor.span.size);
    const double factor =
        Rule::rescale(tensor.constants, {sqrt(sums.value / size), sqrt(sums.direction / size)});
    rt_constants k = constants_for_formula(tensor);
    k.learning_rate *= factor;
    if constexpr (rescales_decay<Rule>)
        k.decoupled_decay *= factor;
    return k;
}

// The proof could not know the rescaled rate, which float32 may be too narrow for.
RT_INLINE bool needs_double(const rt_constants &rescaled) {
    const double rate = absolute(rescaled.learning_rate);
    return rate != 0 && !(rate >= FLT_MIN && rate <= FLT_MAX);
}

} // namespace
