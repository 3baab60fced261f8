// Sums rows or columns ("lines"), in an order that does not depend on the vector width.
#pragma once

#include "kernels/cpu/prefetch.hpp"
#include "kernels/reductions/lines.hpp"

namespace {

// Most convolutions have 3 x 3 kernels. Lines of that length get loops of their own, since a loop
// whose length is known only at run time takes several times as long.
constexpr uint64_t usual_side = 3;

template <uint64_t Width> RT_INLINE double fold(const double *lanes) {
    if constexpr (Width == 1) {
        return lanes[0];
    } else {
        double halved[Width / 2];
#pragma omp simd
        for (uint64_t lane = 0; lane < Width / 2; lane++)
            halved[lane] = lanes[lane] + lanes[lane + Width / 2];
        return fold<Width / 2>(halved);
    }
}

template <class Terms> RT_INLINE double sum_neighbours(Terms terms, uint64_t at, uint64_t length) {
    constexpr uint64_t width = 32;
    double sum = 0;
    uint64_t i = 0;
    if (length >= width) {
        double lanes[width] = {};
        for (; i + width <= length; i += width) {
            prefetch_far_after(terms.data + at + i), prefetch_far_after(terms.data + at + i + 16);
#pragma omp simd
            for (uint64_t lane = 0; lane < width; lane++)
                lanes[lane] = terms.add(lanes[lane], at + i + lane);
        }
        sum = fold<width>(lanes);
    }
    for (; i < length; i++)
        sum = terms.add(sum, at + i);
    return sum;
}

// Adds `Layers` elements of each of `count` lines that lie side by side.
template <uint64_t Layers, class Terms>
RT_INLINE void add_layers(Terms terms, uint64_t at, uint64_t stride, uint64_t count,
                          double *__restrict sums) {
#pragma omp simd
    for (uint64_t line = 0; line < count; line++) {
        double sum = sums[line];
#pragma GCC unroll 8
        for (uint64_t layer = 0; layer < Layers; layer++)
            sum = terms.add(sum, at + layer * stride + line);
        sums[line] = sum;
    }
}

template <class Terms>
RT_INLINE void sum_side_by_side(Terms terms, uint64_t at, uint64_t stride, uint64_t length,
                                uint64_t count, double *sums) {
    uint64_t layer = 0;
    for (; layer + 4 <= length; layer += 4)
        add_layers<4>(terms, at + layer * stride, stride, count, sums);
    for (; layer < length; layer++)
        add_layers<1>(terms, at + layer * stride, stride, count, sums);
}

// `count` is a multiple of `Stride`.
template <uint64_t Stride, class Terms>
RT_INLINE void sum_usual_lines(Terms terms, uint64_t at, uint64_t count, double *__restrict sums) {
#pragma omp simd
    for (uint64_t block = 0; block < count / Stride; block++)
#pragma GCC unroll 4
        for (uint64_t line = 0; line < Stride; line++) {
            double sum = 0;
#pragma GCC unroll 4
            for (uint64_t i = 0; i < usual_side; i++)
                sum = terms.add(sum, at + (block * usual_side + i) * Stride + line);
            sums[block * Stride + line] = sum;
        }
}

// Sums up to `most` lines from `line` on, and returns how many.
template <class Terms>
uint64_t sum_some_lines(const rt_lines &lines, const LineTile &tile, Terms terms, uint64_t line,
                        uint64_t most, double *sums) {
    const uint64_t stride = lines.stride, length = tile.length;
    uint64_t at = start_of_line(lines, line) + tile.begin * stride, across = line % stride;
    if (lines.length == usual_side && stride == 1) {
        sum_usual_lines<1>(terms, at, most, sums);
    } else if (lines.length == usual_side && stride == usual_side && most >= stride && !across) {
        most -= most % stride;
        sum_usual_lines<usual_side>(terms, at, most, sums);
    } else if (stride == 1) {
        for (uint64_t i = 0; i < most; i++)
            sums[i] = sum_neighbours(terms, at + i * lines.length, length);
    } else {
        if (across > 0) // the next call then starts at a whole block
            most = at_most(most, stride - across);
        memset(sums, 0, most * sizeof *sums);
        for (uint64_t done = 0; done < most; done += stride, at += lines.length * stride)
            sum_side_by_side(terms, at, stride, length, at_most(most - done, stride), sums + done);
    }
    return most;
}

template <class Stored> void sum_lines(const Reduced &tensor, const LineTile &whole) {
    with_terms<Stored>(tensor, whole, [](auto &lines, auto &tile, auto terms, auto &results) {
        constexpr uint64_t most = 1024;
        alignas(64) double sums[most];
        for (uint64_t done = 0, count = 0; done < tile.line_count; done += count) {
            const uint64_t line = tile.first_line + done, left = tile.line_count - done;
            count = sum_some_lines(lines, tile, terms, line, at_most(left, most), sums);
            results.store(line, count, sums, terms);
        }
    });
}

// Sums `Layers` lines of `width` neighbours, which are `stride` apart, and adds them to the sums of
// the lines that cross them.
template <uint64_t Layers, class Terms>
RT_INLINE void sum_both_ways(Terms terms, uint64_t at, uint64_t stride, uint64_t width,
                             double *__restrict along, double *__restrict across) {
    constexpr uint64_t lane_count = 16;
    double lanes[Layers][lane_count] = {};
    const auto add = [&](uint64_t begin, uint64_t count) __attribute__((always_inline)) {
#pragma omp simd
        for (uint64_t lane = 0; lane < count; lane++) {
            double sum = across[begin + lane];
#pragma GCC unroll 8
            for (uint64_t layer = 0; layer < Layers; layer++) {
                const uint64_t element = at + layer * stride + begin + lane;
                lanes[layer][lane] = terms.add(lanes[layer][lane], element);
                sum = terms.add(sum, element);
            }
            across[begin + lane] = sum;
        }
    };
    const uint64_t whole = width / lane_count * lane_count;
    for (uint64_t begin = 0; begin < whole; begin += lane_count) {
#pragma GCC unroll 8
        for (uint64_t layer = 0; layer < Layers; layer++)
            prefetch(terms.data + at + begin, (Layers + layer) * stride * sizeof *terms.data);
        add(begin, lane_count);
    }
    add(whole, width - whole);
#pragma GCC unroll 8
    for (uint64_t layer = 0; layer < Layers; layer++)
        along[layer] = fold<lane_count>(lanes[layer]);
}

template <class Stored> void sum_block(const Reduced &tensor, uint64_t tile) {
    const int inner_kind = tensor.plan.lines[RT_ROWS].stride == 1 ? RT_ROWS : RT_COLUMNS;
    const int outer_kind = RT_ROWS + RT_COLUMNS - inner_kind;
    const rt_lines &inner = tensor.plan.lines[inner_kind], &outer = tensor.plan.lines[outer_kind];
    const uint64_t strip = tile % inner.parts, band = tile / inner.parts % outer.parts;
    const uint64_t matrix = tile / inner.parts / outer.parts;
    const uint64_t left = strip * inner.part_length, top = band * outer.part_length;
    const uint64_t width = at_most(inner.length - left, inner.part_length);
    const uint64_t height = at_most(outer.length - top, outer.part_length);
    const LineTile along = {inner_kind, matrix * outer.length + top, height, strip, left, width};
    const LineTile across = {outer_kind, matrix * inner.length + left, width, band, top, height};

    with_squares(tensor, [&](auto squares) {
        alignas(64) double of_inner[RT_MOST_BLOCK_SIDE], of_outer[RT_MOST_BLOCK_SIDE];
        memset(of_outer, 0, width * sizeof(double));
        const uint64_t stride = inner.length, at = along.first_line * stride + left;
        uint64_t i = 0;
        for (; i + 4 <= height; i += 4)
            sum_both_ways<4>(squares, at + i * stride, stride, width, of_inner + i, of_outer);
        for (; i < height; i++)
            sum_both_ways<1>(squares, at + i * stride, stride, width, of_inner + i, of_outer);
        LineResults<Stored>(tensor, along, inner.parts == 1)
            .store(along.first_line, height, of_inner, squares);
        LineResults<Stored>(tensor, across, outer.parts == 1)
            .store(across.first_line, width, of_outer, squares);
    });
}

} // namespace
