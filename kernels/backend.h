/* What a backend (CPU, CUDA or Metal) provides: one table of functions. */
#ifndef RT_BACKEND_H
#define RT_BACKEND_H

#include <stdbool.h>
#include <stddef.h>

#include "kernels/batch.h"
#include "kernels/losses/job.h"
#include "kernels/matrices/job.h"
#include "kernels/step/ledger.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rt_outcome {
    rt_status status;
    const char *reason; /* if the status is not RT_OK; lasts until the thread's next call */
} rt_outcome;

/* A backend's status for a device that failed part way through a write. */
enum { RT_ERROR_TORN = -1 };

typedef enum rt_residence {
    RT_ON_DEVICE,
    RT_PINNED_ON_HOST, /* where the device can reach it, slowly */
    RT_OUT_OF_REACH
} rt_residence;

/* `context` is the backend's own: a device, a stream and scratch memory, for one thread at a time.
 * Everything that is asked of one context happens in order. */
typedef struct rt_backend_table {
    /* Whether it can run here. NULL in a backend that was not built, which has nothing else. */
    rt_outcome (*probe)(void);
    uint64_t apply_tile_size;
    uint64_t least_finding_tile_size;
    /* How many lines that lie side by side a tile of a reduction sums. 0 in a backend that has no
     * reductions. */
    uint64_t lines_side_by_side;
    /* Not 0 in a backend that sums matrices in blocks. It takes tensors of at least this size one
     * after another, so their partial sums can share memory. */
    uint64_t least_size_in_turn;

    rt_outcome (*open)(int32_t device, void **context);
    void (*close)(void *context);
    void (*set_stream)(void *context, void *stream);
    rt_outcome (*stream_wait)(void *context, void *other);
    rt_outcome (*finish)(void *context);

    /* Zeroed, and aligned at least as malloc's. */
    rt_outcome (*allocate)(void *context, rt_residence where, uint64_t bytes, void **memory);
    void (*release)(void *context, rt_residence where, void *memory);
    rt_residence (*residence_of)(void *context, const void *memory);
    /* Between host and backend memory, either way; complete on return. */
    rt_outcome (*copy)(void *context, void *to, const void *from, uint64_t bytes);

    /* RT_TASK_APPLY may return before it is done, and has written nothing if it fails, unless with
     * RT_ERROR_TORN. The other tasks wait, and point batch->findings at results that last until the
     * next call. */
    rt_outcome (*run)(void *context, rt_batch *batch);
    /* Only a survey may have no rows. It waits only if `total` is not NULL. A job with scratch of
     * its own is ordered by the stream alone. NULL in a backend that has no losses. */
    rt_outcome (*run_loss)(void *context, rt_loss_job job, rt_loss_tally *total);
    /* May return before it is done. NULL in a backend that has no passes over matrices. */
    rt_outcome (*run_matrices)(void *context, const rt_matrix_job *job);

    /* Only CUDA's: the launches of a step that the device decides. None of them waits or allocates,
     * so a graph can capture them. Once one has, `finish` waits for its replays too. */
    rt_outcome (*begin_launches)(void *context, bool *is_capturing);
    rt_outcome (*launch)(void *context, rt_launch kernel, void *argument);
    void (*end_launches)(void *context);

    /* Only Metal's. */
    rt_outcome (*register_buffer)(void *buffer, void **contents);
    rt_outcome (*unregister_buffer)(void *buffer);
} rt_backend_table;

extern const rt_backend_table rt_cpu_backend;
extern const rt_backend_table rt_cuda_backend;
extern const rt_backend_table rt_metal_backend;

void rt_cpu_advise_huge_pages(char *memory, uint64_t bytes);

#ifdef __cplusplus
}
#endif
#endif
