/* The struct behind an rt_adam. capi/state and capi/step are the code that works on it. */
#ifndef RT_OPTIMIZER_H
#define RT_OPTIMIZER_H

#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/multiplier.h"
#include "capi/optimizer/ledger.h"
#include "capi/optimizer/options.h"
#include "capi/optimizer/parameters.h"
#include "capi/optimizer/plan.h"
#include "capi/optimizer/turn.h"
#include "capi/rules/layout.h"
#include "kernels/float_mode.h"

typedef struct rt_tensor {
    rt_shared_parameter *shared;
    uint64_t group;
    uint32_t name_hash; /* seeds its random rounding, whatever its place in the list */
    int64_t step_count;
    rt_running running;
    rt_bounds bounds;
    /* The plan for the step in hand. */
    rt_bounds next_bounds;
    uint32_t row;
    bool proved, is_remeasured;
} rt_tensor;

typedef struct rt_named_tensor {
    const char *name;
    uint64_t index;
} rt_named_tensor;

/* A range of a tensor's elements, with one array for each field that it has. */
typedef struct rt_piece {
    uint64_t begin, size;
    void *fields[RT_ARRAY_FIELDS];
} rt_piece;

typedef struct rt_storage {
    rt_piece *pieces;
    uint64_t *first_piece; /* per tensor, and one more to end the last */
    void **allocations;
    uint64_t allocation_count, page_count;
    uint64_t spilled_bytes; /* the size of the one allocation, if that is spilled */
    pid_t spilling_process; /* 0 unless the state is spilled */
    char *spill_place;      /* NULL unless the state is spilled */
} rt_storage;

/* The values, one after another in host memory, while the average is in their place. */
typedef struct rt_stash {
    void *memory; /* NULL at other times */
    uint64_t bytes;
} rt_stash;

/* For a rule that takes directions: see capi/matrices/directions.h. */
typedef struct rt_directions {
    rt_multiplier multiplier;
    void *memory; /* of the directions that are not the caller's; NULL until a step needs it */
    /* One per tensor, for the step in hand. */
    rt_array *arrays;
    rt_extent *extents;
    struct rt_stack *stacks;
} rt_directions;

#define RT_FOR_EACH_PIECE(piece, storage, tensor)                                                  \
    for (const rt_piece *(piece) = (storage)->pieces + (storage)->first_piece[tensor];             \
         (piece) < (storage)->pieces + (storage)->first_piece[(tensor) + 1]; (piece)++)

/* Per-tensor arrays have `count` entries unless they say otherwise. */
struct rt_adam {
    rt_turn turn;
    rt_settings settings;
    rt_queue queue;
    rt_storage storage;
    rt_step step;
    int64_t step_count, skipped_step_count, slow_step_count;
    int64_t is_evaluating; /* the state's "mode" */
    rt_stash stash;
    rt_directions directions;
    rt_guard guard;
    rt_step_stats last_stats;
    rt_explanation latest_skip;
    rt_host_ledger *ledger; /* NULL unless a GPU decides the steps */

    uint64_t count;
    rt_tensor *tensors;
    const char **names;
    rt_named_tensor *by_name;
    rt_array *values, *gradients;
    double *gradient_norms;      /* as the latest survey found them */
    rt_array *checked_gradients; /* the latest passed ones, which need no second check */
    struct rt_sparse *sparse;    /* NULL until a gradient is a list of rows */
    struct rt_listing *listing;  /* the state's keys, or NULL */

    rt_region *held; /* the values and any bound state, by address */
    uint64_t held_count;

    /* Scratch, so that a step need not allocate. */
    rt_extent *extents; /* RT_SLOT_LIMIT + 2 per tensor */
    rt_region *regions; /* as many as `held` has room for */
    struct rt_start_scratch *start_scratch;
    rt_constants *constants; /* 1 per row */
    rt_row *rows;
    rt_group_plan *group_plans;       /* 1 per group */
    struct rt_reductions *reductions; /* NULL unless the rule reduces */
};

/* For an optimizer whose GPU decides its steps: see ledger.h. rt_settle fetches the counts, bounds
 * and guard from the device, and rt_publish sends them back. Both need a ledger, and wait.
 * rt_tell_device passes on changed options or addresses, and does not wait. */
rt_status rt_settle(rt_adam *optimizer);
rt_status rt_publish(rt_adam *optimizer);
enum { RT_NEW_OPTIONS = 1, RT_NEW_ARRAYS = 2 };
rt_status rt_tell_device(rt_adam *optimizer, unsigned changes);

static inline rt_status rt_before_reading(rt_adam *optimizer) {
    return optimizer->ledger ? rt_settle(optimizer) : RT_OK;
}

static inline rt_status rt_before_writing(rt_adam *optimizer) {
    RT_TRY(rt_turn_check_outermost(&optimizer->turn));
    return rt_before_reading(optimizer);
}

static inline rt_status rt_after_writing(rt_adam *optimizer) {
    return optimizer->ledger ? rt_publish(optimizer) : RT_OK;
}

static inline rt_status rt_abandon_step(rt_adam *optimizer) {
    RT_TRY(rt_turn_check_outermost(&optimizer->turn));
    optimizer->step.phase = RT_PHASE_IDLE;
    return RT_OK;
}

/* The body of an entry point. It locks the optimizer, enters the IEEE floating-point mode, makes
 * the three calls in order until one fails, and returns that status. */
