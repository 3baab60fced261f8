#include "capi/losses/call.h"

#include "capi/arrays.h"
#include "capi/error.h"
#include "capi/runtime.h"
#include "capi/structs.h"
#include "kernels/float_mode.h"

typedef struct run {
    const rt_loss_call *call;
    rt_loss loss;
    rt_loss_job job;
    rt_queue *queue;
    rt_region regions[RT_INPUT_LIMIT + RT_OUTPUT_LIMIT + 9];
    uint64_t region_count;
} run;

static rt_label label_of(const char *name) { return (rt_label){name, NULL, RT_UNNUMBERED}; }

static bool has_classes(const run *run) {
    return run->job.formula == RT_LOSS_CROSS_ENTROPY ||
           run->job.formula == RT_LOSS_SMOOTHED_CROSS_ENTROPY ||
           run->job.formula == RT_LOSS_ADJUSTED_CROSS_ENTROPY;
}

/* Checks an array that has to be there, notes where it is, and gives it to the job. */
static rt_status admit(run *run, rt_loss_operand operand, uint64_t size, bool written,
                       rt_array *in_job) {
    const rt_loss_operand first = run->call->inputs[0];
    rt_array array = *in_job = *operand.array;
    const bool is_double = run->job.inputs[0].dtype == RT_FLOAT64; /* the first to be admitted */
    if (!array.data && size > 0)
        return RT_REFUSE("%s.data is null", operand.name);
    if (in_job == &run->job.labels && has_classes(run))
        array.dtype = RT_FLOAT64; /* which has the size and alignment of a class index */
    else if (is_double != (array.dtype == RT_FLOAT64))
        return RT_REFUSE("%s and %s must both be float64, or neither", operand.name, first.name);
    RT_TRY(rt_check_array(run->queue, &array, size, label_of(operand.name)));
    run->regions[run->region_count++] = rt_region_of(&array, written, label_of(operand.name));
    return RT_OK;
}

static rt_status admit_inputs(run *run) {
    const rt_loss_call *call = run->call;
    rt_loss_job *job = &run->job;
    const uint64_t size = job->rows * job->stride;
    for (int i = 0; i < RT_INPUT_LIMIT && call->inputs[i].array; i++)
        RT_TRY(admit(run, call->inputs[i], size, false, &job->inputs[i]));
    if (call->labels.array)
        RT_TRY(admit(run, call->labels, job->rows, false, &job->labels));
    if (call->weights.array && call->weights.array->data) {
        const uint64_t given = call->weights.array->size;
        const uint64_t count = rt_is_elementwise(job->formula) ? given : job->columns;
        RT_TRY(admit(run, call->weights, count, false, &job->weights));
        if (rt_is_elementwise(job->formula) && size > 0 && (given == 0 || size % given != 0))
            return RT_REFUSE("%s has %" PRIu64
                             " elements, which do not repeat evenly over %" PRIu64,
                             call->weights.name, given, size);
    }
    return RT_OK;
}

/* An output may be exactly one of the inputs. That input is then left out of the overlap check. */
static rt_status admit_output(run *run, int index, rt_loss_operand output) {
    rt_loss_job *job = &run->job;
    RT_TRY(admit(run, output, job->rows * job->stride, true, &job->outputs[index]));
    for (int i = 0; i < RT_INPUT_LIMIT; i++)
        if (job->inputs[i].data && job->inputs[i].data == output.array->data &&
            job->inputs[i].dtype == output.array->dtype)
            run->regions[i].end = run->regions[i].begin;
    return RT_OK;
}

static rt_status admit_outputs(run *run) {
    static const char *const names[] = {"the gradient", "the second gradient"};
    const rt_loss *loss = &run->loss;
    const bool wanted = !run->call->has_value || loss->gradients[0].data || loss->gradients[1].data;
    for (int i = 0; i < RT_OUTPUT_LIMIT; i++)
        if (i >= run->call->gradient_count && loss->gradients[i].data)
            return RT_REFUSE("gradients[%d] must be absent: there is no such gradient", i);
    for (int i = 0; wanted && i < run->call->gradient_count; i++)
        RT_TRY(admit_output(run, i, (rt_loss_operand){&loss->gradients[i], names[i]}));
    return run->call->result.array ? admit_output(run, 0, run->call->result) : RT_OK;
}

