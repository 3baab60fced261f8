// Prefetching by hand, since the hardware's prefetcher starts afresh on every page and every small
// tensor. An address may lie past its array, which is harmless.
#pragma once

#include "kernels/scalar.hpp"

namespace {

RT_INLINE void prefetch(const void *base, uint64_t offset) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void *>(reinterpret_cast<uintptr_t>(base) + offset));
}

RT_INLINE void prefetch_after(const void *element) { prefetch(element, 512); }

// Against 512 bytes, 2 KiB measured 5% faster in the loops that apply a formula, and 20% in those
// that measure.
RT_INLINE void prefetch_far_after(const void *element) { prefetch(element, 2048); }

} // namespace
