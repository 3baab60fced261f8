// The passes over matrices, written once for the CPU and for CUDA. A backend supplies a Team, which
// works on one part of a matrix:
//
//   Team::map(size, load, store)   calls store(i, load(i)) for each i below size, in any order
//   Team::sum(size, term)          the sum of term(i), in a fixed order, known to every member
//   Team::synchronize()            orders the writes before it and after it
//   Team::transpose(to, from, rows, columns, stride)
//   Team::read(element), Team::write(element, number)   conversions of one element
#pragma once

#include "kernels/magnitude.hpp"
#include "kernels/matrices/job.h"

namespace {

RT_INLINE uint64_t offset_at(const rt_walk &walk, uint64_t index) {
    uint64_t offset = 0;
    for (int axis = RT_WALK_AXES - 1; axis >= 0; axis--)
        if (uint64_t(axis) < walk.rank) {
            offset += index % walk.lengths[axis] * walk.strides[axis];
            index /= walk.lengths[axis];
        }
    return offset;
}

// Elements `begin` to `begin + size` of one of a job's matrices.
struct Part {
    uint64_t index, matrix, begin, size;

    RT_INLINE Part(const rt_matrix_job &job, uint64_t index) : index(index) {
        const uint64_t count = rt_matrix_part_count(job.size), full = rt_matrix_part_size(job.size);
        matrix = index / count;
        begin = index % count * full;
        size = at_most(job.size - begin, full);
    }

