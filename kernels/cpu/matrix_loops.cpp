// The CPU's passes over matrices. The build compiles this file once per instruction set, naming its
// one exported function through RT_RUN_MATRIX_PARTS.

// `map` also gathers matrices that are not dense. Those loops divide, and cannot be vectorised.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

#include "kernels/cpu/isa.h"
#include "kernels/float_mode.h"
#include "kernels/matrices/passes.hpp"

namespace {

// Transposes a square block of elements whose rows are 16 bytes long, in registers.
template <int Bytes> struct Block;
#define RT_BLOCK(Integer)                                                                          \
    template <> struct Block<sizeof(Integer)> {                                                    \
        typedef Integer Row __attribute__((vector_size(16)));                                      \
    }
RT_BLOCK(int16_t);
RT_BLOCK(int32_t);
RT_BLOCK(int64_t);
#undef RT_BLOCK

// The lanes of `a` and `b` in turn, from lane `First` of each.
template <int First, int... Lane, class Row> RT_INLINE Row interleave(Row a, Row b) {
    constexpr int lanes = sizeof a / sizeof a[0];
    if constexpr (sizeof...(Lane) < lanes)
        return interleave<First, Lane..., int(sizeof...(Lane))>(a, b);
    else
#ifdef __clang__
        return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * lanes)...);
#else
        return __builtin_shuffle(a, b, Row{(First + Lane / 2 + Lane % 2 * lanes)...});
#endif
}

template <class Element>
RT_INLINE void transpose_block(Element *to, const Element *from, uint64_t stride) {
    constexpr int side = 16 / sizeof(Element);
    typename Block<sizeof(Element)>::Row rows[side], next[side];
#pragma GCC unroll 8
    for (int i = 0; i < side; i++)
        memcpy(&rows[i], from + i * stride, sizeof rows[i]);
#pragma GCC unroll 4
    for (int round = 1; round < side; round *= 2) {
#pragma GCC unroll 4
        for (int i = 0; i < side / 2; i++) {
            next[2 * i] = interleave<0>(rows[i], rows[i + side / 2]);
            next[2 * i + 1] = interleave<side / 2>(rows[i], rows[i + side / 2]);
        }
#pragma GCC unroll 8
        for (int i = 0; i < side; i++)
            rows[i] = next[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < side; i++)
        memcpy(static_cast<void *>(to + i * stride), &rows[i], sizeof rows[i]);
}

struct Thread {
    template <class Load, class Store>
    static RT_INLINE void map(uint64_t size, Load load, Store store) {
#pragma omp simd
        for (uint64_t i = 0; i < size; i++)
            store(i, load(i));
    }

    // The order of the sum is fixed by these lanes, not by the vector width.
    template <class Term> static RT_INLINE double sum(uint64_t size, Term term) {
        constexpr uint64_t lanes = 32;
        double sums[lanes] = {}, total = 0;
        const uint64_t whole = size / lanes * lanes;
        for (uint64_t begin = 0; begin < whole; begin += lanes) {
#pragma omp simd
            for (uint64_t lane = 0; lane < lanes; lane++)
                sums[lane] += term(begin + lane);
        }
        for (uint64_t lane = 0; whole > 0 && lane < lanes; lane++)
            total += sums[lane];
        for (uint64_t i = whole; i < size; i++)
            total += term(i);
        return total;
    }

    static RT_INLINE void synchronize() {}

    // `rows` is a multiple of any block's side.
    template <class Element>
    static void transpose(Element *to, const Element *from, uint64_t rows, uint64_t columns,
                          uint64_t stride) {
        constexpr uint64_t side = 16 / sizeof(Element);
        const uint64_t whole = columns / side * side;
        for (uint64_t column = 0; column < whole; column += side)
            for (uint64_t row = 0; row < rows; row += side)
                transpose_block(to + row * stride + column, from + column * stride + row, stride);
        for (uint64_t column = whole; column < columns; column++)
            for (uint64_t row = 0; row < rows; row++)
                to[row * stride + column] = from[column * stride + row];
    }

    template <class Real> static RT_INLINE Real read(const Real &element) { return element; }
    template <class Codes> static RT_INLINE float read(const Half<Codes> &element) {
        return same_bits<float>(Half<Codes>::widen(int32_t(element.bits)));
    }

    template <class Real> static RT_INLINE void write(Real &element, Real x) { element = x; }
    template <class Codes> static RT_INLINE void write(Half<Codes> &element, float x) {
        element.bits = uint16_t(Half<Codes>::round(same_bits<int32_t>(x)));
    }
};

} // namespace

void RT_RUN_MATRIX_PARTS(const void *work, uint64_t begin, uint64_t end) {
    const rt_matrix_job &job = *static_cast<const rt_matrix_job *>(work);
    const rt_float_mode callers = rt_float_mode_enter();
    with_pass(job, [&]<rt_matrix_pass Pass, class Held, class Work> {
        for (uint64_t index = begin; index < end; index++)
            run_part<Thread, Pass, Held, Work>(job, index);
    });
    rt_float_mode_leave(callers);
}
