/* Matrix products by the definition, in float32 and float64. */
#ifndef PRODUCTS_H
#define PRODUCTS_H

#include <stdint.h>

static inline double element_of(const rt_product *product, const rt_matrices *of, uint64_t matrix,
                                uint64_t row, uint64_t column) {
    const uint64_t at = matrix * of->stride + (of->is_transposed ? column * of->leading + row
                                                                 : row * of->leading + column);
    return product->dtype == RT_FLOAT64 ? ((double *)of->data)[at] : ((float *)of->data)[at];
}

static inline int32_t multiply_plainly(void *context, const rt_product *p) {
    (void)context;
    for (uint64_t matrix = 0; matrix < p->count; matrix++)
        for (uint64_t row = 0; row < p->rows; row++)
            for (uint64_t column = 0; column < p->columns; column++) {
                double sum = 0;
                for (uint64_t i = 0; i < p->inner; i++)
                    sum += element_of(p, &p->a, matrix, row, i) *
                           element_of(p, &p->b, matrix, i, column);
                const uint64_t at = matrix * p->c.stride + row * p->c.leading + column;
                if (p->dtype == RT_FLOAT64)
                    ((double *)p->c.data)[at] = sum;
                else
                    ((float *)p->c.data)[at] = (float)sum;
            }
    return 0;
}

static inline rt_products plain_products(void) {
    return (rt_products){.struct_size = sizeof(rt_products),
                         .multiply = multiply_plainly,
                         .types = 1 << RT_FLOAT32 | 1 << RT_FLOAT64};
}

#endif
