// SGD. capi/rules/sgd.c fills in the constants and bounds the intermediates.
#pragma once

#include "kernels/rules/rule.hpp"

namespace {

struct Sgd {
    RT_RULE(0, RT_USES_SLOT_0, 0);

    template <class T>
    static RT_INLINE void apply(const RT_THREAD Constants<T> &k, unsigned uses, RT_THREAD T *x) {
        T direction = effective_gradient(k, x);
        if (uses & RT_USES_SLOT_0) {
            const T buffer = advance_first_moment(k, x[RT_SLOT], direction);
            const bool nesterov = k.momentum != 0;
            direction = nesterov ? multiply_add(k.momentum, buffer, direction) : buffer;
        }
        descend(k, x[RT_VALUE], direction);
    }
};

} // namespace
