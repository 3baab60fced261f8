/* The caller's matrix products, and the workspace in which they are taken. */
#ifndef RT_MULTIPLIER_H
#define RT_MULTIPLIER_H

#include "capi/queue.h"

typedef struct rt_multiplier {
    rt_products products; /* with its defaults filled in; `multiply` is NULL until they are set */
    void *workspace;      /* only if the caller has no `reserve` */
    uint64_t workspace_bytes;
} rt_multiplier;

rt_status rt_take_products(rt_multiplier *multiplier, const rt_products *products,
                           rt_backend backend);

rt_status rt_check_has_products(const rt_multiplier *multiplier);

/* The type in which to multiply matrices that are held in `held_type`. */
rt_dtype rt_product_type(const rt_multiplier *multiplier, rt_dtype held_type);

/* Memory on the queue's device, which lasts until the next call of this. */
rt_status rt_reserve_workspace(rt_multiplier *multiplier, rt_queue *queue, uint64_t bytes,
                               char **memory);
void rt_release_workspace(rt_multiplier *multiplier, rt_queue *queue);

/* Fills in the product's struct_size and stream. */
rt_status rt_multiply(const rt_multiplier *multiplier, const rt_queue *queue, rt_product product);

#endif
