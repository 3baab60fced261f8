// Finds the type of a format that is known only at run time.
#pragma once

#include "kernels/formats/formats.hpp"

namespace {

template <rt_format> struct Named;
#define RT_NAME_FORMAT(name, ...)                                                                  \
    template <> struct Named<name> {                                                               \
        using Format = __VA_ARGS__;                                                                \
    };
RT_NAME_FORMAT(RT_FLOAT64, Plain<double>)
RT_FOR_EACH_NARROW_FORMAT(RT_NAME_FORMAT)
#undef RT_NAME_FORMAT

// Sets of formats, a bit each, so that code is compiled only for those that it can meet.
constexpr unsigned wide_formats = 1 << RT_FLOAT32 | 1 << RT_FLOAT64;
constexpr unsigned float_formats = wide_formats | 1 << RT_BFLOAT16 | 1 << RT_FLOAT16;
constexpr unsigned remainder_formats =
    1 << RT_FORMAT_BFLOAT16_AND_INT16 | 1 << RT_FORMAT_BFLOAT16_AND_INT8 |
    1 << RT_FORMAT_FLOAT16_AND_INT16 | 1 << RT_FORMAT_FLOAT16_AND_INT8;
constexpr unsigned slot_formats =
    wide_formats | 1 << RT_FORMAT_STOCHASTIC_BFLOAT16 | 1 << RT_INT8 | 1 << RT_UINT8;
constexpr unsigned all_formats = float_formats | remainder_formats | slot_formats;

// Visits the type of `format`, which must be in the set.
template <unsigned Set, rt_format Candidate = 0, class Visitor>
RT_INLINE void with_format(rt_format format, Visitor visit) {
    constexpr bool is_last = Set >> Candidate == 1;
    if constexpr (Set >> Candidate & 1)
        if (is_last || format == Candidate)
            return visit(typename Named<Candidate>::Format{});
    if constexpr (!is_last)
        with_format<Set, Candidate + 1>(format, visit);
}

} // namespace
