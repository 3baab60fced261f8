#include "capi/multiplier.h"

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/structs.h"

enum { FLOAT_TYPES = 1 << RT_FLOAT32 | 1 << RT_FLOAT64 | 1 << RT_BFLOAT16 | 1 << RT_FLOAT16 };

rt_status rt_take_products(rt_multiplier *multiplier, const rt_products *products,
                           rt_backend backend) {
    RT_REQUIRE(products);
    rt_products known;
    RT_TRY(rt_read_struct("rt_products", products, RT_SIZE_THROUGH(rt_products, least_panel),
                          &known, sizeof known));
    if (!known.multiply)
        return RT_REFUSE("the products' multiply is null");
    if (known.types == 0 || known.types & ~(uint64_t)FLOAT_TYPES)
        return RT_REFUSE("the products' types must be one or more of the four float types, each "
                         "as 1 << its rt_dtype");
    /* A CPU is fastest on a batch that stays in its cache. A GPU needs large ones to fill it. */
    const bool is_cpu = backend == RT_BACKEND_CPU;
    if (known.batch_bytes == 0)
        known.batch_bytes = is_cpu ? 8 << 20 : 256 << 20;
    if (known.least_panel == 0)
        known.least_panel = is_cpu ? 128 : 1024;
    multiplier->products = known;
    return RT_OK;
}

rt_status rt_check_has_products(const rt_multiplier *multiplier) {
    if (!multiplier->products.multiply)
        return RT_REFUSE("Muon needs matrix products, and has been given none");
    return RT_OK;
}

/* The matrices are normalised, so float16's range is enough, and it has three more bits. */
rt_dtype rt_product_type(const rt_multiplier *multiplier, rt_dtype held_type) {
    static const rt_dtype quickest_first[] = {RT_FLOAT16, RT_BFLOAT16, RT_FLOAT32, RT_FLOAT64};
    static const rt_dtype widest_first[] = {RT_FLOAT64, RT_FLOAT32, RT_FLOAT16, RT_BFLOAT16};
    const rt_dtype *type = held_type == RT_FLOAT64 ? widest_first : quickest_first;
    while (!(multiplier->products.types >> *type & 1))
        type++;
    return *type;
}

static rt_status reserve_callers(const rt_products *products, rt_queue *queue, uint64_t bytes,
                                 void **memory) {
    if (products->reserve(products->context, bytes, memory) != 0)
        return RT_FAIL(RT_ERROR_PRODUCT,
                       "the caller could not reserve a workspace of %" PRIu64
                       " bytes for its products",
                       bytes);
    if (!*memory)
        return RT_REFUSE("the workspace is null");
    const rt_array array = {*memory, bytes / sizeof(double), RT_FLOAT64};
    return rt_check_array(queue, &array, array.size,
                          (rt_label){"the workspace", NULL, RT_UNNUMBERED});
}

rt_status rt_reserve_workspace(rt_multiplier *multiplier, rt_queue *queue, uint64_t bytes,
                               char **memory) {
    if (multiplier->products.reserve) {
        void *found = NULL;
        RT_TRY(reserve_callers(&multiplier->products, queue, bytes, &found));
        *memory = found;
        return RT_OK;
    }
    if (bytes > multiplier->workspace_bytes) {
        RT_TRY(rt_queue_synchronize(queue));
        rt_release_workspace(multiplier, queue);
        RT_TRY(rt_queue_allocate(queue, RT_ON_DEVICE, bytes, &multiplier->workspace));
        multiplier->workspace_bytes = bytes;
    }
    *memory = multiplier->workspace;
    return RT_OK;
}

void rt_release_workspace(rt_multiplier *multiplier, rt_queue *queue) {
    rt_queue_release(queue, RT_ON_DEVICE, multiplier->workspace);
    multiplier->workspace = NULL;
    multiplier->workspace_bytes = 0;
}

rt_status rt_multiply(const rt_multiplier *multiplier, const rt_queue *queue, rt_product product) {
    product.struct_size = sizeof product;
    product.stream = queue->stream;
    const int32_t code = multiplier->products.multiply(multiplier->products.context, &product);
    if (code != 0)
        return RT_FAIL(RT_ERROR_PRODUCT, "the caller's matrix product failed with code %" PRId32,
                       code);
    return RT_OK;
}
