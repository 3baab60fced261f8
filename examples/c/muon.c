/* Trains a matrix with Muon, whose products come from CBLAS. The inputs differ a hundredfold in
 * size, so plain gradient descent would hardly move the weights of the small ones. */
#include <cblas.h>
#include <math.h>
#include <rift.h>
#include <stdio.h>
#include <stdlib.h>

enum { INPUTS = 48, OUTPUTS = 16, BATCH = 256, STEPS = 300 };

static float truth[OUTPUTS][INPUTS], weight[OUTPUTS][INPUTS], gradient[OUTPUTS][INPUTS];
static float inputs[BATCH][INPUTS], targets[BATCH][OUTPUTS], outputs[BATCH][OUTPUTS];

#define FLOATS(array) ((rt_array){(array), sizeof(array) / (sizeof(float)), RT_FLOAT32})

static void check(rt_status status) {
    if (status != RT_OK) {
        fprintf(stderr, "%s: %s\n", rt_status_string(status), rt_last_error());
        exit(1);
    }
}

static int32_t multiply(void *context, const rt_product *p) {
    (void)context;
    const float *a = p->a.data, *b = p->b.data;
    float *c = p->c.data;
    for (uint64_t i = 0; i < p->count; i++)
        cblas_sgemm(CblasRowMajor, p->a.is_transposed ? CblasTrans : CblasNoTrans,
                    p->b.is_transposed ? CblasTrans : CblasNoTrans, (int)p->rows, (int)p->columns,
                    (int)p->inner, 1, a + i * p->a.stride, (int)p->a.leading, b + i * p->b.stride,
                    (int)p->b.leading, 0, c + i * p->c.stride, (int)p->c.leading);
    return 0;
}

static rt_adam *create_optimizer(void) {
    rt_parameter_list *list;
    check(rt_parameter_list_create(&list));
    check(rt_parameter_list_add(list, &(rt_parameter){.struct_size = sizeof(rt_parameter),
                                                      .name = "weight",
                                                      .value = FLOATS(weight),
                                                      .gradient = FLOATS(gradient),
                                                      .rank = 2,
                                                      .shape = (uint64_t[]){OUTPUTS, INPUTS}}));
    rt_adam_options options;
    check(rt_rule_options_init(&options, sizeof options, "Muon"));
    options.weight_decay = 0;
    rt_adam *optimizer;
    check(rt_adam_create(list, &options, &optimizer));
    check(rt_parameter_list_release(list));
    check(rt_adam_set_products(optimizer, &(rt_products){.struct_size = sizeof(rt_products),
                                                         .multiply = multiply,
                                                         .types = 1 << RT_FLOAT32}));
    return optimizer;
}

static float uniform(void) { return 2 * (float)rand() / (float)RAND_MAX - 1; }

static void apply_to_inputs(const float *matrix, float *results) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, BATCH, OUTPUTS, INPUTS, 1, inputs[0],
                INPUTS, matrix, INPUTS, 0, results, OUTPUTS);
}

/* Draws a batch, and gives its loss and the gradient. */
static double backpropagate(void) {
    for (int row = 0; row < BATCH; row++)
        for (int i = 0; i < INPUTS; i++)
            inputs[row][i] = uniform() * powf(0.01F, (float)i / INPUTS);
    apply_to_inputs(truth[0], targets[0]);
    apply_to_inputs(weight[0], outputs[0]);

    rt_loss loss;
    check(rt_loss_init(&loss, sizeof loss));
    loss.rows = BATCH, loss.columns = OUTPUTS;
    loss.gradients[0] = FLOATS(outputs); /* which their gradient replaces */
    double value;
    check(rt_loss_mse(&loss, &FLOATS(outputs), &FLOATS(targets), &value));
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, OUTPUTS, INPUTS, BATCH, 1, outputs[0],
                OUTPUTS, inputs[0], INPUTS, 0, gradient[0], INPUTS);
    return value;
}

int main(void) {
    for (int row = 0; row < OUTPUTS; row++)
        for (int i = 0; i < INPUTS; i++)
            truth[row][i] = uniform();
    rt_adam *optimizer = create_optimizer();
    rt_step_stats stats = {.struct_size = sizeof stats};
    for (int step = 0; step <= STEPS; step++) {
        const double loss = backpropagate();
        if (step % 100 == 0)
            printf("step %3d: loss %.6f\n", step, loss);
        double rate;
        check(rt_schedule_warmup_cosine(step, 0.2, 0, STEPS, 0, &rate));
        check(rt_adam_set_option(optimizer, RT_ALL_GROUPS, "learning_rate", rate));
        check(rt_adam_step(optimizer, 1, &stats));
    }
    return rt_adam_release(optimizer);
}
