#ifndef RT_OPTIMIZER_H
#define RT_OPTIMIZER_H

#include <pthread.h>

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/options.h"
#include "capi/parameters.h"
#include "capi/storage.h"
#include "kernels/float_mode.h"

typedef struct rt_tensor {
    rt_shared_parameter *shared;
    uint64_t group;
    int64_t step_count;
    rt_bounds bounds;
    /* The plan for the step in hand. */
    rt_bounds next_bounds;
    uint32_t constants_row;
    bool proved;
} rt_tensor;

typedef struct rt_named_tensor {
    const char *name;
    uint64_t index;
} rt_named_tensor;

/* Per-tensor arrays have `count` entries unless they say otherwise. */
struct rt_adam {
    pthread_mutex_t turn;
    rt_settings settings;
    rt_queue queue;
    rt_storage storage;
    int64_t step_count, skipped_step_count, slow_step_count;

    uint64_t count;
    rt_tensor *tensors;
    const char **names;
    rt_named_tensor *by_name;
    rt_array *values, *gradients;
    rt_array *checked_gradients; /* the latest passed ones, if they suit the present values */
    struct rt_listing *listing;  /* the state's keys, while they hold */

    /* Scratch, so that a step need not allocate. */
    rt_extent *extents; /* RT_SLOT_LIMIT + 2 per tensor */
    rt_region *regions; /* 2 per tensor */
    rt_constants *constants;
    struct rt_group_plan *group_plans; /* 1 per group */
};

/* The constants that a group's latest tensor took, for the next one with the same step count. */
typedef struct rt_group_plan {
    int64_t step_count;
    uint32_t constants_row;
    unsigned uses;
    bool suits_float;
} rt_group_plan;

/* Returns the status of `call`, made with the optimizer to itself and in the IEEE mode. */
#define RT_RETURN_IN_TURN(optimizer, call)                                                         \
    do {                                                                                           \
        RT_REQUIRE(optimizer);                                                                     \
        pthread_mutex_lock(&(optimizer)->turn);                                                    \
        const rt_float_mode callers = rt_float_mode_enter();                                       \
        const rt_status status = (call);                                                           \
        rt_float_mode_leave(callers);                                                              \
        pthread_mutex_unlock(&(optimizer)->turn);                                                  \
        return status;                                                                             \
    } while (0)

static inline rt_label rt_label_of(const rt_adam *optimizer, const char *role, uint64_t index) {
    return (rt_label){role, optimizer->names[index], index};
}

/* The index of the tensor with this name, or `count` if there is none. */
uint64_t rt_find_tensor(const rt_adam *optimizer, const char *name);

/* Checks gradients for rt_adam_step_with. */
rt_status rt_check_passed_gradients(rt_adam *optimizer, const rt_array *gradients, uint64_t count);

/* Checks and takes these values and gradients. */
rt_status rt_bind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                  uint64_t count);

void rt_forget_listing(rt_adam *optimizer);

#endif
