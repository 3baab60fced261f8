#pragma once

#include "kernels/scalar.hpp"

namespace {

// The hardware's prefetcher starts afresh on every page and every small tensor. The address may lie
// past the array, which is harmless.
RT_INLINE void prefetch_after(const void *element) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void *>(reinterpret_cast<uintptr_t>(element) + 512));
}

} // namespace
