/* A linear regression whose weights are split among MPI ranks. Each rank has its own optimizer, and
 * the phased step gives them one gradient norm and one verdict: all of them step, or none does.
 *
 * With a step number as its argument, the last rank's gradient gets a NaN in that step. */
#include <math.h>
#include <mpi.h>
#include <rift.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 6, ROWS = 32, STEPS = 200 };

typedef struct shard {
    int first, size; /* the features whose weights this rank holds */
    double *weights, *gradient;
} shard;

static void check(rt_status status) {
    if (status != RT_OK) {
        fprintf(stderr, "%s: %s\n", rt_status_string(status), rt_last_error());
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
}

static void sum_over_ranks(double *numbers, int count) {
    MPI_Allreduce(MPI_IN_PLACE, numbers, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

/* A phase that fails says so in the tally, so every rank goes on to the end and fails there. */
static rt_status step_together(rt_adam *optimizer, rt_step_stats *stats) {
    rt_tally tally = {.struct_size = sizeof tally};
    rt_adam_measure(optimizer, NULL, 0, 1.0, &tally);
    sum_over_ranks(tally.survey, RT_SURVEY_LENGTH);
    if (tally.survey[RT_TALLY_UNPROVED] > 0) {
        rt_adam_agree(optimizer, &tally);
        sum_over_ranks(tally.verdict, RT_VERDICT_LENGTH);
    }
    return rt_adam_apply(optimizer, &tally, stats);
}

static rt_adam *create_optimizer(const shard *shard) {
    const rt_parameter parameter = {.struct_size = sizeof parameter,
                                    .name = "weights",
                                    .value = {shard->weights, shard->size, RT_FLOAT64},
                                    .gradient = {shard->gradient, shard->size, RT_FLOAT64}};
    rt_parameter_list *list;
    check(rt_parameter_list_create(&list));
    check(rt_parameter_list_add(list, &parameter));
    rt_adam_options options;
    check(rt_sgd_options_init(&options, sizeof options));
    options.learning_rate = 0.1;
    options.momentum = 0.5;
    options.maximum_gradient_norm = 1;
    rt_adam *optimizer;
    check(rt_adam_create(list, &options, &optimizer));
    check(rt_parameter_list_release(list));
    return optimizer;
}

static double input(int row, int feature) { return sin((row + 1.0) * (feature + 1) / 3); }

/* Adds to the shard's gradient, and gives the whole model's loss. The true weights are 1, 2, ... */
static double backward(const shard *shard) {
    double predictions[ROWS] = {0}, targets[ROWS] = {0}, slopes[ROWS];
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < shard->size; i++)
            predictions[row] += shard->weights[i] * input(row, shard->first + i);
        for (int feature = 0; feature < FEATURES; feature++)
            targets[row] += (feature + 1) * input(row, feature);
    }
    sum_over_ranks(predictions, ROWS);

    rt_loss loss;
    check(rt_loss_init(&loss, sizeof loss));
    loss.rows = ROWS;
    loss.gradients[0] = (rt_array){slopes, ROWS, RT_FLOAT64};
    double value;
    check(rt_loss_mse(&loss, &(rt_array){predictions, ROWS, RT_FLOAT64},
                      &(rt_array){targets, ROWS, RT_FLOAT64}, &value));
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < shard->size; i++)
            shard->gradient[i] += slopes[row] * input(row, shard->first + i);
    return value;
}

int main(int argc, char **argv) {
    int rank, ranks, provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided); /* librift may use threads */
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const long bad_step = argc > 1 && rank == ranks - 1 ? strtol(argv[1], NULL, 10) : 0;

    double weights[FEATURES] = {0}, gradient[FEATURES] = {0};
    const int first = FEATURES * rank / ranks, end = FEATURES * (rank + 1) / ranks;
    const shard shard = {first, end - first, weights + first, gradient + first};
    rt_adam *optimizer = create_optimizer(&shard);

    rt_step_stats stats = {.struct_size = sizeof stats};
    rt_status status = RT_OK;
    for (int step = 1; step <= STEPS && status == RT_OK; step++) {
        const double loss = backward(&shard);
        if (step == bad_step)
            shard.gradient[0] = NAN;
        status = step_together(optimizer, &stats);
        if (status != RT_OK)
            printf("rank %d refused step %d: %s\n", rank, step, rt_last_error());
        else if (rank == 0 && step % 20 == 1)
            printf("step %3d: loss %.8f, norm %.8f\n", step, loss, stats.gradient_norm);
    }

    sum_over_ranks(weights, FEATURES); /* gathers them, since each rank has zeros for the others' */
    for (int i = 0; rank == 0 && i < FEATURES; i++)
        printf("weight %d: %.8f\n", i, weights[i]);
    fflush(stdout);
    check(rt_adam_release(optimizer));
    MPI_Finalize();
    return status != RT_OK;
}
