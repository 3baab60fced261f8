// Multiplies out a factored second moment, for a few elements at a time:
//     estimate = row factor / max(mean of the matrix's row factors, floor) * column factor
#pragma once

#include "kernels/reductions/lines.hpp"

namespace {

// The line of one kind that an element lies on, as the element moves through memory.
struct LineCursor {
    uint64_t length, stride;
    uint64_t first, across, along; // the line is first + across

    RT_INLINE LineCursor(const rt_lines &lines, uint64_t element)
        : length(lines.length), stride(lines.stride) {
        const uint64_t layer = element / stride;
        across = element - layer * stride;
        along = layer % length;
        first = layer / length * stride;
    }

    RT_INLINE uint64_t line() const { return first + across; }

    // How many elements from here lie on this line, if the stride is 1, or else on successive ones.
    RT_INLINE uint64_t run() const { return stride == 1 ? length - along : stride - across; }

    RT_INLINE void advance(uint64_t count) {
        along += stride == 1 ? count : 0;
        across += stride == 1 ? 0 : count;
        if (across == stride)
            across = 0, along++;
        if (along == length)
            along = 0, first += stride;
    }
};

template <class Stored> struct Estimates {
    const rt_lines *lines;
    const Stored *rows, *columns, *means;
    Stored floor;
    bool is_exact; // whether to work in double, where the factors' quotient cannot underflow

    RT_INLINE Estimates(const rt_tensor_job &plan, double least_mean, bool exact)
        : lines(plan.lines), is_exact(exact) {
        rows = static_cast<const Stored *>(lines[RT_ROWS].results);
        columns = static_cast<const Stored *>(lines[RT_COLUMNS].results);
        means = static_cast<const Stored *>(lines[RT_MATRICES].results);
        floor = Stored(at_least(least_mean, sizeof(Stored) == 8 ? DBL_MIN : FLT_MIN));
    }

    template <class T = Stored> RT_INLINE T share(uint64_t row, uint64_t matrix) const {
        return T(rows[row]) / T(at_least(means[matrix], floor));
    }

    RT_INLINE void fill(uint64_t begin, uint64_t size, Stored *to) const {
        if (sizeof(Stored) < sizeof(double) && is_exact)
            fill_in<double>(begin, size, to);
        else
            fill_in<Stored>(begin, size, to);
    }

    template <class T>
    RT_INLINE void fill_in(uint64_t begin, uint64_t size, Stored *__restrict to) const {
        LineCursor row(lines[RT_ROWS], begin), column(lines[RT_COLUMNS], begin);
        // Rows from `low` to `low + block` belong to the matrices that begin at `first_matrix`.
        const uint64_t stride = lines[RT_MATRICES].stride;
        const uint64_t block = stride * lines[RT_MATRICES].length;
        uint64_t low = 0, first_matrix = 0;
        for (uint64_t count = 0; size > 0; size -= count, to += count) {
            const uint64_t r = row.line(), c = column.line();
            if (r - low >= block)
                low = r / block * block, first_matrix = r / block * stride;
            const uint64_t matrix = first_matrix + (stride == 1 ? 0 : (r - low) % stride);
            count = at_most(at_most(row.run(), column.run()), size);
            if (row.stride == 1) {
                const T of_row = share<T>(r, matrix);
                for (uint64_t i = 0; i < count; i++)
                    to[i] = Stored(of_row * T(columns[c + i]));
            } else if (column.stride == 1) {
                for (uint64_t i = 0; i < count; i++)
                    to[i] = Stored(share<T>(r + i, matrix) * T(columns[c]));
            } else {
                for (uint64_t i = 0; i < count; i++)
                    to[i] = Stored(share<T>(r + i, matrix + i) * T(columns[c + i]));
            }
            row.advance(count), column.advance(count);
        }
    }
};

} // namespace
