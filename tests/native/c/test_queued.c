/* The calls that go with `capturable`, on the CPU, where every step is decided at once.
 * tests/backends/emulation/check_queued.py has their side on a GPU. */
#include <math.h>
#include <string.h>

#include "bound.h"

static void open_capturable(model *m) {
    model_init(m, rt_adam_options_init);
    m->options.capturable = 1;
    m->options.on_nonfinite = RT_ON_NONFINITE_SKIP;
    OK(model_create(m));
}

TEST(a_capturable_step_needs_no_stats_and_leaves_them_for_later) {
    model usual, capturable;
    model_open(&usual, rt_adam_options_init);
    open_capturable(&capturable);
    rt_step_stats late = {.struct_size = sizeof late};
    OK(rt_adam_last_step(capturable.optimizer, &late));
    CHECK(late.step == 0 && isnan(late.gradient_norm) && late.clip_scale == 1 && !late.skipped);

    REFUSED(rt_adam_step(usual.optimizer, 1, NULL), "stats");
    OK(model_step(&usual));
    OK(rt_adam_step(capturable.optimizer, 1, NULL));
    CHECK(same_models(&usual, &capturable));
    OK(rt_adam_last_step(capturable.optimizer, &late));
    CHECK(late.step == 1 && late.gradient_norm == usual.stats.gradient_norm &&
          late.clip_scale == usual.stats.clip_scale);

    REFUSED(rt_adam_last_step(NULL, &late), "optimizer");
    REFUSED(rt_adam_last_step(capturable.optimizer, NULL), "stats");
    REFUSED(rt_adam_last_step(capturable.optimizer, &(rt_step_stats){0}), "struct_size");
    model_close(&usual);
    model_close(&capturable);
}

TEST(only_a_gpu_takes_a_queued_step) {
    model m, untouched;
    open_capturable(&m);
    open_capturable(&untouched);
    rt_queued_step step = {.struct_size = sizeof step, .gradient_scale = 1};
    REFUSED(rt_adam_queue_step(m.optimizer, &step), "only a CUDA GPU");
    REFUSED(rt_adam_queue_step(NULL, &step), "optimizer");
    REFUSED(rt_adam_queue_step(m.optimizer, NULL), "step");
    REFUSED(rt_adam_queue_step(m.optimizer, &(rt_queued_step){0}), "struct_size");

    double tally[RT_SURVEY_LENGTH + RT_VERDICT_LENGTH] = {0};
    step.phase = RT_QUEUE_MEASURE;
    REFUSED(rt_adam_queue_step(m.optimizer, &step), "tally");
    step.tally = tally;
    step.phase = RT_QUEUE_WHOLE;
    REFUSED(rt_adam_queue_step(m.optimizer, &step), "takes no tally");
    for (step.phase = RT_QUEUE_AGREE; step.phase <= RT_QUEUE_APPLY; step.phase++)
        REFUSED(rt_adam_queue_step(m.optimizer, &step), "in that order");
    REFUSED(rt_adam_queue_step(m.optimizer, &step), "4 is not a phase");
    CHECK(same_models(&m, &untouched));
    model_close(&m);
    model_close(&untouched);
}

TEST(a_poll_tells_of_skips) {
    model m;
    open_capturable(&m);
    rt_step_news news = {.struct_size = sizeof news};
    OK(rt_adam_poll(m.optimizer, &news));
    CHECK(news.skipped_step_count == 0 && news.spike_count == 0 && !*news.skip_text);

    m.gradients.b[2] = NAN;
    OK(rt_adam_step(m.optimizer, 1, NULL));
    OK(rt_adam_poll(m.optimizer, &news));
    CHECK(news.skipped_step_count == 1 && strstr(news.skip_text, "'b'"));
    CHECK(!news.skip_norms && !news.spike_norms && news.spike_step == 0);
    OK(rt_adam_last_step(m.optimizer, &m.stats));
    CHECK(m.stats.skipped && m.stats.step == 0);

    REFUSED(rt_adam_poll(NULL, &news), "optimizer");
    REFUSED(rt_adam_poll(m.optimizer, NULL), "news");
    REFUSED(rt_adam_poll(m.optimizer, &(rt_step_news){0}), "struct_size");
    model_close(&m);
}

TEST(each_parameter_counts_the_steps_in_which_it_had_a_gradient) {
    model m;
    model_open(&m, rt_adam_options_init);
    arrays gradients = arrays_of(&m.gradients);
    OK(rt_adam_step_with(m.optimizer, gradients.of, 2, 1, &m.stats));
    gradients.of[0].data = NULL;
    OK(rt_adam_step_with(m.optimizer, gradients.of, 2, 1, &m.stats));
    int64_t counts[2] = {0};
    OK(rt_adam_step_counts(m.optimizer, counts, 2));
    CHECK(counts[0] == 1 && counts[1] == 2);

    REFUSED(rt_adam_step_counts(m.optimizer, counts, 1), "room for 1 counts");
    REFUSED(rt_adam_step_counts(m.optimizer, NULL, 2), "counts");
    REFUSED(rt_adam_step_counts(NULL, counts, 2), "optimizer");
    model_close(&m);
}

TEST(state_that_is_noted_as_written_is_measured_by_the_next_step) {
    bound_model bound;
    model *m = &bound.model;
    bound_open(&bound);
    OK(bind_all(m));
    OK(model_step(m));
    const numbers before = m->values;
    const float bad[] = {3e38F, NAN};
    for (size_t i = 0; i < LENGTH(bad); i++) {
        bound.exp_avg.w[3] = bad[i];
        bound.exp_avg_sq.w[3] = 0;
        OK(rt_adam_note_state_written(m->optimizer));
        FAILS(rt_adam_step(m->optimizer, 1, &m->stats), RT_ERROR_OVERFLOW, "element 3");
        CHECK(same_numbers(&before, &m->values));
    }
    bound.exp_avg.w[3] = 0;
    OK(rt_adam_note_state_written(m->optimizer));
    OK(model_step(m));
    REFUSED(rt_adam_note_state_written(NULL), "optimizer");
    model_close(m);
}
