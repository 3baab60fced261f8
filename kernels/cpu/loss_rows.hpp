// Runs a row formula over one tile, a group of rows at a time. Summaries are finished with one row
// in each lane. Short rows are also read and written that way, and long ones along their length.
#pragma once

#include "kernels/cpu/loss_functions.hpp"
#include "kernels/losses/losses.hpp"

namespace {

// A formula's structs hold only fields of type T, so they can be handled as arrays.
template <template <class> class Struct, class T> RT_INLINE T *fields_of(Struct<T> &all) {
    return reinterpret_cast<T *>(&all);
}

template <template <class> class Struct, class T, class Visitor>
RT_INLINE void for_each_field(Struct<T> &all, Visitor visit) {
#pragma GCC unroll 8
    for (uint64_t field = 0; field < sizeof all / sizeof(T); field++)
        visit(fields_of(all)[field], field);
}

template <class S> RT_INLINE S &lane_of(Lanes<S> &all, uint64_t lane) {
    return reinterpret_cast<S *>(&all)[lane];
}

template <template <class> class Struct, class S>
RT_INLINE void set_lane(Struct<Lanes<S>> &all, uint64_t lane, Struct<S> one) {
    for_each_field(one, [&](S x, uint64_t field) { lane_of(fields_of(all)[field], lane) = x; });
}

template <template <class> class Struct, class S>
RT_INLINE Struct<S> first_lane(Struct<Lanes<S>> &all) {
    Struct<S> one;
    for_each_field(one, [&](S &x, uint64_t field) { x = fields_of(all)[field][0]; });
    return one;
}

// Copies lane i of each field of the struct `one` into lane `lane` of the struct `others[i]`.
template <class S>
RT_OUTLINE void transpose(const Lanes<S> *one, uint64_t fields, Lanes<S> *others, uint64_t lane) {
    for (uint64_t field = 0; field < fields; field++)
        for (uint64_t i = 0; i < Lanes<S>::width; i++)
            lane_of(others[i * fields + field], lane) = one[field][i];
}

template <class Formula, class S> class RowLoop {
    using T = Lanes<S>;
    using Summary = typename Formula::template Summary<T>;
    using Row = typename Formula::template Row<T>;
    static constexpr uint64_t width = T::width;
    // A long row is summed in runs of this many elements, so that rounding errors stay small.
    static constexpr uint64_t run_size = 128 * width;
    // Few enough that a group of rows is still in cache when it is read for the second time.
    static constexpr uint64_t elements_per_group = 1 << 15;

    const rt_loss_job &job;
    const Settings<T> k;
    const bool across; // whether lanes go across rows, and not along one
    Accumulator<S> sum;

    // Local copies of the job's arrays, so that the compiler need not reload them after a store.
    struct Arrays {
        rt_array inputs[Formula::inputs], outputs[Formula::outputs], weights;
        uint64_t start; // of the row

        RT_INLINE Arrays(const rt_loss_job &job, uint64_t row)
            : weights(job.weights), start(row * job.stride) {
            for (int i = 0; i < Formula::inputs; i++)
                inputs[i] = job.inputs[i];
            for (int i = 0; i < Formula::outputs; i++)
                outputs[i] = job.outputs[i];
        }
    };

    // The elements that fill the lanes: along a row, or down a column if `stride` is not 0.
    struct Place {
        uint64_t column, count, stride;
    };

    static RT_INLINE T read(const Arrays &arrays, Place at, T *x) {
#pragma GCC unroll 4
        for (int i = 0; i < Formula::inputs; i++)
            x[i] = T::read(arrays.inputs[i], arrays.start + at.column, at.count,
                           at.stride ? at.stride : 1);
        if (!Formula::weighted || !arrays.weights.data)
            return T(1);
        return at.stride ? T(load<S>(arrays.weights, at.column))
                         : T::read(arrays.weights, at.column, at.count);
    }

    RT_INLINE void take(Summary &summary, const Arrays &arrays, Place at) const {
        T x[Formula::inputs];
        const T weight = read(arrays, at, x);
        Formula::take(k, summary, x, weight);
    }

    RT_INLINE void output(const Row &row, const Arrays &arrays, Place at) const {
        T x[Formula::inputs], y[Formula::outputs];
        const T weight = read(arrays, at, x);
        Formula::output(k, row, x, weight, y);
#pragma GCC unroll 4
        for (int i = 0; i < Formula::outputs; i++)
            y[i].write(arrays.outputs[i], arrays.start + at.column, at.count,
                       at.stride ? at.stride : 1);
    }

    RT_OUTLINE void take_any(Summary &summary, const Arrays &arrays, Place at) const {
        take(summary, arrays, at);
    }

    RT_OUTLINE void output_any(const Row &row, const Arrays &arrays, Place at) const {
        output(row, arrays, at);
    }

    RT_OUTLINE void merge(Summary &into, const Summary &other) const {
        into = Formula::merge(k, into, other);
    }

    RT_OUTLINE Summary summarize_run(uint64_t row, uint64_t column, uint64_t end) const {
        const Arrays arrays(job, row);
        Summary summary;
        for (; column + width <= end; column += width) {
            for (int i = 0; i < Formula::inputs; i++)
                T::prefetch_after(arrays.inputs[i], arrays.start + column);
            take(summary, arrays, {column, width, 0});
        }
        return Summary(summary); // copying lets `summary` stay in registers
    }

    RT_INLINE Summary summarize_row(uint64_t row, Range columns) const {
        Summary total;
        for (uint64_t column = columns.begin; column < columns.end; column += run_size) {
            const Summary run = summarize_run(row, column, at_most(column + run_size, columns.end));
            if (column == columns.begin)
                total = run;
            else
                merge(total, run);
        }
        if (const uint64_t left = (columns.end - columns.begin) % width) {
            Summary after = total;
            take_any(after, Arrays(job, row), {columns.end - left, left, 0});
            for_each_field(total, [&](T &before, uint64_t field) {
                before = select(T::first(left), fields_of(after)[field], before);
            });
        }
        return total;
    }

    RT_OUTLINE void output_run(const Row &shared, uint64_t index, Range columns) const {
        const Arrays arrays(job, index);
        // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): a copy stays in registers
        const Row row = shared;
        for (uint64_t column = columns.begin; column + width <= columns.end; column += width) {
            for (int i = 0; i < Formula::outputs; i++)
                T::prefetch_after(arrays.outputs[i], arrays.start + column);
            output(row, arrays, {column, width, 0});
        }
    }

    RT_INLINE void output_row(Row row, uint64_t lane, uint64_t index, Range columns) const {
        for_each_field(row, [&](T &field, uint64_t) { field = T(field[lane]); });
        output_run(row, index, columns);
        if (const uint64_t left = (columns.end - columns.begin) % width)
            output_any(row, Arrays(job, index), {columns.end - left, left, 0});
    }

    RT_INLINE Summary summarize(Range rows, Range columns, const Facts<T> &facts) const {
        const uint64_t count = rows.end - rows.begin;
        if (across) {
            const Arrays arrays(job, rows.begin);
            Summary total;
            for (uint64_t column = 0; column < job.columns; column++)
                take_any(total, arrays, {column, count, job.stride});
            return total;
        }
        Summary transposed[width];
#pragma GCC unroll 1
        for (uint64_t i = 0; i < count; i++) {
            Summary own = facts.kept[i] ? summarize_row(rows.begin + i, columns) : Summary();
            transpose(fields_of(own), sizeof own / sizeof(T), fields_of(transposed[0]), i);
        }
#pragma GCC unroll 1
        for (uint64_t i = width - 1; i > 0; i--)
            merge(transposed[i / 2], transposed[i]);
        return transposed[0];
    }

    RT_INLINE void write_outputs(const Row &finished, Range rows, Range columns) const {
        const uint64_t count = rows.end - rows.begin;
        const Arrays first(job, rows.begin);
        if (across)
            for (uint64_t column = 0; column < job.columns; column++)
                output_any(finished, first, {column, count, job.stride});
        else
#pragma GCC unroll 1
            for (uint64_t i = 0; i < count; i++)
                output_row(finished, i, rows.begin + i, columns);
        if constexpr (Formula::has_class)
#pragma GCC unroll 1
            for (uint64_t i = 0; i < count; i++) {
                const uint64_t column = class_of<Formula>(job, rows.begin + i);
                if (column >= columns.begin && column < columns.end)
                    store(job.outputs[0], first.start + i * job.stride + column,
                          finished.at_class[i]);
            }
    }

    RT_INLINE Summary join_parts(uint64_t row, Facts<T> &facts) const {
        Summary total;
        for (uint64_t tile = row * job.parts; tile < (row + 1) * job.parts; tile++) {
            const auto &partial = Partial<Formula, S>::of(job, tile);
            Summary part;
            set_lane(part, 0, partial.summary);
            set_lane(facts, 0, partial.facts);
            merge(total, part);
        }
        return total;
    }

    // Of a row that is cut into parts, only the first part stores the entropy.
    RT_INLINE Row finish(const Summary &summary, const Facts<T> &facts, Range rows,
                         Range columns) const {
        if constexpr (Formula::has_entropy) {
            const uint64_t count = rows.end - rows.begin;
            const rt_array &upstreams = job.entropy_upstreams;
            const T upstream = upstreams.data ? T::read(upstreams, rows.begin, count) : T(0);
            const Row finished = Formula::finish(k, summary, facts, T(job.scale) * upstream);
            if (columns.begin == 0 && job.entropies.data)
                finished.entropy.write(job.entropies, rows.begin, count);
            return finished;
        } else {
            return Formula::finish(k, summary, facts);
        }
    }

    RT_INLINE void run_group(uint64_t tile, Range rows, Range columns) {
        const bool joins = job.parts > 1 && job.stage == RT_STAGE_EVALUATE;
        const uint64_t count = rows.end - rows.begin;
        Facts<T> facts = {T(0), T(0), T(0), T(0)};
        if (!joins)
#pragma GCC unroll 1
            for (uint64_t i = 0; i < count; i++)
                set_lane(facts, i, facts_of<Formula, S>(job, S(job.scale), rows.begin + i));
        Summary summary = joins ? join_parts(rows.begin, facts) : summarize(rows, columns, facts);
        if (job.stage == RT_STAGE_SUMMARIZE) {
            Partial<Formula, S>::of(job, tile) = {first_lane(facts), first_lane(summary)};
            return;
        }
        const Row finished = finish(summary, facts, rows, columns);
        if (columns.begin == 0)
            sum.add(finished.value, count);
        if (columns.begin == 0 && job.values.data)
            finished.value.write(job.values, rows.begin, count);
        if (job.outputs[0].data)
            write_outputs(finished, rows, columns);
    }

  public:
    RT_INLINE explicit RowLoop(const rt_loss_job &job)
        : job(job), k(job), across(job.columns < 2 * width) {}

    RT_INLINE double run(uint64_t tile) {
        const auto [rows, columns] = tile_of_loss(job, tile);
        const uint64_t most = at_most(elements_per_group / (job.columns + 1) + 1, width);
        for (uint64_t row = rows.begin; row < rows.end; row += most)
            run_group(tile, {row, at_most(row + most, rows.end)}, columns);
        return sum.total();
    }
};

} // namespace