    template <class Element> RT_INLINE Element *in(const rt_matrix_job &job, Element *stack) const {
        return stack + matrix * job.size + begin;
    }
};

// Calls `visit` with a function that gives the address of each of the part's held elements.
template <class Held, class Visitor>
RT_INLINE void with_held(const rt_matrix_job &job, const Part &part, Visitor visit) {
    Held *const all = static_cast<Held *>(job.held);
    if (rt_is_plain(&job.placement)) {
        Held *const first = part.in(job, all + job.first * job.size);
        visit([first](uint64_t i) { return first + i; });
    } else {
        Held *const first = all + offset_at(job.placement.matrices, job.first + part.matrix);
        visit(
            [&](uint64_t i) { return first + offset_at(job.placement.elements, part.begin + i); });
    }
}

constexpr double squares_shift = 0x1p600;

template <class Team, class Held>
RT_INLINE void measure_part(const rt_matrix_job &job, const Part &part) {
    rt_squares found = {};
    with_held<Held>(job, part, [&](auto at) {
        const auto sum_scaled_by = [&](double scale) {
            return Team::sum(part.size, [=](uint64_t i) {
                const double x = Team::read(*at(i)) * scale;
                return x * x;
            });
        };
        found.plain = sum_scaled_by(1);
        if constexpr (sizeof(Held) == 8) {
            found.small = sum_scaled_by(squares_shift);
            found.large = sum_scaled_by(1 / squares_shift);
        }
    });
    Team::map(
        1, [](uint64_t) { return 0; }, [&](uint64_t, int) { job.squares[part.index] = found; });
}

template <class Team, class Held>
RT_INLINE double norm_of(const rt_matrix_job &job, uint64_t matrix) {
    const uint64_t count = rt_matrix_part_count(job.size);
    const rt_squares *const parts = job.squares + matrix * count;
    const double sum = Team::sum(count, [=](uint64_t i) { return parts[i].plain; });
    if constexpr (sizeof(Held) == 8) {
        if (sum < 0x1p-800)
            return sqrt(Team::sum(count, [=](uint64_t i) { return parts[i].small; })) /
                   squares_shift;
        if (sum > DBL_MAX)
            return sqrt(Team::sum(count, [=](uint64_t i) { return parts[i].large; })) *
                   squares_shift;
    }
    return sqrt(sum);
}

template <class Team, class Held, class Work>
RT_INLINE void normalize_part(const rt_matrix_job &job, const Part &part) {
    using T = Wide<Held>;
    const double norm = at_least(norm_of<Team, Held>(job, part.matrix), job.epsilon);
    // The scale may be out of T's range, so it is applied in two halves. Only a matrix of zeros
    // has a half that is out of range too.
    const T half =
        T(at_most(sqrt(job.factor) / sqrt(norm), sizeof(T) == 4 ? double(FLT_MAX) : DBL_MAX));
    Work *const work = part.in(job, static_cast<Work *>(job.work));
    with_held<Held>(job, part, [&](auto at) {
        Team::map(
            part.size, [=](uint64_t i) { return Team::read(*at(i)); },
            [=](uint64_t i, T x) { Team::write(work[i], Wide<Work>(x * half * half)); });
    });
}

template <class Team, class Held, class Work>
RT_INLINE void return_part(const rt_matrix_job &job, const Part &part) {
    using T = Wide<Held>;
    const T factor = T(job.factor);
    const Work *const work = part.in(job, static_cast<const Work *>(job.work));
    with_held<Held>(job, part, [&](auto at) {
        Team::map(
            part.size, [=](uint64_t i) { return T(Team::read(work[i])); },
            [=](uint64_t i, T x) { Team::write(*at(i), factor * x); });
    });
}

template <class Team, class Work>
RT_INLINE void combine_part(const rt_matrix_job &job, const Part &part) {
    using T = Wide<Work>;
    const T a = T(job.polynomial.a), b = T(job.polynomial.b), c = T(job.polynomial.c);
    const Work *const gram = part.in(job, static_cast<const Work *>(job.gram));
    const Work *const squared = part.in(job, static_cast<const Work *>(job.gram_squared));
    Work *const work = part.in(job, static_cast<Work *>(job.work));
    const auto terms = [=](uint64_t i) {
        return multiply_add(c, Team::read(squared[i]), b * Team::read(gram[i]));
    };
    Team::map(part.size, terms, [=](uint64_t i, T x) { Team::write(work[i], x); });
    Team::synchronize();
    // The diagonal is written again, so that the loop above needs no test.
    const uint64_t pitch = job.side + 1, first = (pitch - part.begin % pitch) % pitch;
    Team::map((part.size + pitch - 1 - first) / pitch,
              [=](uint64_t i) { return terms(first + i * pitch); },
              [=](uint64_t i, T x) { Team::write(work[first + i * pitch], a + x); });
}

template <class Team, class Work>
RT_INLINE void mirror_part(const rt_matrix_job &job, uint64_t index) {
    const uint64_t count = rt_parts_per_matrix(&job), side = job.side;
    const uint64_t row = index % count * RT_MIRRORED_ROWS;
    const uint64_t column = (row / job.panel + 1) * job.panel;
    Work *const matrix = static_cast<Work *>(job.work) + index / count * job.size;
    if (column < side)
        Team::transpose(matrix + row * side + column, matrix + column * side + row,
                        RT_MIRRORED_ROWS, side - column, side);
}

template <class Team, rt_matrix_pass Pass, class Held, class Work>
RT_INLINE void run_part(const rt_matrix_job &job, uint64_t index) {
    if constexpr (Pass == RT_PASS_MEASURE)
        measure_part<Team, Held>(job, {job, index});
    else if constexpr (Pass == RT_PASS_NORMALIZE)
        normalize_part<Team, Held, Work>(job, {job, index});
    else if constexpr (Pass == RT_PASS_RETURN)
        return_part<Team, Held, Work>(job, {job, index});
    else if constexpr (Pass == RT_PASS_POLYNOMIAL)
        combine_part<Team, Work>(job, {job, index});
    else
        mirror_part<Team, Work>(job, index);
}

template <class Held, class Work, class Visitor>
inline void with_pass_on(rt_matrix_pass pass, Visitor visit) {
    // A type that a pass does not look at is given as float, so that its code is compiled once.
    switch (pass) {
    case RT_PASS_MEASURE: return visit.template operator()<RT_PASS_MEASURE, Held, float>();
    case RT_PASS_NORMALIZE: return visit.template operator()<RT_PASS_NORMALIZE, Held, Work>();
    case RT_PASS_RETURN: return visit.template operator()<RT_PASS_RETURN, Held, Work>();
    case RT_PASS_POLYNOMIAL: return visit.template operator()<RT_PASS_POLYNOMIAL, float, Work>();
    case RT_PASS_MIRROR: return visit.template operator()<RT_PASS_MIRROR, float, Work>();
    }
}

template <class Held, class Visitor>
inline void with_work_type(const rt_matrix_job &job, Visitor visit) {
    switch (job.work_type) {
    case RT_BFLOAT16: return with_pass_on<Held, BFloat16>(job.pass, visit);
    case RT_FLOAT16: return with_pass_on<Held, Float16>(job.pass, visit);
    case RT_FLOAT32: return with_pass_on<Held, float>(job.pass, visit);
    default: return with_pass_on<Held, double>(job.pass, visit);
    }
}

// Calls visit<Pass, Held, Work>() for the job.
template <class Visitor> inline void with_pass(const rt_matrix_job &job, Visitor visit) {
    if (job.held_type == RT_FLOAT64)
        with_work_type<double>(job, visit);
    else
        with_work_type<BFloat16>(job, visit);
}

} // namespace
