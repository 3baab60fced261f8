/* Muon through the C ABI: products, phases, and directions that the caller finds. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "products.h"

static const uint64_t w_shape[] = {W_SIZE, 1}, b_shape[] = {1, B_SIZE};

static void open_muon(model *m, rt_products products) {
    model_init_named(m, "Muon");
    m->options.maximum_gradient_norm = 0.5;
    OK(model_create(m));
    OK(rt_adam_set_products(m->optimizer, &products));
}

static double iterated(double s) {
    for (int step = 0; step < 5; step++)
        s = 3.4445 * s - 4.775 * pow(s, 3) + 2.0315 * pow(s, 5);
    return s;
}

TEST(muon_moves_a_row_along_its_unit_vector) {
    model m;
    open_muon(&m, plain_products());
    const numbers values = m.values, gradients = m.gradients;
    double norm = 0;
    for (int i = 0; i < B_SIZE; i++)
        norm = hypot(norm, gradients.b[i]);
    OK(model_step(&m));
    for (int i = 0; i < B_SIZE; i++) {
        const double direction = iterated(1) * gradients.b[i] / norm;
        CHECK(is_near(m.values.b[i], values.b[i] - 1e-3 * (0.1 * values.b[i] + direction), 1e-13));
    }
    CHECK(all_zero(&m.gradients));
    model_close(&m);
}

/* Exactly as large as was asked for, so that the sanitizer sees any access beyond it. */
static int32_t reserve_exactly(void *held, uint64_t bytes, void **memory) {
    free(*(void **)held);
    *memory = *(void **)held = malloc(bytes);
    return 0;
}

TEST(panels_batches_and_odd_layouts_stay_within_the_workspace) {
    enum { STACK = 2, SHORT = 97, LONG = 150, SIZE = STACK * SHORT * LONG };
    static double whole[SIZE], cut[SIZE];
    const uint64_t shape[] = {STACK, SHORT, LONG}, interleaved[] = {1, STACK, STACK * SHORT};
    for (uint64_t i = 0; i < SIZE; i++)
        whole[i] = cut[i] = sample(3, i * i % 1009);
    void *workspace = NULL;
    rt_products products = plain_products();
    products.reserve = reserve_exactly, products.context = (void *)&workspace;
    for (int is_cut = 0; is_cut < 2; is_cut++) {
        model m;
        products.least_panel = is_cut ? 32 : 0;
        open_muon(&m, products);
        OK(rt_adam_set_option(m.optimizer, 0, "stacked", 1));
        OK(rt_adam_set_option(m.optimizer, 0, "iterations", 2));
        const rt_direction direction = {
            {is_cut ? cut : whole, SIZE, RT_FLOAT64}, 0, 3, shape, interleaved};
        OK(rt_adam_orthogonalize(m.optimizer, &direction, 1));
        model_close(&m);
    }
    free(workspace);
    for (uint64_t i = 0; i < SIZE; i++)
        CHECK(fabs(cut[i] - whole[i]) < 1e-13 && fabs(whole[i]) < 1);
}

static int32_t fail_when_due(void *countdown, const rt_product *product) {
    return (*(int *)countdown)-- == 0 ? 42 : multiply_plainly(NULL, product);
}

TEST(a_product_that_fails_changes_nothing) {
    model m, twin;
    int countdown = 0, failures = 0;
    rt_products products = plain_products();
    open_muon(&twin, products);
    products.multiply = fail_when_due, products.context = &countdown;
    open_muon(&m, products);
    for (; model_step(&m) == RT_ERROR_PRODUCT; countdown = ++failures)
        CHECK(last_error_has("code 42") && same_models(&m, &twin));
    OK(model_step(&twin));
    CHECK(failures == 2 * 18 && same_models(&m, &twin));
    model_close(&m);
    model_close(&twin);
}

typedef struct directions {
    uint16_t w[W_SIZE];
    double b[B_SIZE];
    rt_array arrays[2];
    rt_direction wholes[2];
    rt_tally tally;
    int32_t is_wanted;
} directions;

static void measure(model *m, directions *d) {
    *d = (directions){.arrays = {{d->w, W_SIZE, RT_BFLOAT16}, {d->b, B_SIZE, RT_FLOAT64}},
                      .tally.struct_size = sizeof(rt_tally)};
    d->wholes[0] = (rt_direction){d->arrays[0], 0, 2, w_shape, NULL};
    d->wholes[1] = (rt_direction){d->arrays[1], 0, 2, b_shape, NULL};
    OK(rt_adam_measure(m->optimizer, NULL, 0, 1, &d->tally));
    CHECK(d->tally.survey[RT_TALLY_UNPROVED] == 1);
}

