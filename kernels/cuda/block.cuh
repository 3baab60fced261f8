// What the kernels share. A block works on one tile.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/kernels.hpp"
#include "kernels/tiles.hpp"

namespace {

constexpr unsigned warp_size = 32, warps_per_block = rt_cuda_block_threads / warp_size;

RT_INLINE Tile tile_of_block(const rt_batch &batch) {
    return tile_of_span(*span_of_tile(batch, blockIdx.x), blockIdx.x);
}

template <class T, class Combine> RT_INLINE T reduce_warp(T x, unsigned lanes, Combine combine) {
    for (unsigned distance = lanes / 2; distance > 0; distance /= 2)
        x = combine(x, __shfl_xor_sync(~0U, x, distance));
    return x;
}

// Combines all threads' `x` in a fixed order. A kernel may call each instantiation once.
template <class T, class Combine> RT_INLINE T reduce_block(T x, Combine combine) {
    __shared__ T of_warp[warps_per_block];
    x = reduce_warp(x, warp_size, combine);
    if (threadIdx.x % warp_size == 0)
        of_warp[threadIdx.x / warp_size] = x;
    __syncthreads();
    return reduce_warp(of_warp[threadIdx.x % warps_per_block], warps_per_block, combine);
}

} // namespace
