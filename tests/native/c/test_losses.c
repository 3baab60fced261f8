/* The losses from C: known answers, and refusals that write nothing. */
#include <math.h>
#include <stddef.h>

#include "check.h"

#define FLOATS(array) ((rt_array){array, LENGTH(array), RT_FLOAT32})

static rt_loss loss_of(uint64_t rows, uint64_t columns) {
    rt_loss loss;
    OK(rt_loss_init(&loss, sizeof loss));
    loss.rows = rows;
    loss.columns = columns;
    return loss;
}

TEST(cross_entropy_replaces_its_logits) {
    float logits[] = {0, 0, 5, -5}, weights[] = {1, 3}, terms[2];
    int64_t classes[] = {0, -100};
    const rt_array targets = {classes, 2, RT_INT64};
    rt_loss loss = loss_of(2, 2);
    loss.reduction = RT_REDUCTION_NONE;
    loss.values = FLOATS(terms);
    OK(rt_loss_cross_entropy(&loss, &FLOATS(logits), &targets, NULL, -100, 0, NULL));
    CHECK(is_near(terms[0], log(2), 1e-6) && terms[1] == 0);

    double value = 0;
    loss = loss_of(2, 2);
    loss.gradients[0] = FLOATS(logits);
    OK(rt_loss_cross_entropy(&loss, &FLOATS(logits), &targets, &FLOATS(weights), -100, 0.2,
                             &value));
    CHECK(is_near(value, 0.831777, 1e-6));
    CHECK(is_near(logits[0], -0.3, 1e-6) && is_near(logits[1], 0.3, 1e-6));
    CHECK(logits[2] == 0 && logits[3] == 0);
}

TEST(chunks_that_never_wait_share_one_divisor) {
    double logits[3][2] = {{0}}, weights[] = {1, 3}, divisor = 0, totals[3], value = 0;
    int64_t classes[] = {0, -100, 1};
    const rt_array class_weights = {weights, 2, RT_FLOAT64}, all = {classes, 3, RT_INT64};
    rt_loss loss = loss_of(3, 2);
    OK(rt_cross_entropy_divisor(&loss, &all, NULL, -100, &value));
    CHECK(value == 2);
    loss.never_waits = 1;
    loss.total = (rt_array){&divisor, 1, RT_FLOAT64};
    OK(rt_cross_entropy_divisor(&loss, &all, &class_weights, -100, NULL));
    CHECK(divisor == 4);

    loss.rows = 1;
    loss.divisor = loss.total;
    for (int row = 0; row < 3; row++) {
        loss.gradients[0] = (rt_array){logits[row], 2, RT_FLOAT64};
        loss.total.data = &totals[row];
        OK(rt_loss_cross_entropy(&loss, &loss.gradients[0], &(rt_array){&classes[row], 1, RT_INT64},
                                 &class_weights, -100, 0, NULL));
    }
    CHECK(is_near(totals[0] + totals[1] + totals[2], log(2), 1e-12));
    CHECK(is_near(logits[0][0], -0.125, 1e-12) && is_near(logits[2][0], 0.375, 1e-12));

    loss = loss_of(1, 2);
    loss.divisor = (rt_array){&divisor, 1, RT_FLOAT64};
    OK(rt_loss_mse(&loss, &class_weights, &(rt_array){logits[1], 2, RT_FLOAT64}, &value));
    CHECK(value == 2.5);
}

TEST(the_gaps_between_rows_are_not_touched) {
    float logits[] = {0, 0, NAN, 1, 1, 7}, weights[] = {1, 3};
    int64_t classes[] = {0, 1};
    rt_loss loss = loss_of(2, 2);
    loss.row_stride = 3;
    loss.gradients[0] = FLOATS(logits);
    double value = 0;
    OK(rt_loss_cross_entropy(&loss, &FLOATS(logits), &(rt_array){classes, 2, RT_INT64},
                             &FLOATS(weights), -100, 0, &value));
    CHECK(is_near(value, log(2), 1e-6) && isnan(logits[2]) && logits[5] == 7);
    CHECK(is_near(logits[0], -0.125, 1e-6) && is_near(logits[4], -0.375, 1e-6));
}