/* An optional array with one element per term. */
static rt_status admit_per_term(run *run, rt_loss_operand operand, bool written, rt_array *in_job) {
    if (!operand.array->data)
        return RT_OK;
    if (run->loss.reduction != RT_REDUCTION_NONE || !run->call->has_value)
        return RT_REFUSE("%s is only for a loss with no reduction", operand.name);
    return admit(run, operand, run->job.rows, written, in_job);
}

static rt_status admit_unreduced(run *run) {
    const rt_loss_operand values = {&run->loss.values, "values"};
    const rt_loss_operand upstreams = {&run->loss.upstreams, "upstream"};
    const rt_loss_operand entropies = {&run->call->entropies, "entropies"};
    const rt_loss_operand entropy_upstreams = {&run->call->entropy_upstreams, "entropy_upstreams"};
    RT_TRY(admit_per_term(run, values, true, &run->job.values));
    RT_TRY(admit_per_term(run, upstreams, false, &run->job.upstreams));
    RT_TRY(admit_per_term(run, entropies, true, &run->job.entropies));
    return admit_per_term(run, entropy_upstreams, false, &run->job.entropy_upstreams);
}

/* An optional array whose type is not tied to the inputs'. */
static rt_status admit_apart(run *run, rt_loss_operand operand, uint64_t size, bool written) {
    if (!operand.array->data)
        return RT_OK;
    RT_TRY(rt_check_array(run->queue, operand.array, size, label_of(operand.name)));
    run->regions[run->region_count++] =
        rt_region_of(operand.array, written, label_of(operand.name));
    return RT_OK;
}

static rt_status admit_total_and_divisor(run *run) {
    const rt_array *total = &run->loss.total, *divisor = &run->loss.divisor;
    const bool is_wide = total->dtype == RT_FLOAT32 || total->dtype == RT_FLOAT64;
    if (total->data && !(run->call->has_value && is_wide))
        return RT_REFUSE("total must be float32 or float64, and is only for a loss");
    if (divisor->data && !(run->call->has_value && divisor->dtype == RT_FLOAT64))
        return RT_REFUSE("divisor must be float64, and is only for a loss");
    run->job.total = *total;
    run->job.given_divisor = divisor->data;
    RT_TRY(admit_apart(run, (rt_loss_operand)RT_OPERAND(total), 1, true));
    return admit_apart(run, (rt_loss_operand)RT_OPERAND(divisor), 1, false);
}

/* The backend uses the start of the caller's scratch. The next element holds a mean's divisor. */
enum { DIVISOR_IN_SCRATCH = RT_JOB_SCRATCH_BYTES / sizeof(double) };
_Static_assert((int)DIVISOR_IN_SCRATCH < (int)RT_LOSS_SCRATCH_SIZE, "the scratch is too small");

static rt_status admit_scratch(run *run) {
    const rt_array *scratch = &run->loss.scratch;
    if (!run->loss.never_waits || run->loss.device.backend == RT_BACKEND_CPU)
        return RT_OK;
    if (!scratch->data || scratch->dtype != RT_FLOAT64)
        return RT_REFUSE("on CUDA, never_waits needs a scratch of %d float64s",
                         RT_LOSS_SCRATCH_SIZE);
    run->job.scratch = scratch->data;
    return admit_apart(run, (rt_loss_operand)RT_OPERAND(scratch), RT_LOSS_SCRATCH_SIZE, true);
}

