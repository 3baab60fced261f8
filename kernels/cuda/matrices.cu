// The passes over matrices, with a block for each part.
#include "kernels/cuda/matrices.hpp"

#include "kernels/cuda/block.cuh"
#include "kernels/matrices/passes.hpp"

namespace {

struct Block {
    // Each thread starts this many loads before it needs the first, to hide their latency.
    static constexpr unsigned depth = 8, round = depth * rt_cuda_block_threads;

    template <class Load, class Store>
    static RT_INLINE void map(uint64_t size, Load load, Store store) {
        const uint64_t whole = size / round * round;
        for (uint64_t at = threadIdx.x; at < whole; at += round) {
            decltype(load(0)) loaded[depth];
#pragma unroll
            for (unsigned i = 0; i < depth; i++)
                loaded[i] = load(at + i * rt_cuda_block_threads);
#pragma unroll
            for (unsigned i = 0; i < depth; i++)
                store(at + i * rt_cuda_block_threads, loaded[i]);
        }
        for (uint64_t at = whole + threadIdx.x; at < size; at += rt_cuda_block_threads)
            store(at, load(at));
    }

    template <class Term> static RT_INLINE double sum(uint64_t size, Term term) {
        double own = 0;
        map(size, term, [&](uint64_t, double x) { own += x; });
        const double total = reduce_block(own, [](double a, double b) { return a + b; });
        synchronize(); // the next sum may use the same shared memory
        return total;
    }

    static RT_INLINE void synchronize() { __syncthreads(); }

    // Square patches are read across their rows, so each cache line is used in full.
    template <class Element>
    static RT_INLINE void transpose(Element *to, const Element *from, uint64_t rows,
                                    uint64_t columns, uint64_t stride) {
        for (uint64_t column = threadIdx.x % warp_size; column < columns; column += warp_size)
            for (uint64_t row = threadIdx.x / warp_size; row < rows; row += warps_per_block)
                to[row * stride + column] = from[column * stride + row];
    }

    template <class Element> static RT_INLINE Wide<Element> read(Element element) {
        return element;
    }

    template <class Element> static RT_INLINE void write(Element &element, Wide<Element> x) {
        element = Element(x);
    }

#ifdef __CUDA_ARCH__
    // One instruction each, where the portable conversions would take longer than the memory does.
    static RT_INLINE float read(Float16 element) {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(element.bits));
        return x;
    }

    static RT_INLINE void write(Float16 &element, float x) {
        uint16_t bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        element.bits = bits;
    }
#endif
};

template <rt_matrix_pass Pass, class Held, class Work>
__global__ void __launch_bounds__(rt_cuda_block_threads) pass_over_matrices(rt_matrix_job job) {
    run_part<Block, Pass, Held, Work>(job, blockIdx.x);
}

} // namespace

cudaError_t rt_cuda_launch_matrix_job(rt_matrix_job job, cudaStream_t stream) {
    void (*kernel)(rt_matrix_job) = nullptr;
    with_pass(job, [&]<rt_matrix_pass Pass, class Held, class Work>() {
        kernel = pass_over_matrices<Pass, Held, Work>;
    });
    void *arguments[] = {&job};
    return cudaLaunchKernel(kernel, unsigned(job.count * rt_parts_per_matrix(&job)),
                            rt_cuda_block_threads, arguments, 0, stream);
}