TEST(cross_entropy_takes_a_cap_a_temperature_and_a_z_loss) {
    float logits[] = {1e9F, 0, 5, -5}, terms[2], entropies[2];
    int64_t classes[] = {1, -100};
    const rt_array targets = {classes, 2, RT_INT64};
    rt_cross_entropy_options options;
    OK(rt_cross_entropy_options_init(&options, sizeof options));
    options.softcap = 2 * log(3); /* so the first row's softmax is 3/4 and 1/4 */
    options.temperature = 2;
    options.z_loss = 0.5;
    options.entropies = FLOATS(entropies);
    rt_loss loss = loss_of(2, 2);
    double value = 0;
    REFUSED(rt_loss_cross_entropy_with(&loss, &FLOATS(logits), &targets, NULL, &options, &value),
            "entropies is only for a loss with no reduction");
    loss.reduction = RT_REDUCTION_NONE;
    loss.values = FLOATS(terms);
    loss.gradients[0] = FLOATS(logits);
    OK(rt_loss_cross_entropy_with(&loss, &FLOATS(logits), &targets, NULL, &options, NULL));
    CHECK(is_near(terms[0], log(4) + 0.5 * log(4) * log(4), 1e-6) && terms[1] == 0);
    CHECK(is_near(entropies[0], log(4) - 0.75 * log(3), 1e-6) && entropies[1] == 0);
    CHECK(logits[0] == 0 && is_near(logits[1], (0.25 * log(4) - 0.75) / 2, 1e-6));
    CHECK(logits[2] == 0 && logits[3] == 0);
}

/* Under sanitizers this shows that whole and partial vectors stay inside their arrays. */
TEST(every_loss_runs_on_rows_of_odd_lengths) {
    enum { SIDE = 67, SIZE = SIDE * SIDE };
    static float zeros[SIZE], ones[SIZE], first[SIZE], second[SIZE], similar[SIDE];
    for (int i = 0; i < SIZE; i++)
        ones[i] = 1;
    const rt_array x = FLOATS(zeros), y = FLOATS(ones), result = FLOATS(first);
    double value = 0;
    rt_loss loss = loss_of(SIDE, SIDE);
#define GIVES(call, expected)                                                                      \
    OK(call);                                                                                      \
    CHECK(is_near(value, expected, 1e-5))
    OK(rt_normalize_rows(&loss, &y, &result));
    CHECK(is_near(first[SIZE - 1], 1 / sqrt(SIDE), 1e-6));
    OK(rt_reparameterize(&loss, &y, &x, &y, &result));
    CHECK(first[SIZE - 1] == 2);

    loss.gradients[0] = result;
    GIVES(rt_loss_mse(&loss, &x, &y, &value), 1);
    GIVES(rt_loss_mae(&loss, &x, &y, &value), 1);
    GIVES(rt_loss_huber(&loss, &x, &y, 0.5, &value), 0.375);
    GIVES(rt_loss_binary_cross_entropy(&loss, &x, &y, &y, 2, &value), 2 * log(2));
    GIVES(rt_loss_cross_entropy(&loss, &x, &y, NULL, -100, 0, &value), SIDE * log(SIDE));
    GIVES(rt_loss_info_nce(&loss, &x, 0.07, &value), log(SIDE));
    OK(rt_normalize_rows_backward(&loss, &y, &y));
    CHECK(fabsf(first[SIZE - 1]) < 1e-6F);

    loss.gradients[1] = FLOATS(second);
    GIVES(rt_loss_contrastive(&loss, &x, &y, &FLOATS(similar), sqrt(SIDE) + 2, &value), 2);
    GIVES(rt_loss_gaussian_kl(&loss, &y, &x, &value), SIDE / 2.0);
    OK(rt_reparameterize_backward(&loss, &x, &y, &y));
    CHECK(first[SIZE - 1] == 1 && second[SIZE - 1] == 0.5);
}

TEST(null_is_refused_by_the_losses) {
    float numbers[] = {1}, others[1];
    const rt_array *x = &FLOATS(numbers), *y = &FLOATS(others);
    const rt_loss shape = loss_of(1, 1), *loss = &shape;
    double *value = &(double){0};
    REFUSED(rt_loss_init(NULL, sizeof shape), "null");
    REFUSED(rt_advise_huge_pages(NULL, 1), "null");
    /* Makes the call once for each of its P arguments, with that one null. */
#define EACH_NULL(count, call)                                                                     \
    for (int nulled = 0; nulled < (count); nulled++)                                               \
    REFUSED(call, "null")
#define P(position, argument) ((position) == nulled ? NULL : (argument))
    EACH_NULL(4, rt_loss_cross_entropy(P(0, loss), P(1, x), P(2, x), NULL, -1, 0, P(3, value)));
    rt_cross_entropy_options options;
    REFUSED(rt_cross_entropy_options_init(NULL, sizeof options), "null");
    OK(rt_cross_entropy_options_init(&options, sizeof options));
    EACH_NULL(5, rt_loss_cross_entropy_with(P(0, loss), P(1, x), P(2, x), NULL, P(3, &options),
                                            P(4, value)));
    EACH_NULL(4, rt_loss_binary_cross_entropy(P(0, loss), P(1, x), P(2, x), NULL, 1, P(3, value)));
    EACH_NULL(4, rt_loss_mse(P(0, loss), P(1, x), P(2, x), P(3, value)));
    EACH_NULL(4, rt_loss_mae(P(0, loss), P(1, x), P(2, x), P(3, value)));
    EACH_NULL(4, rt_loss_huber(P(0, loss), P(1, x), P(2, x), 1, P(3, value)));
    EACH_NULL(5, rt_loss_contrastive(P(0, loss), P(1, x), P(2, x), P(3, x), 1, P(4, value)));
    EACH_NULL(3, rt_loss_info_nce(P(0, loss), P(1, x), 1, P(2, value)));
    EACH_NULL(4, rt_loss_gaussian_kl(P(0, loss), P(1, x), P(2, x), P(3, value)));
    EACH_NULL(5, rt_reparameterize(P(0, loss), P(1, x), P(2, x), P(3, x), P(4, y)));
    EACH_NULL(4, rt_reparameterize_backward(P(0, loss), P(1, x), P(2, x), P(3, x)));
    EACH_NULL(3, rt_normalize_rows(P(0, loss), P(1, x), P(2, y)));
    EACH_NULL(3, rt_normalize_rows_backward(P(0, loss), P(1, x), P(2, x)));
}

