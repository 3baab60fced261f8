// Sums a tile of lines with a block. A team of threads shares each line, in a fixed order.
#pragma once

#include "kernels/cuda/block.cuh"
#include "kernels/reductions/lines.hpp"

namespace {

// Elements `member`, `member + team` and so on of the tile's part of a line.
template <class Terms>
RT_INLINE double sum_share_of_line(const rt_lines &lines, const LineTile &tile, Terms terms,
                                   uint64_t line, unsigned member, unsigned team) {
    const uint64_t step = team * lines.stride;
    uint64_t at = start_of_line(lines, line) + (tile.begin + member) * lines.stride;
    double sum = 0;
#pragma unroll 8
    for (uint64_t i = member; i < tile.length; i += team, at += step)
        sum = terms.add(sum, at);
    return sum;
}

// For lines whose own elements are neighbours, and for short ones: a team is part of a warp.
template <class Terms, class Results>
RT_INLINE void sum_within_warps(const rt_lines &lines, const LineTile &tile, Terms terms,
                                const Results &results) {
    unsigned team = 1;
    while (lines.stride == 1 && team < warp_size && 8 * team <= tile.length)
        team *= 2;
    const unsigned member = threadIdx.x % team;
    for (uint64_t done = 0; done < tile.line_count; done += rt_cuda_block_threads / team) {
        const uint64_t own = done + threadIdx.x / team, line = tile.first_line + own;
        const bool has_line = own < tile.line_count;
        double sum = has_line ? sum_share_of_line(lines, tile, terms, line, member, team) : 0;
        sum = reduce_warp(sum, team, [](double a, double b) { return a + b; });
        if (has_line && member == 0)
            results.store(line, 1, &sum, terms);
    }
}

// For long lines that lie side by side: a warp reads neighbouring lines, and a team is the same
// lane of every warp.
template <class Terms, class Results>
RT_INLINE void sum_across_warps(const rt_lines &lines, const LineTile &tile, Terms terms,
                                const Results &results, double *of_thread) {
    const unsigned lane = threadIdx.x % warp_size, warp = threadIdx.x / warp_size;
    for (uint64_t done = 0; done < tile.line_count; done += warp_size) {
        const uint64_t line = tile.first_line + done + lane;
        const bool has_line = done + lane < tile.line_count;
        of_thread[threadIdx.x] =
            has_line ? sum_share_of_line(lines, tile, terms, line, warp, warps_per_block) : 0;
        __syncthreads();
        if (has_line && warp == 0) {
            double sum = 0;
            for (unsigned member = 0; member < warps_per_block; member++)
                sum += of_thread[member * warp_size + lane];
            results.store(line, 1, &sum, terms);
        }
        __syncthreads();
    }
}

// `shared` has room for a double per thread.
template <class Stored>
__device__ __noinline__ void sum_lines(const Reduced tensor, const LineTile whole, double *shared) {
    with_terms<Stored>(tensor, whole, [&](const rt_lines lines, auto &tile, auto terms, auto &to) {
        if (lines.stride > 1 && tile.length >= 8 * warps_per_block)
            sum_across_warps(lines, tile, terms, to, shared);
        else
            sum_within_warps(lines, tile, terms, to);
    });
}

} // namespace
