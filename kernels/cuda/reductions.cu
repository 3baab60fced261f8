// The stages of a rule that looks at whole tensors. Each launch runs one stage of every tensor.
#include "kernels/cuda/apply.cuh"
#include "kernels/cuda/line_sums.cuh"
#include "kernels/reductions/rescaling.hpp"

namespace {

static_assert(RT_JOINED_LINES_PER_TILE == rt_cuda_block_threads);

// A block's shared memory.
struct alignas(16) Room {
    static constexpr unsigned bytes = 16384;
    union {
        float floats[bytes / sizeof(float)];
        double doubles[bytes / sizeof(double)];
    };
    rt_span span;
};

// This and add_squares are not inlined, so that each has all the registers to itself.
template <class Rule, class Stored>
__device__ __noinline__ void fill_estimates(const Reduced tensor, uint64_t begin, unsigned size,
                                            Stored *buffer) {
    const Estimates<Stored> estimates = estimates_of<Rule, Stored>(tensor);
    for (unsigned at = threadIdx.x * group_size; at < size; at += elements_per_round)
        estimates.fill(begin + at, at_most(size - at, unsigned(group_size)), buffer + at);
}

// Calls `run` on each part of a range of the tensor, with a span that has all its operands.
template <class Rule, class Stored, class Run>
RT_INLINE void for_each_part(const Reduced &tensor, const Tile &range, bool is_exact, Room &room,
                             Run run) {
    constexpr unsigned most = Room::bytes / sizeof(Stored);
    Stored *const buffer = reinterpret_cast<Stored *>(room.doubles);
    if (threadIdx.x == 0) {
        room.span = tensor.span;
        room.span.exact = is_exact;
    }
    for (uint64_t offset = 0; offset < range.size; offset += most) {
        const Tile part = range.part(offset, most);
        if (tensor.is_factored()) {
            if (threadIdx.x == 0)
                point_at_estimates(room.span, buffer, part.begin);
            fill_estimates<Rule>(tensor, part.begin, unsigned(part.size), buffer);
        }
        __syncthreads();
        run(Tile{room.span, part.begin, part.size});
        __syncthreads();
    }
}

template <class Rule, class Layout, class T>
__device__ __noinline__ rt_square_sums add_squares(const Reduced tensor, const Tile part,
                                                   rt_square_sums sums) {
    const Constants<T> k = constants_of<T>(constants_for_formula(tensor), part.span);
    const unsigned uses = uses_of<Stepping<Rule>>(part.span), size = unsigned(part.size);
#pragma unroll 1
    for (unsigned at = threadIdx.x * group_size; at < size; at += elements_per_round) {
        Group<T> numbers[RT_OPERAND_COUNT] = {};
        load_groups<Layout>(part, uses, {at, size}, numbers);
#pragma unroll
        for (int i = 0; i < group_size; i++) {
            T x[RT_OPERAND_COUNT];
            for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
                x[operand] = numbers[operand].of[i];
            if (at + i < size)
                measure_element<Rule>(k, uses, x, sums.value, sums.direction);
        }
    }
    return sums;
}

template <class Rule, rt_format Value, rt_format Gradient>
RT_INLINE bool try_adding(const Reduced &tensor, const Tile &part, rt_square_sums &sums) {
    using Layout = FixedLayout<Stepping<Rule>, Value, Gradient, RT_FLOAT32>;
    const rt_format *formats = part.span.formats;
    const bool suits = formats[RT_VALUE] == Value && formats[RT_GRADIENT] == Gradient &&
                       formats[RT_SLOT] == RT_FLOAT32 && has_whole_warps(part);
    if (suits)
        sums = add_squares<Rule, Layout, float>(tensor, part, sums);
    return suits;
}

// Returns this thread's share of the sums.
template <class Rule, class Stored>
RT_INLINE rt_square_sums sum_tensor(const Reduced &tensor, uint64_t tile, Room &room) {
    using Any = AnyLayout<Stepping<Rule>>;
    const rt_span &span = tensor.span;
    const uint64_t size = tensor.plan.tile_size;
    const Tile range = Tile{span, 0, span.size}.part(tile * size, size);
    rt_square_sums sums = {};
    for_each_part<Rule, Stored>(tensor, range, span.exact, room, [&](const Tile &part) {
        if (sizeof(Stored) == 8 || span.exact)
            sums = add_squares<Rule, Any, double>(tensor, part, sums);
        else if (!try_adding<Rule, RT_FLOAT32, RT_FLOAT32>(tensor, part, sums) &&
                 !try_adding<Rule, RT_FORMAT_BFLOAT16_AND_INT16, RT_BFLOAT16>(tensor, part, sums))
            sums = add_squares<Rule, Any, float>(tensor, part, sums);
    });
    return sums;
}

RT_INLINE rt_square_sums sum_over_block(rt_square_sums own) {
    return {reduce_block(own.value, [](double a, double b) { return a + b; }),
            reduce_block(own.direction, [](double a, double b) { return a + b; })};
}

template <class Rule> RT_INLINE void rescale(const Reduced &tensor) {
    rt_square_sums own = {};
    const uint64_t count = tensor.plan.tile_count[RT_SUM_TENSOR];
    for (uint64_t tile = threadIdx.x; tile < count; tile += rt_cuda_block_threads) {
        own.value += tensor.plan.sums[tile].value;
        own.direction += tensor.plan.sums[tile].direction;
    }
    const rt_square_sums all = sum_over_block(own);
    if (threadIdx.x == 0)
        *tensor.plan.rescaled = rescaled<Rule>(tensor, all);
}

template <class Rule, rt_task Task, class Stored>
RT_INLINE void run_formula(const rt_batch &batch, const Reduced &tensor, Room &room) {
    const rt_constants &constants = *tensor.plan.rescaled;
    const bool is_exact = tensor.span.exact || needs_double(constants);
    const Tile range = tile_of_span(tensor.span, blockIdx.x);
    rt_finding found;
    found.rehearsal = {0, RT_NO_MISFIT};
    for_each_part<Rule, Stored>(tensor, range, is_exact, room, [&](const Tile &part) {
        uint64_t &misfit = found.rehearsal.misfit;
        if constexpr (Task == RT_TASK_APPLY)
            apply_in_any_layout<Stepping<Rule>>(constants, part);
        else
            misfit =
                at_most(misfit, rehearse_tile<Stepping<Rule>>(constants, part).rehearsal.misfit);
    });
    if constexpr (Task == RT_TASK_REHEARSE)
        report_rehearsal(batch, found);
}

template <class Rule, rt_task Task, class Stored>
RT_INLINE void run_tile(const rt_batch &batch, const Reduced &tensor, int stage, Room &room) {
    const rt_tensor_job &plan = tensor.plan;
    const uint64_t tile = blockIdx.x - plan.first_tile[stage];
    switch (stage) {
    case RT_SUM_LINES: return sum_lines<Stored>(tensor, tile_of_gradient(plan, tile), room.doubles);
    case RT_JOIN_PARTS:
        if (const LineTile lines = joining_tile(plan, tile); threadIdx.x < lines.line_count)
            join_parts<Stored>(tensor, lines, lines.first_line + threadIdx.x);
        return;
    case RT_AVERAGE_ROWS:
        return sum_lines<Stored>(tensor, summing_tile(plan, RT_MATRICES, tile), room.doubles);
    case RT_SUM_TENSOR: {
        const rt_square_sums sums = sum_over_block(sum_tensor<Rule, Stored>(tensor, tile, room));
        if (threadIdx.x == 0)
            plan.sums[tile] = sums;
        return;
    }
    case RT_RESCALE: return rescale<Rule>(tensor);
    default: return run_formula<Rule, Task, Stored>(batch, tensor, room);
    }
}

RT_INLINE uint64_t tensor_of_block(const rt_batch &batch, int stage) {
    uint64_t low = 0, high = batch.span_count;
    while (high - low > 1) {
        const uint64_t middle = (low + high) / 2;
        (batch.reductions[middle].first_tile[stage] <= blockIdx.x ? low : high) = middle;
    }
    return low;
}

template <class Rule, rt_task Task>
__global__ void __launch_bounds__(rt_cuda_block_threads, 4) run_stage(rt_batch batch, int stage) {
    __shared__ Room room;
    const Reduced tensor(batch, tensor_of_block(batch, stage));
    if (tensor.has_double_state())
        run_tile<Rule, Task, double>(batch, tensor, stage, room);
    else
        run_tile<Rule, Task, float>(batch, tensor, stage, room);
}

} // namespace

rt_cuda_staged_kernel rt_cuda_reduction_kernel(rt_task task, rt_formula formula) {
    rt_cuda_staged_kernel kernel = nullptr;
    with_reducing_rule(formula, [&]<class Rule>(Rule) {
        kernel = task == RT_TASK_APPLY ? run_stage<Rule, RT_TASK_APPLY>
                                       : run_stage<Rule, RT_TASK_REHEARSE>;
    });
    return kernel;
}