TEST(losses_refuse_bad_arguments) {
    float memory[] = {1, 2, 3, 4, 5, 6, 7}, others[6] = {0}, gradient[6] = {0}, terms[6] = {0};
    int64_t classes[] = {0, 3};
    rt_array x, y;
    rt_loss loss;
    double value = -1;
#define LOSS_REFUSES(change, call, words)                                                          \
    loss = loss_of(2, 3);                                                                          \
    loss.gradients[0] = FLOATS(gradient);                                                          \
    x = (rt_array){memory, 6, RT_FLOAT32};                                                         \
    y = FLOATS(others);                                                                            \
    change;                                                                                        \
    REFUSED(call, words)
#define MSE_REFUSES(change, words) LOSS_REFUSES(change, rt_loss_mse(&loss, &x, &y, &value), words)
    MSE_REFUSES(loss.struct_size = 8, "struct_size");
    MSE_REFUSES(loss.device.backend = 99, "not a backend");
    MSE_REFUSES(loss.reduction = 3, "not a reduction");
    MSE_REFUSES(loss.rows = UINT64_MAX / 3 + 3, "2^48");
    MSE_REFUSES(loss.values = FLOATS(terms), "no reduction");
    MSE_REFUSES(loss.gradients[1] = FLOATS(terms), "must be absent");
    MSE_REFUSES(loss.gradients[0].data = memory + 1, "share memory");
    MSE_REFUSES((loss.reduction = RT_REDUCTION_NONE, loss.values = x), "share memory");
    MSE_REFUSES(x.data = NULL, "predictions.data is null");
    MSE_REFUSES(x.data = (char *)memory + 2, "aligned");
    MSE_REFUSES(x.dtype = RT_INT64, "float32");
    MSE_REFUSES(y.dtype = RT_FLOAT64, "both be float64");
    MSE_REFUSES((loss.gradients[0] = (rt_array){memory, 6, RT_BFLOAT16}), "share memory");
    MSE_REFUSES(loss.total = FLOATS(terms), "total has 6 elements");
    MSE_REFUSES((loss.total = (rt_array){terms, 1, RT_FLOAT16}), "total must be");
    MSE_REFUSES((loss.total = (rt_array){memory, 1, RT_FLOAT32}), "share memory");
    MSE_REFUSES(loss.never_waits = 1, "value must be NULL");
    MSE_REFUSES((loss.divisor = (rt_array){terms, 1, RT_FLOAT32}), "divisor must be float64");
    LOSS_REFUSES((void)0, rt_rescale_gradient(&loss, &x, &y), "one element");
    LOSS_REFUSES((void)0, rt_cross_entropy_divisor(&loss, &y, NULL, -100, &value), "int64");
    MSE_REFUSES(loss.row_stride = 4, "row_stride is 4");
    LOSS_REFUSES(loss.row_stride = 2, rt_loss_gaussian_kl(&loss, &x, &y, &value), "row_stride");
    MSE_REFUSES(y.size = 5, "targets has 5 elements");
    LOSS_REFUSES((void)0, rt_loss_gaussian_kl(&loss, &x, &y, &value), "second gradient");
    LOSS_REFUSES((void)0, rt_loss_info_nce(&loss, &x, 1, &value), "square");
    LOSS_REFUSES((void)0, rt_loss_huber(&loss, &x, &y, NAN, &value), "delta");
    LOSS_REFUSES((void)0, rt_loss_binary_cross_entropy(&loss, &x, &y, &FLOATS(memory), 1, &value),
                 "repeat evenly");
    LOSS_REFUSES((y = (rt_array){classes, 2, RT_INT64}),
                 rt_loss_cross_entropy(&loss, &x, &y, NULL, -100, 0, &value), "targets is 3");
    for (int i = 0; i < 6; i++)
        CHECK(gradient[i] == 0 && terms[i] == 0 && memory[i] == (float)i + 1);
    CHECK(value == -1);
}
