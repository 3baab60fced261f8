// Every rule. The C ABI, the three backends and the bindings all follow from this list.
#pragma once

#include "kernels/rules/adafactor.hpp"
#include "kernels/rules/adagrad.hpp"
#include "kernels/rules/adam.hpp"
#include "kernels/rules/lion.hpp"
#include "kernels/rules/muon.hpp"
#include "kernels/rules/rmsprop.hpp"
#include "kernels/rules/schedule_free.hpp"
#include "kernels/rules/sgd.hpp"

// Add at the end: the order gives the numbers in rt_rule.
#define RT_FOR_EACH_RULE(X)                                                                        \
    X(Adam) X(Sgd) X(RmsProp) X(Lion) X(Adagrad) X(ScheduleFree) X(Muon) X(Adafactor)

namespace {

#define RT_NUMBER(Rule) formula_of_##Rule,
enum { last_helper_formula = RT_FORMULA_FIRST_RULE - 1, RT_FOR_EACH_RULE(RT_NUMBER) };
#undef RT_NUMBER

// Calls `visit` with the rule that has this formula's number, if there is one.
template <class Visitor> RT_INLINE void with_rule(uint32_t formula, Visitor visit) {
    switch (formula) {
#define RT_VISIT(Rule)                                                                             \
    case formula_of_##Rule: return visit(Rule{}); /* NOLINT(bugprone-macro-parentheses): a type */
        RT_FOR_EACH_RULE(RT_VISIT)
#undef RT_VISIT
    default: return;
    }
}

} // namespace
