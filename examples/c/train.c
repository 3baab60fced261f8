/* Trains a linear classifier to tell three noisy clusters of points apart. */
#include <rift.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 2, CLASSES = 3, BATCH = 64, STEPS = 300 };

static float weight[CLASSES][FEATURES], weight_gradient[CLASSES][FEATURES];
static float bias[CLASSES], bias_gradient[CLASSES];
static float points[BATCH][FEATURES], logits[BATCH][CLASSES];
static int64_t labels[BATCH];

#define FLOATS(array) ((rt_array){(array), sizeof(array) / (sizeof(float)), RT_FLOAT32})

static void check(rt_status status) {
    if (status != RT_OK) {
        fprintf(stderr, "%s: %s\n", rt_status_string(status), rt_last_error());
        exit(1);
    }
}

static rt_adam *create_optimizer(void) {
    rt_parameter_list *list;
    check(rt_parameter_list_create(&list));
    check(rt_parameter_list_add(list, &(rt_parameter){.struct_size = sizeof(rt_parameter),
                                                      .name = "weight",
                                                      .value = FLOATS(weight),
                                                      .gradient = FLOATS(weight_gradient)}));
    check(rt_parameter_list_add(list, &(rt_parameter){.struct_size = sizeof(rt_parameter),
                                                      .name = "bias",
                                                      .value = FLOATS(bias),
                                                      .gradient = FLOATS(bias_gradient)}));
    rt_adam_options options;
    check(rt_adamw_options_init(&options, sizeof options));
    rt_adam *optimizer;
    check(rt_adam_create(list, &options, &optimizer));
    check(rt_parameter_list_release(list));
    return optimizer;
}

static void draw_batch(void) {
    static const float centres[CLASSES][FEATURES] = {{0, 0}, {2, 0}, {1, 2}};
    for (int i = 0; i < BATCH; i++) {
        labels[i] = i % CLASSES;
        for (int f = 0; f < FEATURES; f++)
            points[i][f] = centres[labels[i]][f] + 1.8F * ((float)rand() / (float)RAND_MAX - 0.5F);
    }
}

/* Fills in the logits, and counts the points that they classify rightly. */
static int forward(void) {
    int correct = 0;
    for (int i = 0; i < BATCH; i++) {
        int best = 0;
        for (int c = 0; c < CLASSES; c++) {
            logits[i][c] = bias[c];
            for (int f = 0; f < FEATURES; f++)
                logits[i][c] += weight[c][f] * points[i][f];
            best = logits[i][c] > logits[i][best] ? c : best;
        }
        correct += best == labels[i];
    }
    return correct;
}

/* Adds to the gradients, and gives the loss. */
static double backward(void) {
    rt_loss loss;
    check(rt_loss_init(&loss, sizeof loss));
    loss.rows = BATCH;
    loss.columns = CLASSES;
    loss.gradients[0] = FLOATS(logits); /* replaces them */
    const rt_array targets = {labels, BATCH, RT_INT64};
    double value;
    check(rt_loss_cross_entropy(&loss, &FLOATS(logits), &targets, NULL, -100, 0, &value));
    for (int i = 0; i < BATCH; i++)
        for (int c = 0; c < CLASSES; c++) {
            bias_gradient[c] += logits[i][c];
            for (int f = 0; f < FEATURES; f++)
                weight_gradient[c][f] += logits[i][c] * points[i][f];
        }
    return value;
}

int main(void) {
    rt_adam *optimizer = create_optimizer();
    rt_step_stats stats = {.struct_size = sizeof stats};
    while (stats.step < STEPS) {
        draw_batch();
        const int correct = forward();
        const double loss = backward();
        double rate;
        check(rt_schedule_warmup_cosine(stats.step, 0.2, 10, STEPS, 0, &rate));
        check(rt_adam_set_option(optimizer, RT_ALL_GROUPS, "learning_rate", rate));
        check(rt_adam_step(optimizer, 1.0, &stats)); /* clips, updates and zeroes the gradients */
        if (stats.step == 1 || stats.step % 100 == 0)
            printf("step %3d: loss %.3f, accuracy %d%%\n", (int)stats.step, loss,
                   100 * correct / BATCH);
    }
    check(rt_adam_release(optimizer));
    return 0;
}