static rt_status describe_job(run *run) {
    const rt_loss *loss = &run->loss;
    rt_loss_job *job = &run->job;
    if (loss->reduction < RT_REDUCTION_MEAN || loss->reduction > RT_REDUCTION_NONE)
        return RT_REFUSE("%" PRId32 " is not a reduction", loss->reduction);
    const bool is_flat = rt_is_elementwise(job->formula);
    const uint64_t stride = loss->row_stride ? loss->row_stride : loss->columns;
    if (stride < loss->columns || (is_flat && stride != loss->columns))
        return RT_REFUSE("row_stride is %" PRIu64 "; it must be 0 or, for a loss with a term per "
                         "row, at least the %" PRIu64 " columns",
                         stride, loss->columns);
    if (loss->rows > RT_MOST_ELEMENTS / (stride ? stride : 1))
        return RT_REFUSE("%" PRIu64 " rows of %" PRIu64 " are more than 2^48 elements", loss->rows,
                         stride);
    if (job->formula == RT_LOSS_INFO_NCE && loss->rows != loss->columns)
        return RT_REFUSE("similarities must be square, not %" PRIu64 " by %" PRIu64, loss->rows,
                         loss->columns);
    const bool has_softmax = has_classes(run) || job->formula == RT_LOSS_SOFT_CROSS_ENTROPY ||
                             job->formula == RT_LOSS_ADJUSTED_SOFT_CROSS_ENTROPY;
    if (has_softmax && loss->rows > 0 && loss->columns == 0)
        return RT_REFUSE("logits must have at least one class");
    job->rows = is_flat ? loss->rows * loss->columns : loss->rows;
    job->columns = is_flat ? 1 : loss->columns;
    job->stride = is_flat ? 1 : stride;
    job->sharpness = run->call->temperature ? 1 / run->call->temperature : 1;
    job->softcap = run->call->softcap;
    job->inverse_softcap = job->softcap ? 1 / job->softcap : 0;
    job->hard_share = 1 - run->call->label_smoothing;
    job->soft_share = run->call->label_smoothing / (double)job->columns;
    RT_TRY(admit_inputs(run));
    RT_TRY(admit_outputs(run));
    RT_TRY(admit_unreduced(run));
    RT_TRY(admit_total_and_divisor(run));
    RT_TRY(admit_scratch(run));
    return rt_check_overlap(run->regions, run->region_count);
}

static rt_status run_job(run *run, rt_loss_job job, rt_loss_tally *total) {
    rt_queue *queue = run->queue;
    return rt_queue_report(queue, queue->backend->run_loss(queue->context, job, total));
}

/* A job that only checks the labels and adds up their weights, into `sum` unless that is NULL. */
static rt_loss_job survey_of(rt_loss_job job, double *sum) {
    job.stage = RT_STAGE_SURVEY;
    job.total = (rt_array){sum, 1, RT_FLOAT64};
    job.divisor = 1;
    job.given_divisor = NULL;
    return job;
}

static rt_status fail_at_label(run *run, uint64_t row) {
    const rt_array *labels = run->call->labels.array;
    if (!has_classes(run)) {
        double similar = 0;
        RT_TRY(rt_read_element(run->queue, labels, row, &similar));
        return RT_REFUSE("element %" PRIu64 " of similar is %.9g; it must be 0 or 1", row, similar);
    }
    int64_t target = 0;
    RT_TRY(rt_queue_copy(run->queue, &target, (const int64_t *)labels->data + row, sizeof target));
    return RT_REFUSE("element %" PRIu64 " of targets is %" PRId64 "; it must be in [0, %" PRIu64
                     ") or be ignore_index, %" PRId64,
                     row, target, run->job.columns, run->job.ignore_index);
}

/* Checks the labels if the call may wait, and settles what divides the value and the gradients.
 * `spare` is where the CPU keeps a divisor that a GPU would keep in its scratch. */
