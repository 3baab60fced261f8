// Finds a tile's lines, and stores their sums. The loops that do the summing are each backend's.
#pragma once

#include "kernels/magnitude.hpp"
#include "kernels/reductions/job.h"

namespace {

// One tensor of a batch.
struct Reduced {
    const rt_span &span;
    const rt_tensor_job &plan;
    const rt_constants &constants;

    RT_INLINE Reduced(const rt_batch &batch, uint64_t index)
        : span(batch.spans[index]), plan(batch.reductions[index]),
          constants(batch.constants[span.row]) {}

    RT_INLINE bool is_factored() const { return plan.lines[RT_ROWS].count > 0; }
    RT_INLINE bool has_double_state() const { return span.formats[RT_VALUE] == RT_FLOAT64; }
};

// The same part of some neighbouring lines.
struct LineTile {
    int kind;
    uint64_t first_line, line_count, part;
    uint64_t begin, length; // along each line
};

RT_INLINE LineTile summing_tile(const rt_tensor_job &plan, int kind, uint64_t tile) {
    const rt_lines &lines = plan.lines[kind];
    const uint64_t per_part = rt_divide_up(lines.count, lines.tile_lines), part = tile / per_part;
    const uint64_t first = tile % per_part * lines.tile_lines, begin = part * lines.part_length;
    const uint64_t line_count = at_most(lines.count - first, lines.tile_lines);
    const uint64_t length = at_most(lines.length - begin, lines.part_length);
    return {kind, first, line_count, part, begin, length};
}

// The columns come first, since their tiles are the larger.
RT_INLINE LineTile tile_of_gradient(const rt_tensor_job &plan, uint64_t tile) {
    const uint64_t of_columns = rt_summing_tiles(&plan.lines[RT_COLUMNS]);
    return tile < of_columns ? summing_tile(plan, RT_COLUMNS, tile)
                             : summing_tile(plan, RT_ROWS, tile - of_columns);
}

RT_INLINE LineTile joining_tile(const rt_tensor_job &plan, uint64_t tile) {
    const uint64_t of_columns = rt_joining_tiles(&plan.lines[RT_COLUMNS]);
    const int kind = tile < of_columns ? RT_COLUMNS : RT_ROWS;
    const uint64_t first =
        (tile < of_columns ? tile : tile - of_columns) * RT_JOINED_LINES_PER_TILE;
    const uint64_t left = plan.lines[kind].count - first;
    return {kind, first, at_most(left, uint64_t(RT_JOINED_LINES_PER_TILE)), 0, 0, 0};
}

RT_INLINE uint64_t start_of_line(const rt_lines &lines, uint64_t line) {
    return line / lines.stride * lines.length * lines.stride + line % lines.stride;
}

// What is summed along a line: the squares of the scaled gradient, or shares of a row factor.
// `finish` does the part of the scaling that `add` has left out.
template <class Element> struct Squares {
    const Element *data;
    double scale;

    RT_INLINE double add(double sum, uint64_t at) const {
        return add_square(sum, Wide<Element>(data[at]), scale);
    }
    RT_INLINE double finish(double sum) const {
        return sizeof(Element) == 8 ? sum : sum * scale * scale;
    }
};

template <class Element> struct Shares {
    const Element *data;
    double share;

    RT_INLINE double add(double sum, uint64_t at) const {
        return multiply_add(double(data[at]), share, sum);
    }
    RT_INLINE double finish(double sum) const { return sum; }
};

// Stores the sums of lines of one kind: as partial sums, as new factors, or as a matrix's mean.
template <class Stored> struct LineResults {
    double *partial_sums;
    const Stored *old; // nullptr for a mean
    Stored *results;
    double keep, gain;

    // `is_whole` says that the sums cover all parts.
    RT_INLINE LineResults(const Reduced &tensor, const LineTile &tile, bool is_whole) {
        const rt_lines &lines = tensor.plan.lines[tile.kind];
        partial_sums = is_whole ? nullptr : lines.partial_sums + tile.part * lines.count;
        old = tile.kind == RT_MATRICES
                  ? nullptr
                  : static_cast<const Stored *>(
                        tensor.span.operands[tile.kind + RT_FIRST_FACTOR_SLOT + RT_SLOT]);
        results = static_cast<Stored *>(lines.results);
        keep = tensor.constants.second_keep;
        gain = tensor.constants.second_gain / double(lines.length);
    }

    template <class Terms>
    RT_INLINE void store(uint64_t first, uint64_t count, const double *sums, Terms terms) const {
        // A finite mean lets a rehearsal blame the row that overflows, and not its whole matrix.
        constexpr double largest = sizeof(Stored) == 8 ? DBL_MAX : FLT_MAX;
        if (partial_sums)
            for (uint64_t i = 0; i < count; i++)
                partial_sums[first + i] = terms.finish(sums[i]);
        else if (old)
            for (uint64_t i = 0; i < count; i++)
                results[first + i] = Stored(
                    multiply_add(keep, double(old[first + i]), gain * terms.finish(sums[i])));
        else
            for (uint64_t i = 0; i < count; i++)
                results[first + i] = Stored(at_most(terms.finish(sums[i]), largest));
    }
};

// Calls `visit` with the Squares of the tensor's gradient.
template <class Visitor> RT_INLINE void with_squares(const Reduced &tensor, Visitor visit) {
    const auto squares_of = [&]<class Element>(Element) {
        const auto *gradient = static_cast<const Element *>(tensor.span.operands[RT_GRADIENT]);
        visit(Squares<Element>{gradient, tensor.constants.gradient_scale});
    };
    switch (tensor.span.formats[RT_GRADIENT]) {
    case RT_FLOAT32: return squares_of(float{});
    case RT_FLOAT64: return squares_of(double{});
    case RT_FLOAT16: return squares_of(Float16{});
    default: return squares_of(BFloat16{});
    }
}

// Calls sum(lines, tile, terms, results) for a tile of RT_SUM_LINES or RT_AVERAGE_ROWS.
template <class Stored, class Sum>
RT_INLINE void with_terms(const Reduced &tensor, const LineTile &tile, Sum sum) {
    const rt_lines &lines = tensor.plan.lines[tile.kind];
    const LineResults<Stored> results(tensor, tile, lines.parts == 1);
    if (tile.kind != RT_MATRICES)
        return with_squares(tensor, [&](auto squares) { sum(lines, tile, squares, results); });
    const auto *rows = static_cast<const Stored *>(tensor.plan.lines[RT_ROWS].results);
    sum(lines, tile, Shares<Stored>{rows, 1 / double(lines.length)}, results);
}

// Adds up the parts of one line of a tile of RT_JOIN_PARTS.
template <class Stored>
RT_INLINE void join_parts(const Reduced &tensor, const LineTile &tile, uint64_t line) {
    const rt_lines &lines = tensor.plan.lines[tile.kind];
    double sum = 0;
    for (uint64_t part = 0; part < lines.parts; part++)
        sum += lines.partial_sums[part * lines.count + line];
    LineResults<Stored>(tensor, tile, true).store(line, 1, &sum, Shares<double>{});
}

} // namespace
