#include "kernels/metal/batch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/metal/buffers.h"
#include "kernels/uses.h"

/* The most elements in a dispatch, so that the shaders count in 32 bits. */
enum { PART_SIZE = 1 << 22 };

#define FOR_EACH_SPAN(span, batch)                                                                 \
    for (const rt_span *(span) = (batch)->spans; (span) < (batch)->spans + (batch)->span_count;    \
         (span)++)

static bool runs_on_cpu(const rt_batch *batch, const rt_span *span) {
    bool needs_double = batch->task == RT_TASK_REHEARSE || span->exact;
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        needs_double |= is_used(span->uses, operand) && span->formats[operand] == RT_FLOAT64;
    return needs_double;
}

/* The bytes that `size` elements take in one of a span's arrays: 0 if it has no such array. */
static uint64_t bytes_of(const rt_batch *batch, const rt_span *span, int array, uint64_t size) {
    if (array == RT_AVERAGE_ARRAY) {
        const uint64_t bytes = span->formats[RT_VALUE] == RT_FLOAT64 ? 8 : 4;
        return span->uses & RT_KEEPS_AVERAGE ? size * bytes : 0;
    }
    const int operand = array % RT_OPERAND_COUNT;
    const rt_format format = span->formats[operand];
    const bool has_scales = format == RT_INT8 || format == RT_UINT8;
    if (!is_used(span->uses, operand))
        return 0;
    if (batch->task == RT_TASK_MEASURE)
        return array != RT_VALUE ? 0 : size * rt_dtype_size(has_scales ? RT_INT16 : format);
    if (array == operand)
        return size * rt_dtype_size(format);
    switch (format) {
    case RT_FORMAT_BFLOAT16_AND_INT16:
    case RT_FORMAT_FLOAT16_AND_INT16: return size * sizeof(int16_t);
    case RT_FORMAT_BFLOAT16_AND_INT8:
    case RT_FORMAT_FLOAT16_AND_INT8: return size;
    default: return has_scales ? rt_divide_up(size, RT_BLOCK_SIZE) * sizeof(int16_t) : 0;
    }
}

static bool locate_arrays(const rt_batch *batch, const rt_span *span, rt_place *places) {
    for (int array = 0; array < RT_MOST_ARRAYS; array++) {
        const uint64_t bytes = bytes_of(batch, span, array, span->size);
        void *const *addresses = array < RT_OPERAND_COUNT ? span->operands : span->extras;
        const void *address =
            array == RT_AVERAGE_ARRAY ? span->average : addresses[array % RT_OPERAND_COUNT];
        places[array] = bytes > 0 ? rt_locate(address, bytes) : (rt_place){0};
        if (bytes > 0 && !places[array].buffer)
            return false;
    }
    return true;
}

static bool reserve(rt_scratch *scratch, uint64_t bytes) {
    if (bytes > scratch->bytes) {
        free(scratch->memory);
        scratch->memory = malloc(2 * bytes);
        scratch->bytes = scratch->memory ? 2 * bytes : 0;
    }
    return bytes <= scratch->bytes;
}

static rt_outcome reserve_for(rt_metal_context *context, const rt_batch *batch) {
    const uint64_t dispatches = batch->span_count + batch->element_count / PART_SIZE;
    const uint64_t findings = batch->task == RT_TASK_APPLY ? 0 : batch->tile_count;
    if (!reserve(&context->cpu_spans, batch->span_count * sizeof(rt_span)) ||
        !reserve(&context->dispatches, dispatches * sizeof(rt_dispatch)) ||
        !reserve(&context->findings, findings * sizeof(rt_finding)))
        return RT_NO_MEMORY;
    const uint64_t partials = batch->task == RT_TASK_MEASURE
                                  ? batch->span_count + batch->element_count / RT_PARTIAL_SIZE
                                  : 1;
    if (partials * sizeof(rt_metal_partial) <= context->partials.length)
        return RT_DONE;
    rt_apple_release(context->partials.object);
    context->partials = (rt_buffer){0};
    return rt_apple_new_buffer(2 * partials * sizeof(rt_metal_partial), &context->partials);
}

static rt_metal_arguments arguments_of(const rt_batch *batch, const rt_span *span, uint64_t begin) {
    const uint64_t left = span->size - begin;
    rt_metal_arguments arguments = {.size = left < PART_SIZE ? (uint32_t)left : PART_SIZE,
                                    .formula = batch->formula,
                                    .uses = span->uses,
                                    .measurement = span->measurement,
                                    .random_offset = span->random_offset + (uint32_t)begin};
    for (int operand = 0; operand < RT_OPERAND_COUNT; operand++)
        arguments.formats[operand] = span->formats[operand];
    if (batch->task == RT_TASK_APPLY) {
        const rt_constants *exact = &batch->constants[span->row];
#define ROUND(name) arguments.constants.name = (float)exact->name;
        RT_FOR_EACH_CONSTANT(ROUND)
        ROUND(root_headroom)
        for (int i = 0; i < RT_OWN_CONSTANT_LIMIT; i++)
            ROUND(own[i])
        arguments.random_key = (uint32_t)exact->random_key;
    }
    return arguments;
}

