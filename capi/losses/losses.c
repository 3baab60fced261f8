/* Each loss: its options, and which formula takes which of its arrays. */
#include <stddef.h>

#include "capi/error.h"
#include "capi/losses/call.h"
#include "kernels/float_mode.h"

#define OPERAND(name) {name, #name}

/* Compares in our own floating-point mode: in the caller's, a NaN could trap. */
static rt_status check_option(const char *name, double value, double least, double most,
                              const char *range) {
    const rt_float_mode callers = rt_float_mode_enter();
    const volatile double option = value;
    const rt_status status = option >= least && option <= most
                                 ? RT_OK
                                 : RT_REFUSE("%s is %.15g; it must be %s", name, option, range);
    rt_float_mode_leave(callers);
    return status;
}

/* Options stay within float32's range, in which the formulas may have to hold them. */
static rt_status check_positive(const char *name, double value) {
    return check_option(name, value, 1e-37, 1e37, "in [1e-37, 1e37]");
}

static rt_status check_nonnegative(const char *name, double value) {
    return check_option(name, value, 0, 1e37, "in [0, 1e37]");
}

rt_status rt_loss_cross_entropy(const rt_loss *loss, const rt_array *logits,
                                const rt_array *targets, const rt_array *class_weights,
                                int64_t ignore_index, double label_smoothing, double *value) {
    RT_REQUIRE(logits);
    RT_REQUIRE(targets);
    RT_TRY(check_option("label_smoothing", label_smoothing, 0, 1, "in [0, 1]"));
    rt_loss_call call = {
        .job = {.formula = RT_LOSS_SOFT_CROSS_ENTROPY, .ignore_index = ignore_index},
        .inputs = {OPERAND(logits)},
        .weights = OPERAND(class_weights),
        .gradient_count = 1,
        .has_value = true,
        .label_smoothing = label_smoothing};
    if (targets->dtype == RT_INT64) {
        call.job.formula = label_smoothing ? RT_LOSS_SMOOTHED_CROSS_ENTROPY : RT_LOSS_CROSS_ENTROPY;
        call.labels = (rt_loss_operand)OPERAND(targets);
    } else {
        call.inputs[1] = (rt_loss_operand)OPERAND(targets);
    }
    return rt_run_loss(loss, &call, value);
}

rt_status rt_loss_binary_cross_entropy(const rt_loss *loss, const rt_array *logits,
                                       const rt_array *targets, const rt_array *positive_weights,
                                       double positive_weight, double *value) {
    RT_REQUIRE(logits);
    RT_REQUIRE(targets);
    RT_TRY(check_nonnegative("positive_weight", positive_weight));
    const rt_loss_call call = {
        .job = {.formula = RT_LOSS_BINARY_CROSS_ENTROPY, .positive_weight = positive_weight},
        .inputs = {OPERAND(logits), OPERAND(targets)},
        .weights = OPERAND(positive_weights),
        .gradient_count = 1,
        .has_value = true};
    return rt_run_loss(loss, &call, value);
}

static rt_status regress(rt_loss_formula formula, const rt_loss *loss, const rt_array *predictions,
                         const rt_array *targets, double delta, double *value) {
    RT_REQUIRE(predictions);
    RT_REQUIRE(targets);
    const rt_loss_call call = {.job = {.formula = formula, .threshold = delta},
                               .inputs = {OPERAND(predictions), OPERAND(targets)},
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
    RT_TRY(check_positive("delta", delta));
    return regress(RT_LOSS_HUBER, loss, predictions, targets, delta, value);
}

rt_status rt_loss_contrastive(const rt_loss *loss, const rt_array *a, const rt_array *b,
                              const rt_array *similar, double margin, double *value) {
    RT_REQUIRE(a);
    RT_REQUIRE(b);
    RT_REQUIRE(similar);
    RT_TRY(check_nonnegative("margin", margin));
    const rt_loss_call call = {.job = {.formula = RT_LOSS_CONTRASTIVE, .threshold = margin},
                               .inputs = {OPERAND(a), OPERAND(b)},
                               .labels = OPERAND(similar),
                               .gradient_count = 2,
                               .has_value = true};
    return rt_run_loss(loss, &call, value);
}

rt_status rt_loss_info_nce(const rt_loss *loss, const rt_array *similarities, double temperature,
                           double *value) {
    RT_REQUIRE(similarities);
    RT_TRY(check_positive("temperature", temperature));
    const rt_loss_call call = {.job = {.formula = RT_LOSS_INFO_NCE},
                               .inputs = {OPERAND(similarities)},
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
                               .inputs = {OPERAND(mean), OPERAND(log_variance)},
                               .gradient_count = 2,
                               .has_value = true};
    return rt_run_loss(loss, &call, value);
}

rt_status rt_reparameterize(const rt_loss *loss, const rt_array *mean, const rt_array *log_variance,
                            const rt_array *noise, const rt_array *sample) {
    RT_REQUIRE(mean);
    RT_REQUIRE(log_variance);
    RT_REQUIRE(noise);
    RT_REQUIRE(sample);
    const rt_loss_call call = {.job = {.formula = RT_LOSS_SAMPLE},
                               .inputs = {OPERAND(mean), OPERAND(log_variance), OPERAND(noise)},
                               .result = OPERAND(sample)};
    return rt_run_loss(loss, &call, NULL);
}

rt_status rt_reparameterize_backward(const rt_loss *loss, const rt_array *log_variance,
                                     const rt_array *noise, const rt_array *sample_gradient) {
    RT_REQUIRE(log_variance);
    RT_REQUIRE(noise);
    RT_REQUIRE(sample_gradient);
    const rt_loss_call call = {
        .job = {.formula = RT_LOSS_SAMPLE_BACKWARD},
        .inputs = {OPERAND(log_variance), OPERAND(noise), OPERAND(sample_gradient)},
        .gradient_count = 2};
    return rt_run_loss(loss, &call, NULL);
}

rt_status rt_normalize_rows(const rt_loss *loss, const rt_array *rows, const rt_array *units) {
    RT_REQUIRE(rows);
    RT_REQUIRE(units);
    const rt_loss_call call = {
        .job = {.formula = RT_LOSS_NORMALIZE}, .inputs = {OPERAND(rows)}, .result = OPERAND(units)};
    return rt_run_loss(loss, &call, NULL);
}

rt_status rt_normalize_rows_backward(const rt_loss *loss, const rt_array *rows,
                                     const rt_array *unit_gradient) {
    RT_REQUIRE(rows);
    RT_REQUIRE(unit_gradient);
    const rt_loss_call call = {.job = {.formula = RT_LOSS_NORMALIZE_BACKWARD},
                               .inputs = {OPERAND(rows), OPERAND(unit_gradient)},
                               .gradient_count = 1};
    return rt_run_loss(loss, &call, NULL);
}
