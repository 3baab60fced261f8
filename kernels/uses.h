/* What a span's `uses` say about each operand, for kernels and host code alike. */
#ifndef RT_USES_H
#define RT_USES_H

#ifdef __cplusplus
#include "kernels/scalar.hpp"
#define RT_PREDICATE static RT_INLINE constexpr bool
#else
#include <stdbool.h>

#include "kernels/batch.h"
#define RT_PREDICATE static inline bool
#endif

RT_PREDICATE is_read(unsigned uses, int operand) { return uses >> operand & 1; }

RT_PREDICATE is_used(unsigned uses, int operand) {
    return operand == RT_VALUE || is_read(uses, operand);
}

RT_PREDICATE is_input_slot(unsigned uses, int operand) {
    return uses & RT_ONLY_READS_LAST_SLOT &&
           (uses & ((1U << RT_OPERAND_COUNT) - 1)) >> operand == 1;
}

RT_PREDICATE holds_result(unsigned uses, int operand) {
    return operand != RT_GRADIENT && is_used(uses, operand) && !is_input_slot(uses, operand);
}

RT_PREDICATE is_written(unsigned uses, int operand) {
    return operand == RT_GRADIENT ? uses & RT_CLEARS_GRADIENT : holds_result(uses, operand);
}

#endif
