#ifndef RT_OPTIMIZER_H
#define RT_OPTIMIZER_H

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/optimizer/options.h"
#include "capi/optimizer/parameters.h"
#include "capi/optimizer/turn.h"
#include "capi/state/storage.h"
#include "capi/step/explain.h"
#include "capi/step/step.h"
#include "kernels/float_mode.h"

typedef struct rt_tensor {
    rt_shared_parameter *shared;
    uint64_t group;
    uint32_t name_hash; /* makes its random rounding its own, wherever it is in the list */
    int64_t step_count;
    rt_bounds bounds;
    /* The plan for the step in hand. */
    rt_bounds next_bounds;
    uint32_t constants_row;
    bool proved, is_remeasured;
} rt_tensor;

typedef struct rt_named_tensor {
    const char *name;
    uint64_t index;
} rt_named_tensor;

/* Per-tensor arrays have `count` entries unless they say otherwise. */
struct rt_adam {
    rt_turn turn;
    rt_settings settings;
    rt_queue queue;
    rt_storage storage;
    rt_step step;
    int64_t step_count, skipped_step_count, slow_step_count;
    rt_guard guard;
    rt_explanation latest_skip;

    uint64_t count;
    rt_tensor *tensors;
    const char **names;
    rt_named_tensor *by_name;
    rt_array *values, *gradients;
    double *gradient_norms;      /* as the latest survey found them */
    rt_array *checked_gradients; /* the latest passed ones, if they suit the present values */
    struct rt_listing *listing;  /* the state's keys, while they hold */

    rt_region *held; /* the values and any bound state, by address */
    uint64_t held_count;

    /* Scratch, so that a step need not allocate. */
    rt_extent *extents; /* RT_SLOT_LIMIT + 2 per tensor */
    rt_region *regions; /* as many as `held` has room for */
    rt_constants *constants;
    struct rt_cohort *cohorts;         /* 1 per row of constants */
    struct rt_group_plan *group_plans; /* 1 per group */
};

/* The constants that a group's latest tensor took, for the next one with the same step count. */
typedef struct rt_group_plan {
    int64_t step_count;
    uint32_t constants_row;
} rt_group_plan;

/* The largest magnitudes over some tensors, and the verdict of the proof on them. */
typedef struct rt_maxima {
    uint32_t count;
    bool is_proved;
    double gradient, value;
    rt_bounds bounds;
} rt_maxima;

/* The tensors of a step that share a row of constants. */
typedef struct rt_cohort {
    unsigned uses; /* their RT_USES_SLOT bits */
    bool suits_float;
    rt_maxima wide, float16; /* by the values' type: float16 has far less room than the others */
} rt_cohort;

/* Returns the status of `call`, made with the optimizer to itself and in the IEEE mode. */
#define RT_RETURN_IN_TURN(optimizer, call)                                                         \
    do {                                                                                           \
        RT_REQUIRE(optimizer);                                                                     \
        RT_TRY(rt_turn_take(&(optimizer)->turn));                                                  \
        const rt_float_mode callers = rt_float_mode_enter();                                       \
        const rt_status status = (call);                                                           \
        rt_float_mode_leave(callers);                                                              \
        rt_turn_give(&(optimizer)->turn);                                                          \
        return status;                                                                             \
    } while (0)

/* The same for a call that abandons a phased step. */
#define RT_RETURN_CHANGING(optimizer, call)                                                        \
    RT_RETURN_IN_TURN(optimizer, ((optimizer)->step.phase = RT_PHASE_IDLE, (call)))

static inline bool rt_is_checked(const rt_adam *optimizer) {
    return optimizer->settings.validation != RT_VALIDATION_NONE;
}

static inline bool rt_has_bound_state(const rt_adam *optimizer) {
    return optimizer->settings.state_storage == RT_STATE_BOUND;
}

static inline const rt_group *rt_group_of(const rt_adam *optimizer, uint64_t tensor) {
    return &optimizer->settings.groups[optimizer->tensors[tensor].group];
}

/* The RT_USES_SLOT bits of a tensor in the step that was last planned. */
static inline unsigned rt_slots_used(const rt_adam *optimizer, uint64_t tensor) {
    return optimizer->cohorts[optimizer->tensors[tensor].constants_row].uses;
}

static inline rt_label rt_label_of(const rt_adam *optimizer, const char *role, uint64_t index) {
    return (rt_label){role, optimizer->names[index], index};
}

/* The index of the tensor with this name, or `count` if there is none. */
uint64_t rt_find_tensor(const rt_adam *optimizer, const char *name);

/* Checks gradients that a step is only to read, and copies the table to `checked_gradients`. */
rt_status rt_take_passed_gradients(rt_adam *optimizer, const rt_array *gradients, uint64_t count);

/* Checks and takes these values and gradients. */
rt_status rt_bind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                  uint64_t count);

/* Refuses overlap among these values, gradients and pieces of bound state, and else makes them the
 * `held` regions. */
rt_status rt_hold_regions(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                          const rt_piece *pieces);

rt_status rt_check_state_is_bound(const rt_adam *optimizer, uint64_t tensor);

void rt_forget_listing(rt_adam *optimizer);

#endif
