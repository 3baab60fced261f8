// Every formula that a backend runs: the rules, and the small ones behind the helpers.
#pragma once

#include "kernels/rules/registry.hpp"

namespace {

enum class Use { rehearsed, applied_on_host, applied_anywhere, rehearsed_and_applied };

#define RT_HELPER(Always, Optional, use)                                                           \
    static RT_CONSTANT unsigned always = (Always), optional = (Optional), squares = 0;             \
    static RT_CONSTANT bool may_flush_subnormals = false;                                          \
    static RT_CONSTANT bool is_rehearsed =                                                         \
        Use::use == Use::rehearsed || Use::use == Use::rehearsed_and_applied;                      \
    static RT_CONSTANT bool is_applied_on_devices = Use::use >= Use::applied_anywhere

// keep * value + gain * gradient. Leaving terms out zeroes, scales or copies.
struct Blend {
    RT_HELPER(0, RT_READS_VALUE | RT_READS_GRADIENT, rehearsed_and_applied);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned uses, RT_THREAD T *x) {
        const T keep = k.own[RT_BLEND_KEEP], gain = k.own[RT_BLEND_GAIN];
        if (uses == (RT_READS_VALUE | RT_READS_GRADIENT))
            x[RT_VALUE] = blend(keep, x[RT_VALUE], gain, x[RT_GRADIENT]);
        else if (uses == RT_READS_GRADIENT)
            x[RT_VALUE] = gain * x[RT_GRADIENT];
        else
            x[RT_VALUE] = uses == RT_READS_VALUE ? keep * x[RT_VALUE] : T(0);
    }
};

struct Clamp {
    RT_HELPER(RT_READS_VALUE, 0, applied_anywhere);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned, RT_THREAD T *x) {
        const T limit = k.own[RT_CLAMP_LIMIT];
        x[RT_VALUE] = at_most(at_least(x[RT_VALUE], -limit), limit);
    }
};

// Copies second moments as a step would have stored them.
struct CopySquares {
    RT_HELPER(RT_READS_GRADIENT, 0, applied_on_host);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned, RT_THREAD T *x) {
        x[RT_VALUE] = at_least(x[RT_GRADIENT], x[RT_GRADIENT] > 0 ? k.smallest_normal : T(0));
    }
};

// A first moment over the square root of a second. Rehearsing it finds the largest such ratio.
struct MomentRatio {
    RT_HELPER(RT_USES_SLOT_0 | RT_USES_SLOT_1, 0, rehearsed);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &, unsigned, RT_THREAD T *x) {
        x[RT_VALUE] = x[RT_SLOT] != 0 ? x[RT_SLOT] / square_root(x[RT_SLOT + 1]) : T(0);
    }
};

// What Muon orthogonalises, from a gradient and the momentum, under the constants of its step.
struct LookAhead {
    RT_HELPER(RT_READS_GRADIENT | RT_USES_SLOT_0 | RT_ONLY_READS_LAST_SLOT, 0, applied_anywhere);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned, RT_THREAD T *x) {
        x[RT_VALUE] = Muon::look_ahead(k, x[RT_SLOT], k.gradient_scale * x[RT_GRADIENT]);
    }
};

// Calls `visit` with the formula that has this number.
template <class Visitor> inline void with_formula(uint32_t formula, Visitor visit) {
    switch (formula) {
    case RT_FORMULA_BLEND: return visit(Blend{});
    case RT_FORMULA_CLAMP: return visit(Clamp{});
    case RT_FORMULA_COPY_SQUARES: return visit(CopySquares{});
    case RT_FORMULA_MOMENT_RATIO: return visit(MomentRatio{});
    case RT_FORMULA_LOOK_AHEAD: return visit(LookAhead{});
#define RT_VISIT(Rule)                                                                             \
    case formula_of_##Rule: return visit(Stepping<Rule>{});
        RT_FOR_EACH_RULE(RT_VISIT)
#undef RT_VISIT
    default: return;
    }
}

} // namespace