#define RT_RETURN_BETWEEN(optimizer, before, call, after)                                          \
    do {                                                                                           \
        RT_REQUIRE(optimizer);                                                                     \
        RT_TRY(rt_turn_take(&(optimizer)->turn));                                                  \
        const rt_float_mode callers = rt_float_mode_enter();                                       \
        rt_status status = (before);                                                               \
        status = status == RT_OK ? (call) : status;                                                \
        status = status == RT_OK ? (after) : status;                                               \
        rt_float_mode_leave(callers);                                                              \
        rt_turn_give(&(optimizer)->turn);                                                          \
        return status;                                                                             \
    } while (0)

/* For a call that needs no count, bound or statistic, and so does not wait for queued steps. */
#define RT_RETURN_AT_ONCE(optimizer, call) RT_RETURN_BETWEEN(optimizer, RT_OK, call, RT_OK)

/* For a call that only reads. */
#define RT_RETURN_IN_TURN(optimizer, call)                                                         \
    RT_RETURN_BETWEEN(optimizer, rt_before_reading(optimizer), call, RT_OK)

/* For a call that writes, such as a phase of a step. It is refused from inside the callback that
 * multiplies Muon's matrices, since a step is then under way. */
#define RT_RETURN_STEPPING(optimizer, call)                                                        \
    RT_RETURN_BETWEEN(optimizer, rt_before_writing(optimizer), call, rt_after_writing(optimizer))

/* The same for a call that abandons a phased step. */
#define RT_RETURN_CHANGING(optimizer, call)                                                        \
    RT_RETURN_STEPPING(optimizer, ((optimizer)->step.phase = RT_PHASE_IDLE, (call)))

/* For a call that changes only options or addresses. It abandons a phased step too, but does not
 * wait for queued ones. */
#define RT_RETURN_TELLING(optimizer, changes, call)                                                \
    RT_RETURN_BETWEEN(optimizer, rt_abandon_step(optimizer), call,                                 \
                      rt_tell_device(optimizer, changes))

static inline bool rt_is_checked(const rt_adam *optimizer) {
    return optimizer->settings.validation != RT_VALIDATION_NONE;
}

static inline bool rt_has_bound_state(const rt_adam *optimizer) {
    return optimizer->settings.state_storage == RT_STATE_BOUND;
}

static inline rt_status rt_check_not_torn(const rt_adam *optimizer) {
    if (optimizer->queue.write_lost)
        return RT_FAIL(RT_ERROR_DEVICE, "the device failed after writing began, so values and "
                                        "state may be torn; load a saved state to step again");
    return RT_OK;
}

/* For a call that takes one item per parameter. `items` names them, in the plural. */
static inline rt_status rt_check_one_each(const rt_adam *optimizer, uint64_t count,
                                          const char *items) {
    if (count != optimizer->count)
        return RT_REFUSE("%" PRIu64 " %s were given for %" PRIu64 " parameters", count, items,
                         optimizer->count);
    return RT_OK;
}

/* The same for a call that gives one item per parameter. */
static inline rt_status rt_check_room_for_each(const rt_adam *optimizer, uint64_t count,
                                               const char *items) {
    if (count != optimizer->count)
        return RT_REFUSE("there is room for %" PRIu64 " %s, but the optimizer has %" PRIu64
                         " parameters",
                         count, items, optimizer->count);
    return RT_OK;
}

/* Refuses while the average is swapped in, since the values then do not match the state. */
static inline rt_status rt_check_average_is_out(const rt_adam *optimizer) {
    if (optimizer->stash.memory)
        return RT_REFUSE("the average is swapped into the values; put them back first");
    return RT_OK;
}

static inline bool rt_takes_directions(const rt_adam *optimizer) {
    return optimizer->settings.rule->takes_direction;
}

static inline rt_status rt_check_takes_directions(const rt_adam *optimizer) {
    if (!rt_takes_directions(optimizer))
        return RT_REFUSE("%s takes no matrix products", optimizer->settings.rule->name);
    return RT_OK;
}

/* A formula has its direction in the place after its slots. */
static inline int rt_direction_operand(const rt_adam *optimizer) {
    return RT_SLOT + optimizer->settings.rule->slot_count;
}

static inline const rt_group *rt_group_of(const rt_adam *optimizer, uint64_t tensor) {
    return &optimizer->settings.groups[optimizer->tensors[tensor].group];
}

/* The RT_USES_SLOT and RT_KEEPS_AVERAGE bits of a tensor in the step that was last planned. */
static inline unsigned rt_slots_used(const rt_adam *optimizer, uint64_t tensor) {
    return optimizer->rows[optimizer->tensors[tensor].row].uses;
}

static inline rt_label rt_label_of(const rt_adam *optimizer, const char *role, uint64_t index) {
    return (rt_label){role, optimizer->names[index], index};
}

/* The tensor whose value holds this address, which one of them must, and the element there. */
static inline uint64_t rt_find_value(const rt_adam *optimizer, const void *address,
                                     uint64_t *element) {
    for (uint64_t i = 0;; i++) {
        const rt_array *value = &optimizer->values[i];
        *element = ((uintptr_t)address - (uintptr_t)value->data) / rt_dtype_size(value->dtype);
        if (*element < value->size)
            return i;
    }
}

static inline int rt_compare_names(const void *left, const void *right) {
    return strcmp(((const rt_named_tensor *)left)->name, ((const rt_named_tensor *)right)->name);
}

/* The list of the state's keys is made on demand, and dropped whenever it may have changed. */
static inline void rt_forget_listing(rt_adam *optimizer) {
    free(optimizer->listing);
    optimizer->listing = NULL;
}

#endif
