/* Each loss but cross-entropy: its options, and which formula takes which of its arrays. */
#include <stddef.h>

#include "capi/error.h"
#include "capi/losses/call.h"

rt_status rt_loss_binary_cross_entropy(const rt_loss *loss, const rt_array *logits,
                                       const rt_array *targets, const rt_array *positive_weights,
                                       double positive_weight, double *value) {
    RT_REQUIRE(logits);
    RT_REQUIRE(targets);
    RT_TRY(rt_check_nonnegative_option("positive_weight", positive_weight));
    const rt_loss_call call = {
        .job = {.formula = RT_LOSS_BINARY_CROSS_ENTROPY, .positive_weight = positive_weight},
        .inputs = {RT_OPERAND(logits), RT_OPERAND(targets)},
        .weights = RT_OPERAND(positive_weights),
        .gradient_count = 1,
        .has_value = true};
    return rt_run_loss(loss, &call, value);
}

static rt_status regress(rt_loss_formula formula, const rt_loss *loss, const rt_array *predictions,
                         const rt_array *targets, double delta, double *value) {
    RT_REQUIRE(predictions);
    RT_REQUIRE(targets);
    const rt_loss_call call = {.job = {.formula = formula, .threshold = delta},
                               .inputs = {RT_OPERAND(predictions), RT_OPERAND(targets)},
                               .gradient_count = 1,
                               .has_value = true};
    return rt_run_loss(loss, &call, value);
}

rt_status rt_loss_mse(const rt_loss *loss, const rt_array *predictions, const rt_array *targets,
                      double *value) {
    return regress(RT_LOSS_MSE, loss, predictions, targets, 0, value);
}

rt_status rt_loss_mae(const rt_loss *loss, const rt_array *predictions, const rt_array *targets,
                      double *value) {
    return regress(RT_LOSS_MAE, loss, predictions, targets, 0, value);
}

rt_status rt_loss_huber(const rt_loss *loss, const rt_array *predictions, const rt_array *targets,
                        double delta, double *value) {
    RT_TRY(rt_check_positive_option("delta", delta));
    return regress(RT_LOSS_HUBER, loss, predictions, targets, delta, value);
}

rt_status rt_loss_contrastive(const rt_loss *loss, const rt_array *a, const rt_array *b,
                              const rt_array *similar, double margin, double *value) {
    RT_REQUIRE(a);
    RT_REQUIRE(b);
    RT_REQUIRE(similar);
    RT_TRY(rt_check_nonnegative_option("margin", margin));
    const rt_loss_call call = {.job = {.formula = RT_LOSS_CONTRASTIVE, .threshold = margin},
                               .inputs = {RT_OPERAND(a), RT_OPERAND(b)},
                               .labels = RT_OPERAND(similar),
                               .gradient_count = 2,
                               .has_value = true};
    return rt_run_loss(loss, &call, value);
}

rt_status rt_loss_info_nce(const rt_loss *loss, const rt_array *similarities, double temperature,
                           double *value) {
    RT_REQUIRE(similarities);
    RT_TRY(rt_check_positive_option("temperature", temperature));
    const rt_loss_call call = {.job = {.formula = RT_LOSS_INFO_NCE},
                               .inputs = {RT_OPERAND(similarities)},
                               .gradient_count = 1,
                               .has_value = true,
                               .temperature = temperature};
    return rt_run_loss(loss, &call, value);
}

rt_status rt_loss_gaussian_kl(const rt_loss *loss, const rt_array *mean,
                              const rt_array *log_variance, double *value) {
    RT_REQUIRE(mean);
    RT_REQUIRE(log_variance);
    const rt_loss_call call = {.job = {.formula = RT_LOSS_GAUSSIAN_KL},
                               .inputs = {RT_OPERAND(mean), RT_OPERAND(log_variance)},
                               .gradient_count = 2,
                               .has_value = true};
    return rt_run_loss(loss, &call, value);
}

rt_status rt_rescale_gradient(const rt_loss *loss, const rt_array *gradient,
                              const rt_array *factor) {
    RT_REQUIRE(gradient);
    RT_REQUIRE(factor);
    if (!factor->data || factor->size != 1)
        return RT_REFUSE("factor must have one element");
    const rt_loss_call call = {.job = {.formula = RT_LOSS_RESCALE},
                               .inputs = {RT_OPERAND(gradient)},
                               .weights = RT_OPERAND(factor),
                               .result = RT_OPERAND(gradient)};
    return rt_run_loss(loss, &call, NULL);
}

rt_status rt_reparameterize(const rt_loss *loss, const rt_array *mean, const rt_array *log_variance,
                            const rt_array *noise, const rt_array *sample) {
    RT_REQUIRE(mean);
    RT_REQUIRE(log_variance);
    RT_REQUIRE(noise);
    RT_REQUIRE(sample);
    const rt_loss_call call = {
        .job = {.formula = RT_LOSS_SAMPLE},
        .inputs = {RT_OPERAND(mean), RT_OPERAND(log_variance), RT_OPERAND(noise)},
        .result = RT_OPERAND(sample)};
    return rt_run_loss(loss, &call, NULL);
}

rt_status rt_reparameterize_backward(const rt_loss *loss, const rt_array *log_variance,
                                     const rt_array *noise, const rt_array *sample_gradient) {
    RT_REQUIRE(log_variance);
    RT_REQUIRE(noise);
    RT_REQUIRE(sample_gradient);
    const rt_loss_call call = {
        .job = {.formula = RT_LOSS_SAMPLE_BACKWARD},
        .inputs = {RT_OPERAND(log_variance), RT_OPERAND(noise), RT_OPERAND(sample_gradient)},
        .gradient_count = 2};
    return rt_run_loss(loss, &call, NULL);
}

rt_status rt_normalize_rows(const rt_loss *loss, const rt_array *rows, const rt_array *units) {
    RT_REQUIRE(rows);
    RT_REQUIRE(units);
    const rt_loss_call call = {.job = {.formula = RT_LOSS_NORMALIZE},
                               .inputs = {RT_OPERAND(rows)},
                               .result = RT_OPERAND(units)};
    return rt_run_loss(loss, &call, NULL);
}

rt_status rt_normalize_rows_backward(const rt_loss *loss, const rt_array *rows,
                                     const rt_array *unit_gradient) {
    RT_REQUIRE(rows);
    RT_REQUIRE(unit_gradient);
    const rt_loss_call call = {.job = {.formula = RT_LOSS_NORMALIZE_BACKWARD},
                               .inputs = {RT_OPERAND(rows), RT_OPERAND(unit_gradient)},
                               .gradient_count = 1};
    return rt_run_loss(loss, &call, NULL);
}
