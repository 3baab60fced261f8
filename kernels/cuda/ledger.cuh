// Looking things up in a ledger, on the device.
#pragma once

#include "kernels/cuda/block.cuh"
#include "kernels/step/ledger.h"

namespace {

template <class T> struct Run {
    T *first, *last;

    RT_INLINE T *begin() const { return first; }
    RT_INLINE T *end() const { return last; }
    RT_INLINE uint64_t size() const { return last - first; }
};

RT_INLINE Run<rt_span> spans_of(const rt_ledger &ledger, int pass, uint64_t tensor) {
    const rt_entry *entry = ledger.entries + tensor;
    return {ledger.spans[pass] + entry[0].first_span[pass],
            ledger.spans[pass] + entry[1].first_span[pass]};
}

// None if the pass left the span out.
RT_INLINE Run<const rt_finding> findings_of(const rt_ledger &ledger, int pass,
                                            const rt_span &span) {
    const rt_finding *first = ledger.findings[pass] + span.first_tile;
    return {first, first + (span.is_idle ? 0 : rt_tile_count(&span))};
}

RT_INLINE const rt_terms &terms_of(const rt_ledger &ledger, uint64_t tensor) {
    return ledger.terms[ledger.entries[tensor].group];
}

// Absent if the options have the tensor's learning_rate_scale.
RT_INLINE rt_reference rate_scale_of(const rt_errand &errand, uint64_t tensor) {
    const rt_ledger &ledger = errand.ledger;
    return errand.has_group_rates ? ledger.posted[ledger.count + ledger.entries[tensor].group] : 0;
}

RT_INLINE double *tally_of(const rt_errand &errand) {
    return errand.tally ? errand.tally : errand.ledger.draft->tally;
}

RT_INLINE double number_at(rt_reference array, uint64_t index = 0) {
    const void *element = rt_element_of(array, index);
    switch (rt_type_of(array)) {
    case RT_FLOAT32: return *static_cast<const float *>(element);
    case RT_FLOAT64: return *static_cast<const double *>(element);
    case RT_FLOAT16: return float(*static_cast<const Float16 *>(element));
    default: return float(*static_cast<const BFloat16 *>(element));
    }
}

} // namespace
