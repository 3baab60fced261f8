/* Gradients that are lists of rows. */
#include <stddef.h>

#include "model.h"

static const int64_t indices[] = {30, 2, 30, 31, 30};
static float listed[] = {1, 2, 4, 8, 16};

static rt_sparse_rows rows_of_w(void) {
    return (rt_sparse_rows){.struct_size = sizeof(rt_sparse_rows),
                            .indices = indices,
                            .count = LENGTH(indices),
                            .width = 1,
                            .values = {listed, LENGTH(listed), RT_FLOAT32}};
}

static rt_status step_with_rows(model *m, rt_sparse_rows *rows) {
    const rt_array gradients[] = {{rows, W_SIZE, RT_SPARSE_ROWS}, arrays_of(&m->gradients).of[1]};
    return rt_adam_step_with(m->optimizer, gradients, 2, 1, &m->stats);
}

TEST(a_list_of_rows_is_its_dense_gradient) {
    const char *const rules[] = {"SGD", "Adagrad", "RMSProp"};
    for (size_t i = 0; i < 2 * LENGTH(rules); i++) {
        model sparse, dense;
        for (model *m = &sparse; m; m = m == &sparse ? &dense : NULL) {
            model_init(m, rt_sgd_options_init);
            OK(rt_rule_options_init(&m->options, sizeof m->options, rules[i / 2]));
            m->options.state_precision = i % 2 ? RT_PRECISION_INT8 : RT_PRECISION_FLOAT32;
            OK(model_create(m));
            for (int element = 0; element < W_SIZE; element++)
                m->gradients.w[element] = element == 2 ? 2 : element == 30 ? 21 : 0;
            m->gradients.w[31] = 8;
        }
        rt_sparse_rows rows = rows_of_w();
        for (int step = 0; step < 2; step++) {
            OK(step_with_rows(&sparse, &rows));
            OK(rt_adam_step_with(dense.optimizer, arrays_of(&dense.gradients).of, 2, 1,
                                 &dense.stats));
        }
        CHECK(same_models(&sparse, &dense));
        model_close(&sparse);
        model_close(&dense);
    }
}

TEST(bad_lists_of_rows_are_refused) {
    model m;
    model_open(&m, rt_sgd_options_init);
    const numbers before = m.values;
    rt_sparse_rows rows = rows_of_w();
    for (rows.width = 0; rows.width <= 2; rows.width += 2)
        REFUSED(step_with_rows(&m, &rows), "do not divide");
    rows.width = W_SIZE;
    rows.count = 1;
    rows.values = arrays_of(&m.gradients).of[0];
    REFUSED(step_with_rows(&m, &rows), "index 0 of the gradient of 'w' is 30");
    rows = rows_of_w();
    rows.count--;
    REFUSED(step_with_rows(&m, &rows), "has 5 elements, not 4");
    rows.indices = NULL;
    REFUSED(step_with_rows(&m, &rows), "null");
    rows.struct_size = 8;
    REFUSED(step_with_rows(&m, &rows), "rt_sparse_rows");
    const rt_array bound[] = {{&rows, W_SIZE, RT_SPARSE_ROWS}, {0}};
    REFUSED(rt_adam_rebind(m.optimizer, arrays_of(&m.values).of, bound, 2), "passed to a step");
    CHECK(same_numbers(&before, &m.values));
    model_close(&m);
}
