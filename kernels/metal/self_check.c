#include "kernels/metal/self_check.h"

#include <math.h>

#include "kernels/rules/table.h"

/* More than one partial or threadgroup, and ending inside a block. */
enum { SIZE = RT_PARTIAL_SIZE + 100 };

/* Rounding at random may turn a last bit into a whole step of the format. */
enum { MOST_STRAYS = 4 };

typedef struct trial {
    rt_format formats[RT_OPERAND_COUNT];
} trial;

#define SLOTS(format) format, format, format
static const trial trials[] = {
    {{RT_FLOAT32, RT_FLOAT32, SLOTS(RT_FLOAT32)}},
    {{RT_FORMAT_FLOAT16_AND_INT16, RT_FLOAT16, SLOTS(RT_FLOAT32)}},
    {{RT_FORMAT_BFLOAT16_AND_INT16, RT_BFLOAT16, SLOTS(RT_FLOAT32)}},
    {{RT_FLOAT32, RT_FLOAT32, SLOTS(RT_FORMAT_STOCHASTIC_BFLOAT16)}},
    {{RT_FORMAT_BFLOAT16_AND_INT8, RT_BFLOAT16, RT_INT8, RT_UINT8, RT_UINT8}},
    {{RT_FORMAT_FLOAT16_AND_INT8, RT_FLOAT16, SLOTS(RT_INT8)}},
};

static const rt_constants constants = {
    .gradient_scale = 0.5,
    .coupled_decay = 0.1,
    .decoupled_decay = 0.02,
    .learning_rate = 0.1,
    .epsilon = 0.01,
    .second_keep = 0.9,
    .second_gain = 0.1,
    .root_correction = 1.25,
    .own = {0.3, 0.2, 0.7, 0.1, 0.4, 0.6},
    .root_headroom = 0x1p24,
    .random_key = 0x12345678,
};

/* One side's arrays, with room for any format. */
typedef struct side {
    float elements[RT_OPERAND_COUNT][SIZE];
    int16_t extras[RT_OPERAND_COUNT][SIZE];
    float numbers[SIZE];
} side;

static rt_batch batch_of(rt_task task, rt_formula formula, rt_span *span, const rt_constants *k) {
    span->size = span->tile_size = SIZE;
    return (rt_batch){task, formula, span, 1, 1, SIZE, k, 1, NULL, NULL};
}

static rt_span span_of(side *side, const trial *trial) {
    rt_span span = {.uses = 2 * RT_CLEARS_GRADIENT - 1};
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
        span.operands[operand] = side->elements[operand];
        span.extras[operand] = side->extras[operand];
        span.formats[operand] = trial->formats[operand];
    }
    return span;
}

/* Has the CPU copy an operand from the side's numbers, or to them. */
static rt_outcome convert(void *cpu, side *side, const trial *trial, int operand, bool to_numbers) {
    const int stored = to_numbers ? RT_GRADIENT : RT_VALUE;
    rt_span span = {.operands = {side->numbers, side->numbers}, .uses = RT_READS_GRADIENT};
    span.operands[stored] = side->elements[operand];
    span.extras[stored] = side->extras[operand];
    span.formats[stored] = trial->formats[operand];
    const rt_constants copying = {.own[RT_BLEND_GAIN] = 1};
    rt_batch batch = batch_of(RT_TASK_APPLY, RT_FORMULA_BLEND, &span, &copying);
    return rt_cpu_backend.run(cpu, &batch);
}

/* Between 1 and 2, so that nothing cancels. */
static rt_outcome fill(void *cpu, side *side, const trial *trial) {
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
        for (int i = 0; i < SIZE; i++)
            side->numbers[i] = 1 + (float)((37 * i + 101 * operand) % 257) / 257;
        RT_ATTEMPT(convert(cpu, side, trial, operand, false));
    }
    return RT_DONE;
}

static rt_outcome compare_extents(rt_metal_context *context, side *side, const trial *trial) {
    rt_span span = {.operands = {side->elements[RT_GRADIENT]},
                    .formats = {trial->formats[RT_GRADIENT]},
                    .measurement = RT_MEASURE_SQUARES};
    rt_batch on_gpu = batch_of(RT_TASK_MEASURE, 0, &span, &constants), on_cpu = on_gpu;
    RT_ATTEMPT(rt_metal_run(context, &on_gpu));
    RT_ATTEMPT(rt_cpu_backend.run(context->cpu, &on_cpu));
    const rt_extent found = on_gpu.findings->extent, right = on_cpu.findings->extent;
    if (found.largest == right.largest &&
        fabs(found.sum_of_squares - right.sum_of_squares) <= 1e-9 * right.sum_of_squares)
        return RT_DONE;
    return (rt_outcome){RT_ERROR_DEVICE, "in a self-check, the GPU's norm differs from the CPU's"};
}

static rt_outcome compare_steps(rt_metal_context *context, side *sides, const trial *trial,
                                rt_formula formula) {
    rt_span spans[] = {span_of(&sides[0], trial), span_of(&sides[1], trial)};
    rt_batch on_gpu = batch_of(RT_TASK_APPLY, formula, &spans[0], &constants);
    rt_batch on_cpu = batch_of(RT_TASK_APPLY, formula, &spans[1], &constants);
    RT_ATTEMPT(rt_metal_run(context, &on_gpu));
    RT_ATTEMPT(rt_cpu_backend.run(context->cpu, &on_cpu));
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++) {
        RT_ATTEMPT(convert(context->cpu, &sides[0], trial, operand, true));
        RT_ATTEMPT(convert(context->cpu, &sides[1], trial, operand, true));
        int strays = 0;
        for (int i = 0; i < SIZE; i++)
            strays += !(fabsf(sides[0].numbers[i] - sides[1].numbers[i]) <= 1e-4F);
        if (strays > (trial->formats[operand] == RT_FLOAT32 ? 0 : MOST_STRAYS))
            return (rt_outcome){RT_ERROR_DEVICE,
                                "in a self-check, the GPU's step differs from the CPU's"};
    }
    return RT_DONE;
}

/* Tries every rule that Metal runs, and every set of formats, at least once. */
static rt_outcome run_trials(rt_metal_context *context, side *sides) {
    const int32_t trial_count = sizeof trials / sizeof *trials;
    for (int32_t i = 0; i < trial_count || i < rt_rules.count; i++) {
        const trial *trial = &trials[i % trial_count];
        RT_ATTEMPT(fill(context->cpu, &sides[0], trial));
        sides[1] = sides[0];
        RT_ATTEMPT(compare_extents(context, &sides[0], trial));
        const rt_rule_definition *rule = &rt_rules.of[i % rt_rules.count];
        if (!rule->takes_direction)
            RT_ATTEMPT(compare_steps(context, sides, trial, rule->formula));
    }
    return RT_DONE;
}

rt_outcome rt_metal_self_check(rt_metal_context *context) {
    void *sides = NULL;
    RT_ATTEMPT(rt_metal_backend.allocate(context, RT_ON_DEVICE, 2 * sizeof(side), &sides));
    const rt_outcome outcome = run_trials(context, sides);
    rt_metal_backend.release(context, RT_ON_DEVICE, sides);
    return outcome;
}