static rt_status look_ahead(model *m, directions *d) {
    return rt_adam_look_ahead(m->optimizer, &d->tally, d->arrays, 2, &d->is_wanted);
}

static rt_status conclude(model *m, directions *d) {
    (void)rt_adam_agree(m->optimizer, &d->tally);
    return rt_adam_apply(m->optimizer, &d->tally, &m->stats);
}

TEST(directions_found_in_phases_or_by_the_caller_give_the_same_step) {
    for (int is_callers = 0; is_callers < 2; is_callers++) {
        model m, twin;
        directions d;
        open_muon(&m, plain_products());
        open_muon(&twin, plain_products());
        measure(&m, &d);
        if (is_callers) {
            OK(look_ahead(&m, &d));
            OK(rt_adam_orthogonalize(m.optimizer, d.wholes, 2));
            CHECK(d.is_wanted && same_models(&m, &twin));
        }
        OK(conclude(&m, &d));
        OK(model_step(&twin));
        CHECK(same_models(&m, &twin));
        model_close(&m);
        model_close(&twin);
    }
}

TEST(the_callers_directions_are_checked) {
    model m, twin;
    directions d;
    open_muon(&m, plain_products());
    open_muon(&twin, plain_products());
    measure(&m, &d);
    OK(look_ahead(&m, &d));
    d.b[2] = NAN;
    FAILS(conclude(&m, &d), RT_ERROR_OVERFLOW, "direction of 'b' is not finite");

    measure(&m, &d);
    REFUSED(rt_adam_apply(m.optimizer, &d.tally, &m.stats), "needs rt_adam_agree");

    measure(&m, &d);
    d.tally.survey[RT_TALLY_NONFINITE] = 1;
    OK(look_ahead(&m, &d));
    CHECK(!d.is_wanted && d.b[0] == 0);
    FAILS(conclude(&m, &d), RT_ERROR_NONFINITE, "another participant");

#define LOOK_AHEAD_REFUSES(change, words)                                                          \
    measure(&m, &d);                                                                               \
    change;                                                                                        \
    REFUSED(look_ahead(&m, &d), words);                                                            \
    CHECK(d.is_wanted &&d.tally.verdict[RT_TALLY_FAILED] == 1 && conclude(&m, &d) != RT_OK)
    LOOK_AHEAD_REFUSES(d.arrays[0].dtype = RT_FLOAT16, "array of bfloat16");
    LOOK_AHEAD_REFUSES(d.arrays[1].data = NULL, "array of float64");
    LOOK_AHEAD_REFUSES(d.arrays[1].size--, "elements");
    LOOK_AHEAD_REFUSES(d.arrays[1].data = m.values.b, "share memory");
    LOOK_AHEAD_REFUSES(d.arrays[1].data = m.gradients.b, "share memory");

#define WHOLE_REFUSED(change, words)                                                               \
    measure(&m, &d);                                                                               \
    change;                                                                                        \
    REFUSED(rt_adam_orthogonalize(m.optimizer, d.wholes, 2), words)
    WHOLE_REFUSED(d.wholes[1].group = 1, "group");
    WHOLE_REFUSED(d.wholes[1].rank = 0, "fewer than two axes");
    WHOLE_REFUSED(d.wholes[1].shape = w_shape, "multiply out");
    WHOLE_REFUSED(d.wholes[1].array.dtype = RT_FLOAT32, "bfloat16 or float64");
    WHOLE_REFUSED(d.wholes[1] = d.wholes[0], "share memory");
    WHOLE_REFUSED(d.wholes[1].array.data = m.values.b, "share memory");
    CHECK(same_models(&m, &twin));
    model_close(&m);
    model_close(&twin);
}

TEST(products_are_checked) {
    model m;
    open_muon(&m, plain_products());
    rt_products products;
#define PRODUCTS_REFUSED(change, words)                                                            \
    products = plain_products();                                                                   \
    change;                                                                                        \
    REFUSED(rt_adam_set_products(m.optimizer, &products), words)
    PRODUCTS_REFUSED(products.multiply = NULL, "null");
    PRODUCTS_REFUSED(products.types = 0, "float types");
    PRODUCTS_REFUSED(products.types |= 1 << RT_INT8, "float types");
    PRODUCTS_REFUSED(products.struct_size = 8, "struct_size");
    model_close(&m);

    OK(model_create(&m));
    REFUSED(model_step(&m), "needs matrix products");
    model_close(&m);

    model_open(&m, rt_adam_options_init);
    PRODUCTS_REFUSED((void)0, "Adam takes no matrix products");
    model_close(&m);
}
