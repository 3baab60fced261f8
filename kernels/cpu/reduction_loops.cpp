// The stages of a rule that looks at whole tensors. Like loops.cpp, it is compiled once per
// instruction set.
#include "kernels/cpu/apply.hpp"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/line_sums.hpp"
#include "kernels/cpu/reductions.h"
#include "kernels/cpu/unaligned.hpp"
#include "kernels/float_mode.h"
#include "kernels/reductions/rescaling.hpp"

namespace {

// How many elements of a factored moment are multiplied out at once: few enough to stay in L1.
constexpr uint64_t estimates_at_once = 2048;

template <class Stored> class EstimateBuffer {
    static constexpr uint64_t side = usual_side, area = side * side;
    alignas(64) Stored room[estimates_at_once + 32];

  public:
    Stored *const numbers = room + 16; // whole matrices may stick out at either end

    void fill(const Estimates<Stored> &estimates, uint64_t begin, uint64_t size) {
        const rt_lines &rows = estimates.lines[RT_ROWS], &columns = estimates.lines[RT_COLUMNS];
        if (rows.length != side || rows.stride != 1 || columns.length != side ||
            columns.stride != side || estimates.is_exact)
            return estimates.fill(begin, size, numbers);
        const uint64_t first = begin / area, count = rt_divide_up(begin + size, area) - first;
        Stored shares[estimates_at_once / side + 2 * side];
#pragma omp simd
        for (uint64_t matrix = 0; matrix < count; matrix++)
#pragma GCC unroll 4
            for (uint64_t row = 0; row < side; row++)
                shares[matrix * side + row] =
                    estimates.share((first + matrix) * side + row, first + matrix);
        Stored *__restrict to = numbers - begin % area;
        const Stored *of_columns = estimates.columns + first * side;
        for (uint64_t matrix = 0; matrix < count; matrix++)
#pragma GCC unroll 16
            for (uint64_t i = 0; i < area; i++)
                to[matrix * area + i] =
                    shares[matrix * side + i / side] * of_columns[matrix * side + i % side];
    }
};

// Calls `run` on each part of a range of the tensor, with a span that has all its operands, and
// an aligned value.
template <class Rule, class Stored, class Run>
void for_each_part(rt_task task, const Reduced &tensor, rt_span &span, const Tile &range, Run run) {
    const Estimates<Stored> estimates = estimates_of<Rule, Stored>(tensor);
    EstimateBuffer<Stored> buffer;
    for (uint64_t offset = 0; offset < range.size; offset += estimates_at_once) {
        const Tile part = range.part(offset, estimates_at_once);
        if (tensor.is_factored()) {
            buffer.fill(estimates, part.begin, part.size);
            point_at_estimates(span, buffer.numbers, part.begin);
        }
        const Tile own = {span, part.begin, part.size};
        if (has_unaligned_value(span))
            through_aligned_copy(task, own, [&](Tile copy) { return run(copy), rt_finding{}; });
        else
            run(own);
    }
}

template <class Rule, class T> struct SquareSums {
    static constexpr uint64_t width = 16;
    static constexpr unsigned uses_at_most = Stepping<Rule>::always | SlotsOf<Rule>::optional;
    const Constants<T> constants;
    double value[width] = {}, direction[width] = {};

    // Sums `Rounds` elements per lane before adding to its total, to shorten the chain of adds.
    template <unsigned Uses, uint64_t Rounds>
    RT_INLINE void add_rounds(const Constants<T> &k, T *const *operands, uint64_t begin,
                              uint64_t lanes) {
#pragma omp simd
        for (uint64_t lane = 0; lane < lanes; lane++) {
            double of_value = 0, of_direction = 0;
#pragma GCC unroll 8
            for (uint64_t round = 0; round < Rounds; round++)
                add_element<Uses>(k, operands, begin + round * width + lane, of_value,
                                  of_direction);
            value[lane] += of_value, direction[lane] += of_direction;
        }
    }

    template <unsigned Uses>
    static RT_INLINE void add_element(const Constants<T> &k, T *const *operands, uint64_t i,
                                      double &of_value, double &of_direction) {
        T x[RT_OPERAND_COUNT];
#pragma GCC unroll 8
        for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
            x[operand] = is_read(Uses, operand) ? operands[operand][i] : T(0);
        measure_element<Rule>(k, Uses, x, of_value, of_direction);
    }

    template <unsigned Uses> void add(T *const *arrays, uint64_t size, Lookahead<T> ahead) {
        // Copies, so that the compiler knows that stores leave them alone.
        const Constants<T> k = constants;
        T *const operands[] = {arrays[0], arrays[1], arrays[2], arrays[3], arrays[4]};
        uint64_t begin = 0;
        for (; begin + run_of<T> <= size; begin += run_of<T>) {
            ahead.template next_run<RT_READS_VALUE | RT_READS_GRADIENT>();
            add_rounds<Uses, run_of<T> / width>(k, operands, begin, width);
        }
        for (; begin < size; begin += width)
            add_rounds<Uses, 1>(k, operands, begin, at_most(size - begin, width));
    }

    void add(const Tile &tile) {
        const uint64_t stride = is_all_in<T>(tile.span) ? tile.size : part_size;
        const Lookahead<T> ahead(tile);
        Stage<T> stage;
        for (uint64_t offset = 0; offset < tile.size; offset += stride) {
            const Tile part = tile.part(offset, stride);
            stage.load(part, false);
            with_uses<Stepping<Rule>>(tile.span.uses, [&]<unsigned Uses> {
                add<Uses & uses_at_most>(stage.operands, part.size, {ahead, offset});
            });
        }
    }

    rt_square_sums total() const {
        rt_square_sums sums = {};
        for (uint64_t lane = 0; lane < width; lane++)
            sums.value += value[lane], sums.direction += direction[lane];
        return sums;
    }
};

template <class Rule, class Stored, class T> void sum_tensor(const Reduced &tensor, uint64_t tile) {
    rt_span span = tensor.span;
    span.uses &= ~RT_KEEPS_AVERAGE; // this stage does not read the average, so do not prefetch it
    const uint64_t size = tensor.plan.tile_size;
    SquareSums<Rule, T> sums = {constants_of<T>(constants_for_formula(tensor), span)};
    const Tile range = Tile{span, 0, span.size}.part(tile * size, size);
    for_each_part<Rule, Stored>(RT_TASK_MEASURE, tensor, span, range,
                                [&](const Tile &part) { sums.add(part); });
    tensor.plan.sums[tile] = sums.total();
}

template <class Rule> void rescale(const Reduced &tensor) {
    rt_square_sums all = {};
    for (uint64_t tile = 0; tile < tensor.plan.tile_count[RT_SUM_TENSOR]; tile++) {
        all.value += tensor.plan.sums[tile].value;
        all.direction += tensor.plan.sums[tile].direction;
    }
    *tensor.plan.rescaled = rescaled<Rule>(tensor, all);
}

template <class Rule, class Stored>
void run_formula(const rt_batch &batch, const Reduced &tensor, uint64_t tile) {
    using Formula = Stepping<Rule>;
    const rt_constants &constants = *tensor.plan.rescaled;
    rt_span span = tensor.span;
    if (needs_double(constants)) {
        span.exact = true;
        rt_float_mode_set(false);
    }
    const uint64_t index = span.first_tile + tile;
    const Tile range = tile_of_span(span, index);
    uint64_t misfit = RT_NO_MISFIT;
    for_each_part<Rule, Stored>(batch.task, tensor, span, range, [&](const Tile &part) {
        if (batch.task == RT_TASK_REHEARSE) {
            const auto loop = loop_for<Formula, double>(span.uses);
            misfit = at_most(misfit, rehearse_tile(loop, constants, part).rehearsal.misfit);
        } else if (computes_in_double(span)) {
            apply_tile(loop_for<Formula, double>(span.uses), constants, part);
        } else {
            apply_tile(loop_for<Formula, float>(span.uses), constants, part);
        }
    });
    if (batch.task == RT_TASK_REHEARSE)
        batch.findings[index].rehearsal = {0, misfit};
}

template <class Rule, class Stored>
void run_tile(const rt_batch &batch, const Reduced &tensor, int stage, uint64_t tile) {
    switch (stage) {
    case RT_SUM_LINES:
        return tensor.plan.has_blocks
                   ? sum_block<Stored>(tensor, tile)
                   : sum_lines<Stored>(tensor, tile_of_gradient(tensor.plan, tile));
    case RT_JOIN_PARTS: {
        const LineTile lines = joining_tile(tensor.plan, tile);
        for (uint64_t i = 0; i < lines.line_count; i++)
            join_parts<Stored>(tensor, lines, lines.first_line + i);
        return;
    }
    case RT_AVERAGE_ROWS:
        return sum_lines<Stored>(tensor, summing_tile(tensor.plan, RT_MATRICES, tile));
    case RT_SUM_TENSOR:
        return computes_in_double(tensor.span) ? sum_tensor<Rule, Stored, double>(tensor, tile)
                                               : sum_tensor<Rule, float, float>(tensor, tile);
    case RT_RESCALE: return rescale<Rule>(tensor);
    default: return run_formula<Rule, Stored>(batch, tensor, tile);
    }
}

} // namespace

void RT_RUN_REDUCTION_TILES(const void *work, uint64_t begin, uint64_t end) {
    const auto &job = *static_cast<const rt_stage_job *>(work);
    const Reduced tensor(*job.batch, job.tensor);
    const rt_float_mode callers = rt_float_mode_enter();
    rt_float_mode_set(!tensor.span.exact);
    with_reducing_rule(job.batch->formula, [&]<class Rule>(Rule) {
        for (uint64_t tile = begin; tile < end; tile++)
            tensor.has_double_state() ? run_tile<Rule, double>(*job.batch, tensor, job.stage, tile)
                                      : run_tile<Rule, float>(*job.batch, tensor, job.stage, tile);
    });
    rt_float_mode_leave(callers);
}