/* How a batch is divided between the CPU and the GPU. */
typedef struct plan {
    rt_batch on_cpu;
    uint64_t dispatch_count, partial_count;
} plan;

static void add_to_cpu(const rt_metal_context *context, rt_span span, rt_batch *on_cpu) {
    span.first_tile = on_cpu->tile_count;
    on_cpu->tile_count += rt_divide_up(span.size, span.tile_size);
    on_cpu->element_count += span.size;
    ((rt_span *)context->cpu_spans.memory)[on_cpu->span_count++] = span;
}

static void add_to_gpu(const rt_metal_context *context, const rt_batch *batch, const rt_span *span,
                       const rt_place *places, plan *plan) {
    for (uint64_t begin = 0; begin < span->size; begin += PART_SIZE) {
        rt_dispatch *part = (rt_dispatch *)context->dispatches.memory + plan->dispatch_count++;
        *part = (rt_dispatch){.arguments = arguments_of(batch, span, begin)};
        const bool measures = batch->task == RT_TASK_MEASURE;
        for (int array = 0; array < (measures ? 1 : RT_MOST_ARRAYS); array++)
            part->arrays[array] =
                (rt_place){places[array].buffer ? places[array].buffer : context->partials.object,
                           places[array].offset + bytes_of(batch, span, array, begin)};
        part->simd_groups =
            rt_divide_up(part->arguments.size, measures ? RT_PARTIAL_SIZE : RT_BLOCK_SIZE);
        if (measures) {
            part->arrays[1] = (rt_place){context->partials.object,
                                         plan->partial_count * sizeof(rt_metal_partial)};
            plan->partial_count += part->simd_groups;
        }
    }
}

static rt_extent extent_of(const rt_metal_partial *partials, uint64_t count) {
    int32_t largest_bits = 0;
    double sum = 0;
    for (const rt_metal_partial *partial = partials; partial < partials + count; partial++) {
        largest_bits = partial->largest > largest_bits ? partial->largest : largest_bits;
        const uint64_t squares = ((uint64_t)partial->high << RT_PARTIAL_LOW_BITS) + partial->low;
        sum += ldexp((double)squares, partial->exponent);
    }
    float largest = 0;
    memcpy(&largest, &largest_bits, sizeof largest);
    return (rt_extent){largest, isfinite(largest) ? sum : largest};
}

/* Collects one finding per tile. The GPU's result for a whole span goes to the span's first tile.
 */
static void gather(const rt_metal_context *context, rt_batch *batch, const rt_finding *from_cpu) {
    const rt_metal_partial *from_gpu = (const rt_metal_partial *)context->partials.contents;
    batch->findings = context->findings.memory;
    memset(batch->findings, 0, batch->tile_count * sizeof(rt_finding));
    FOR_EACH_SPAN(span, batch) {
        rt_finding *findings = batch->findings + span->first_tile;
        if (runs_on_cpu(batch, span)) {
            const uint64_t tiles = rt_divide_up(span->size, span->tile_size);
            /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): the CPU ran this span */
            memcpy(findings, from_cpu, tiles * sizeof *findings);
            from_cpu += tiles;
        } else {
            const uint64_t partials = rt_divide_up(span->size, RT_PARTIAL_SIZE);
            findings->extent = extent_of(from_gpu, partials);
            from_gpu += partials;
        }
    }
}

rt_outcome rt_metal_run(rt_metal_context *context, rt_batch *batch) {
    RT_ATTEMPT(reserve_for(context, batch));
    plan plan = {.on_cpu = {.task = batch->task,
                            .formula = batch->formula,
                            .spans = context->cpu_spans.memory,
                            .constants = batch->constants,
                            .constants_count = batch->constants_count}};
    FOR_EACH_SPAN(span, batch) {
        rt_place places[RT_MOST_ARRAYS];
        if (!locate_arrays(batch, span, places))
            return (rt_outcome){RT_ERROR_INVALID_ARGUMENT,
                                "an array does not lie within one registered MTLBuffer"};
        if (runs_on_cpu(batch, span))
            add_to_cpu(context, *span, &plan.on_cpu);
        else
            add_to_gpu(context, batch, span, places, &plan);
    }
    /* The GPU goes first, since the CPU's share of a write cannot fail. */
    const bool writes = batch->task == RT_TASK_APPLY;
    RT_ATTEMPT(rt_apple_run(writes ? RT_KERNEL_APPLY : RT_KERNEL_MEASURE,
                            context->dispatches.memory, plan.dispatch_count));
    if (plan.on_cpu.span_count > 0)
        RT_ATTEMPT(rt_cpu_backend.run(context->cpu, &plan.on_cpu));
    if (!writes)
        gather(context, batch, plan.on_cpu.findings);
    return RT_DONE;
}
