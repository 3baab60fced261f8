/* Cross-entropy: its options, and which of its formulas they call for. */
#include "capi/error.h"
#include "capi/losses/call.h"
#include "capi/structs.h"

#define OPTIONS_NAME "rt_cross_entropy_options"
#define LEAST_OPTIONS_SIZE RT_SIZE_THROUGH(rt_cross_entropy_options, entropy_upstreams)

static const rt_cross_entropy_options defaults = {
    .struct_size = sizeof defaults, .ignore_index = -100, .temperature = 1};

rt_status rt_cross_entropy_options_init(rt_cross_entropy_options *options, uint64_t struct_size) {
    RT_REQUIRE(options);
    RT_TRY(rt_check_struct_size(OPTIONS_NAME, struct_size, LEAST_OPTIONS_SIZE));
    options->struct_size = struct_size;
    rt_write_struct(options, &defaults, sizeof defaults);
    return RT_OK;
}

static rt_status check_options(const rt_cross_entropy_options *options, bool has_classes) {
    RT_TRY(rt_check_loss_option("label_smoothing", options->label_smoothing, 0, 1, "in [0, 1]"));
    RT_TRY(rt_check_positive_option("temperature", options->temperature));
    RT_TRY(rt_check_nonnegative_option("z_loss", options->z_loss));
    RT_TRY(rt_check_nonnegative_option("softcap", options->softcap));
    if (options->softcap != 0)
        RT_TRY(rt_check_positive_option("softcap", options->softcap));
    if (!has_classes && options->ignore_index >= 0)
        return RT_REFUSE("ignore_index is %" PRId64 ", but the targets are probabilities; only a "
                         "row with a class can be ignored",
                         options->ignore_index);
    return RT_OK;
}

static rt_loss_formula formula_for(const rt_cross_entropy_options *options, bool has_classes) {
    if (options->softcap != 0 || options->z_loss != 0 || options->temperature != 1 ||
        options->entropies.data || options->entropy_upstreams.data)
        return has_classes ? RT_LOSS_ADJUSTED_CROSS_ENTROPY : RT_LOSS_ADJUSTED_SOFT_CROSS_ENTROPY;
    if (!has_classes)
        return RT_LOSS_SOFT_CROSS_ENTROPY;
    return options->label_smoothing != 0 ? RT_LOSS_SMOOTHED_CROSS_ENTROPY : RT_LOSS_CROSS_ENTROPY;
}

rt_status rt_loss_cross_entropy_with(const rt_loss *loss, const rt_array *logits,
                                     const rt_array *targets, const rt_array *class_weights,
                                     const rt_cross_entropy_options *options, double *value) {
    RT_REQUIRE(logits);
    RT_REQUIRE(targets);
    RT_REQUIRE(options);
    rt_cross_entropy_options own;
    RT_TRY(rt_read_struct(OPTIONS_NAME, options, LEAST_OPTIONS_SIZE, &own, sizeof own));
    const bool has_classes = targets->dtype == RT_INT64;
    RT_TRY(check_options(&own, has_classes));
    rt_loss_call call = {.job = {.formula = formula_for(&own, has_classes),
                                 .ignore_index = own.ignore_index,
                                 .z_loss = own.z_loss},
                         .inputs = {RT_OPERAND(logits)},
                         .weights = RT_OPERAND(class_weights),
                         .gradient_count = 1,
                         .has_value = true,
                         .label_smoothing = own.label_smoothing,
                         .temperature = own.temperature,
                         .softcap = own.softcap,
                         .entropies = own.entropies,
                         .entropy_upstreams = own.entropy_upstreams};
    *(has_classes ? &call.labels : &call.inputs[1]) = (rt_loss_operand)RT_OPERAND(targets);
    return rt_run_loss(loss, &call, value);
}

rt_status rt_loss_cross_entropy(const rt_loss *loss, const rt_array *logits,
                                const rt_array *targets, const rt_array *class_weights,
                                int64_t ignore_index, double label_smoothing, double *value) {
    rt_cross_entropy_options options = defaults;
    options.ignore_index = ignore_index;
    options.label_smoothing = label_smoothing;
    return rt_loss_cross_entropy_with(loss, logits, targets, class_weights, &options, value);
}

rt_status rt_cross_entropy_divisor(const rt_loss *loss, const rt_array *targets,
                                   const rt_array *class_weights, int64_t ignore_index,
                                   double *value) {
    RT_REQUIRE(targets);
    if (targets->dtype != RT_INT64)
        return RT_REFUSE("targets must be int64 classes");
    /* With no logits to decide the precision, the weights do. */
    const rt_dtype type = class_weights && class_weights->data ? class_weights->dtype : RT_FLOAT32;
    const rt_loss_call call = {.job = {.formula = RT_LOSS_CROSS_ENTROPY,
                                       .inputs = {{.dtype = type}},
                                       .ignore_index = ignore_index},
                               .labels = RT_OPERAND(targets),
                               .weights = RT_OPERAND(class_weights),
                               .has_value = true,
                               .only_surveys = true};
    return rt_run_loss(loss, &call, value);
}