static rt_status settle_divisor(run *run, double *spare) {
    rt_loss_job *job = &run->job;
    const bool averages = run->call->has_value && run->loss.reduction == RT_REDUCTION_MEAN &&
                          !job->given_divisor && !run->call->only_surveys;
    rt_loss_tally survey = {(double)job->rows, RT_NO_ROW};
    if (job->labels.data && !run->loss.never_waits) {
        RT_TRY(run_job(run, survey_of(*job, NULL), &survey));
        if (survey.bad_row != RT_NO_ROW)
            return fail_at_label(run, survey.bad_row);
    } else if (job->labels.data && averages && has_classes(run)) {
        double *divisor = job->scratch ? (double *)job->scratch + DIVISOR_IN_SCRATCH : spare;
        RT_TRY(run_job(run, survey_of(*job, divisor), NULL));
        job->given_divisor = divisor;
    }
    const double upstream = run->call->result.array ? 1 : run->loss.upstream;
    job->divisor = averages ? survey.sum : 1;
    job->scale = job->given_divisor ? upstream : rt_share_of(job, upstream);
    return RT_OK;
}

static rt_status evaluate(run *run, double *value) {
    rt_loss_job *job = &run->job;
    if (!run->queue->backend->run_loss)
        return RT_REFUSE("the %s backend has no losses", rt_backend_name(run->loss.device.backend));
    RT_TRY(describe_job(run));
    double divisor = 0;
    RT_TRY(settle_divisor(run, &divisor));

    /* A survey of no rows gives the total of 0 that they should have. */
    job->stage = run->call->only_surveys || job->rows == 0 ? RT_STAGE_SURVEY : RT_STAGE_EVALUATE;
    rt_loss_tally total = {0, RT_NO_ROW};
    RT_TRY(run_job(run, *job, value ? &total : NULL));
    if (!value)
        return RT_OK;
    if (job->given_divisor) {
        RT_TRY(rt_queue_copy(run->queue, &job->divisor, job->given_divisor, sizeof(double)));
        job->given_divisor = NULL;
    }
    *value = rt_share_of(job, total.sum);
    return RT_OK;
}

rt_status rt_run_loss(const rt_loss *loss, const rt_loss_call *call, double *value) {
    run run = {.call = call, .job = call->job};
    RT_REQUIRE(loss);
    RT_TRY(rt_read_struct("rt_loss", loss, RT_SIZE_THROUGH(rt_loss, upstreams), &run.loss,
                          sizeof run.loss));
    const bool lacks_total =
        call->has_value && run.loss.reduction != RT_REDUCTION_NONE && !run.loss.total.data;
    if (run.loss.never_waits && (value || lacks_total))
        return RT_REFUSE("with never_waits, value must be NULL, and a mean or a sum needs a total");
    if (lacks_total)
        RT_REQUIRE(value);
    RT_TRY(rt_queue_borrow(run.loss.device, run.loss.stream, &run.queue));
    const rt_float_mode callers = rt_float_mode_enter();
    const rt_status status = evaluate(&run, value);
    rt_float_mode_leave(callers);
    rt_queue_return(run.queue);
    return status;
}

/* Compares in our own floating-point mode: in the caller's, a NaN could trap. */
rt_status rt_check_loss_option(const char *name, double value, double least, double most,
                               const char *range) {
    const rt_float_mode callers = rt_float_mode_enter();
    const volatile double option = value;
    const rt_status status = option >= least && option <= most
                                 ? RT_OK
                                 : RT_REFUSE("%s is %.15g; it must be %s", name, option, range);
    rt_float_mode_leave(callers);
    return status;
}

rt_status rt_check_positive_option(const char *name, double value) {
    return rt_check_loss_option(name, value, 1e-37, 1e37, "in [1e-37, 1e37]");
}

rt_status rt_check_nonnegative_option(const char *name, double value) {
    return rt_check_loss_option(name, value, 0, 1e37, "in [0, 1e37]");
}

rt_status rt_loss_init(rt_loss *loss, uint64_t struct_size) {
    RT_REQUIRE(loss);
    RT_TRY(rt_check_struct_size("rt_loss", struct_size, RT_SIZE_THROUGH(rt_loss, upstreams)));
    loss->struct_size = struct_size;
    rt_write_struct(loss, &(rt_loss){.columns = 1, .upstream = 1}, sizeof *loss);
    return RT_OK;
}
