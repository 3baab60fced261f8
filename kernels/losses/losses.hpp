// How every backend finds a loss's formula, its tiles and the labels of its rows.
#pragma once

#include "kernels/losses/cross_entropy.hpp"
#include "kernels/losses/elementwise.hpp"
#include "kernels/losses/sums.hpp"

namespace {

// Calls `visit` with a zero of the type that the job computes in.
template <class Visitor> inline void with_precision(const rt_loss_job &job, Visitor visit) {
    if (job.inputs[0].dtype == RT_FLOAT64)
        visit(0.0);
    else
        visit(0.0F);
}

template <class Visitor> inline void with_loss(rt_loss_formula formula, Visitor visit) {
    switch (formula) {
    case RT_LOSS_MSE: return visit(Mse{});
    case RT_LOSS_MAE: return visit(Mae{});
    case RT_LOSS_HUBER: return visit(Huber{});
    case RT_LOSS_BINARY_CROSS_ENTROPY: return visit(BinaryCrossEntropy{});
    case RT_LOSS_SAMPLE: return visit(Sample{});
    case RT_LOSS_SAMPLE_BACKWARD: return visit(SampleBackward{});
    case RT_LOSS_RESCALE: return visit(Rescale{});
    case RT_LOSS_CROSS_ENTROPY: return visit(CrossEntropy<Labels::classes, false>{});
    case RT_LOSS_SMOOTHED_CROSS_ENTROPY: return visit(CrossEntropy<Labels::classes, true>{});
    case RT_LOSS_SOFT_CROSS_ENTROPY: return visit(CrossEntropy<Labels::none, true>{});
    case RT_LOSS_ADJUSTED_CROSS_ENTROPY: return visit(AdjustedCrossEntropy<Labels::classes>{});
    case RT_LOSS_ADJUSTED_SOFT_CROSS_ENTROPY: return visit(AdjustedCrossEntropy<Labels::none>{});
    case RT_LOSS_INFO_NCE: return visit(CrossEntropy<Labels::diagonal, false>{});
    case RT_LOSS_CONTRASTIVE: return visit(Contrastive{});
    case RT_LOSS_GAUSSIAN_KL: return visit(GaussianKl{});
    case RT_LOSS_NORMALIZE: return visit(Normalize<false>{});
    case RT_LOSS_NORMALIZE_BACKWARD: return visit(Normalize<true>{});
    }
}

struct Range {
    uint64_t begin, end;
};

struct LossTile {
    Range rows, columns;
};

RT_INLINE LossTile tile_of_loss(const rt_loss_job &job, uint64_t index) {
    if (job.parts == 1) {
        const uint64_t row = index * job.rows_per_tile;
        return {{row, at_most(row + job.rows_per_tile, job.rows)}, {0, job.columns}};
    }
    const uint64_t row = index / job.parts, column = index % job.parts * job.part_size;
    return {{row, row + 1}, {column, at_most(column + job.part_size, job.columns)}};
}

// An element of an optional array of factors, or 1 if the array is absent.
template <class T> RT_INLINE T factor_at(const rt_array &array, uint64_t index) {
    return array.data ? load<T>(array, index) : T(1);
}

constexpr uint64_t no_class = UINT64_MAX;

RT_INLINE bool is_ignored(const rt_loss_job &job, uint64_t row) {
    return typed<int64_t>(job.labels)[row] == job.ignore_index;
}

// no_class for a row that is ignored, or whose class is out of range.
template <class Formula> RT_INLINE uint64_t class_of(const rt_loss_job &job, uint64_t row) {
    if (Formula::labels != Labels::classes)
        return Formula::labels == Labels::diagonal ? row : no_class;
    const uint64_t column = uint64_t(typed<int64_t>(job.labels)[row]);
    return is_ignored(job, row) || column >= job.columns ? no_class : column;
}

template <class T> RT_INLINE bool is_zero_or_one(T x) { return x == 0 || x == 1; }

// A row with a bad label gets facts that make its value and its gradients NaN.
template <class Formula, class T>
RT_INLINE Facts<T> facts_of(const rt_loss_job &job, T scale, uint64_t row) {
    const Facts<T> of_bad_row = {T(NAN), 1, T(NAN), 0};
    Facts<T> facts = {scale * factor_at<T>(job.upstreams, row), 1, 0, 0};
    if constexpr (Formula::labels == Labels::similarity) {
        facts.label = load<T>(job.labels, row);
        if (!is_zero_or_one(facts.label))
            return of_bad_row;
    }
    if constexpr (Formula::has_class) {
        const uint64_t column = class_of<Formula>(job, row);
        if (Formula::labels == Labels::classes && column == no_class)
            return is_ignored(job, row) ? Facts<T>{} : of_bad_row;
        facts.label = factor_at<T>(job.weights, column);
        facts.logit = load<T>(job.inputs[0], row * job.stride + column);
    }
    return facts;
}

// What the first stage leaves for the second about one part of a long row. It includes the row's
// facts, since by then another part may have overwritten the class's logit with its gradient.
template <class Formula, class T> struct Partial {
    Facts<T> facts;
    typename Formula::template Summary<T> summary;

    static RT_INLINE Partial &of(const rt_loss_job &job, uint64_t tile) {
        static_assert(sizeof(Partial) <= sizeof(rt_partial));
        return *reinterpret_cast<Partial *>(job.partials + tile);
    }
};

// Checks a row's label, and adds the row's weight to the sum that the mean divides by.
template <class T>
RT_INLINE void survey_row(const rt_loss_job &job, uint64_t row, rt_loss_tally &tally) {
    bool is_bad = false;
    if (job.formula == RT_LOSS_CONTRASTIVE) {
        is_bad = !is_zero_or_one(load<T>(job.labels, row));
        tally.sum += 1;
    } else if (const int64_t label = typed<int64_t>(job.labels)[row]; label != job.ignore_index) {
        is_bad = uint64_t(label) >= job.columns;
        tally.sum += is_bad ? T(NAN) : factor_at<T>(job.weights, uint64_t(label));
    }
    if (is_bad)
        tally.bad_row = at_most(tally.bad_row, row);
}

} // namespace
