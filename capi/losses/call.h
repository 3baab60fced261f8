/* What every loss shares: the checks on its arrays, the survey of its labels, and the reduction. */
#ifndef RT_LOSS_CALL_H
#define RT_LOSS_CALL_H

#include "capi/rift.h"
#include "kernels/losses/job.h"

typedef struct rt_loss_operand {
    const rt_array *array; /* NULL if the loss has no such operand */
    const char *name;
} rt_loss_operand;

#define RT_OPERAND(name) {name, #name}

typedef struct rt_loss_call {
    rt_loss_job job; /* only the formula and its settings */
    rt_loss_operand inputs[RT_INPUT_LIMIT], labels, weights;
    int gradient_count;
    rt_loss_operand result; /* the output of a function that is not a loss */
    bool has_value;
    bool only_surveys; /* its value is what the mean would divide by, and it has no inputs */
    double label_smoothing, temperature, softcap; /* 0 if the loss has no such option */
    rt_array entropies, entropy_upstreams;
} rt_loss_call;

rt_status rt_run_loss(const rt_loss *loss, const rt_loss_call *call, double *value);

/* Refuses an option outside [least, most], which `range` puts into words. */
rt_status rt_check_loss_option(const char *name, double value, double least, double most,
                               const char *range);

/* These two also keep the option within float32's range, since a formula may compute in that. */
rt_status rt_check_positive_option(const char *name, double value);
rt_status rt_check_nonnegative_option(const char *name, double value);

#endif
