/* What an optimizer knows of the step in hand. The code in capi/step fills it in. */
#ifndef RT_PLAN_H
#define RT_PLAN_H

#include "capi/queue.h"
#include "kernels/rules/table.h"

typedef enum rt_phase {
    RT_PHASE_IDLE,
    RT_PHASE_MEASURED,
    RT_PHASE_AGREED,
    RT_PHASE_QUEUED_MEASURE,
    RT_PHASE_QUEUED_AGREE
} rt_phase;

/* The step in hand. */
typedef struct rt_step {
    rt_adam *optimizer;
    rt_phase phase;
    const rt_array *gradients;
    bool clears_gradients, has_sparse;
    bool has_other_participants; /* which this call cannot see */
    rt_guard guard; /* a copy, so that a step that fails leaves the optimizer's alone */
    double gradient_scale;
    rt_step_stats stats;
    rt_extent *gradient_extents, *value_extents, *slot_extents;
    const rt_extent *direction_extents; /* NULL until the directions have been measured */
    bool has_callers_directions;
    uint64_t row_count;
    bool all_proved;
    rt_misfit misfit;
} rt_step;

#define FOR_EACH_STEPPED(i, step)                                                                  \
    for (uint64_t(i) = 0; (i) < (step)->optimizer->count; (i)++)                                   \
        if ((step)->gradients[i].data)

/* The row of constants that a group's latest tensor took. The group's next tensor reuses it if its
 * step count and running numbers are the same. */
typedef struct rt_group_plan {
    bool has_row;
    uint32_t row;
} rt_group_plan;

/* The largest magnitudes over some tensors, and the verdict of the proof on them. */
typedef struct rt_maxima {
    uint32_t count;
    bool is_proved;
    double gradient, value, direction;
    uint64_t size;
    rt_bounds bounds;
} rt_maxima;

/* A row is tensors of a step that share their constants, as their options, step counts and
 * running numbers agree. */
typedef struct rt_row {
    const double *options;
    int64_t step_count;
    rt_running running, next_running; /* before the step, and after it */
    unsigned uses;                    /* their RT_USES_SLOT and RT_KEEPS_AVERAGE bits */
    rt_dtype value_type;              /* theirs if the rule reduces, and else 0 */
    bool suits_float;
    rt_maxima wide, float16; /* by the values' type: float16 has far less room than the others */
} rt_row;

#endif
