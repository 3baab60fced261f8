/* One step over several optimizers. */
#include <math.h>

#include "bound.h"

/* Two ranks, which each add to a tally of their own before it is summed. */
typedef struct ranks {
    model of[2];
    rt_status statuses[2];
    int rounds;
} ranks;

static void ranks_init(ranks *r) {
    for (int i = 0; i < 2; i++) {
        model_init(&r->of[i], rt_adam_options_init);
        r->of[i].gradients = samples(1 + i);
    }
}

static void sum_over_ranks(double *a, double *b, int length) {
    for (int i = 0; i < length; i++)
        a[i] = b[i] = a[i] + b[i];
}

/* Makes the optimizers, takes one step and releases them. */
static void ranks_step(ranks *r, void (*between_phases)(ranks *)) {
    rt_tally tallies[2] = {{.struct_size = sizeof(rt_tally)}, {.struct_size = sizeof(rt_tally)}};
    for (int i = 0; i < 2; i++) {
        if (!r->of[i].optimizer)
            OK(model_create(&r->of[i]));
        (void)rt_adam_measure(r->of[i].optimizer, NULL, 0, 1, &tallies[i]);
    }
    sum_over_ranks(tallies[0].survey, tallies[1].survey, RT_SURVEY_LENGTH);
    if (between_phases)
        between_phases(r);
    r->rounds = 1 + (tallies[0].survey[RT_TALLY_UNPROVED] > 0);
    if (r->rounds == 2) {
        for (int i = 0; i < 2; i++)
            (void)rt_adam_agree(r->of[i].optimizer, &tallies[i]);
        sum_over_ranks(tallies[0].verdict, tallies[1].verdict, RT_VERDICT_LENGTH);
    }
    for (int i = 0; i < 2; i++) {
        r->statuses[i] = rt_adam_apply(r->of[i].optimizer, &tallies[i], &r->of[i].stats);
        model_close(&r->of[i]);
    }
}

static bool has_moved(const model *m) {
    const numbers start = samples(0);
    return !same_numbers(&m->values, &start);
}

static double squares_of(numbers of) {
    double sum = 0;
    for (int i = 0; i < W_SIZE; i++)
        sum += (double)of.w[i] * of.w[i];
    for (int i = 0; i < B_SIZE; i++)
        sum += of.b[i] * of.b[i];
    return sum;
}

TEST(phases_equal_the_single_call) {
    options_init *inits[] = {rt_adam_options_init, rt_adamw_options_init, rt_sgd_options_init,
                             rt_rmsprop_options_init};
    const double sizes[] = {1, 1e-200, 1e30, 1, 1e200, NAN, 1};
    const double limits[] = {INFINITY, 1, 1e-40, INFINITY};
    for (size_t i = 0; i < LENGTH(inits) * LENGTH(limits); i++) {
        model pair[2];
        for (model *m = pair; m < pair + 2; m++) {
            model_init(m, inits[i / 4]);
            m->options.maximum_gradient_norm = limits[i % 4];
            m->options.on_nonfinite = i % 4 == 3 ? RT_ON_NONFINITE_RAISE : RT_ON_NONFINITE_SKIP;
            m->options.validation = i % 4 == 3 ? RT_VALIDATION_NONE : RT_VALIDATION_FULL;
            OK(model_create(m));
        }
        for (size_t step = 0; step < (i % 4 == 3 ? 1 : LENGTH(sizes)); step++) {
            numbers gradients = samples((int)step);
            gradients.b[0] *= sizes[step];
            pair[0].gradients = pair[1].gradients = gradients;
            OK(model_step(&pair[0]));
            OK(step_in_phases(&pair[1]));
            const rt_step_stats *a = &pair[0].stats, *b = &pair[1].stats;
            CHECK(same_models(&pair[0], &pair[1]));
            CHECK(a->step == b->step && a->skipped == b->skipped && a->clip_scale == b->clip_scale);
            CHECK(isfinite(a->gradient_norm) ? a->gradient_norm == b->gradient_norm
                                             : !isfinite(b->gradient_norm));
        }
        model_close(&pair[0]);
        model_close(&pair[1]);
    }
}

TEST(ranks_share_one_norm_in_one_round) {
    for (int is_replica = 0; is_replica < 2; is_replica++) {
        ranks r;
        ranks_init(&r);
        r.of[1].parameters[0].is_replica = r.of[1].parameters[1].is_replica = is_replica;
        ranks_step(&r, NULL);
        const double norm = sqrt(squares_of(samples(1)) + !is_replica * squares_of(samples(2)));
        CHECK(r.rounds == 1);
        for (int i = 0; i < 2; i++) {
            CHECK(r.statuses[i] == RT_OK && has_moved(&r.of[i]) && all_zero(&r.of[i].gradients));
            CHECK(is_near(r.of[i].stats.gradient_norm, norm, 1e-6));
            CHECK(is_near(r.of[i].stats.clip_scale, 1 / norm, 1e-6));
        }
    }
}

TEST(a_shared_norm_neither_overflows_nor_underflows) {
    const double sizes[] = {1e-300, 1e-121, 1, 1e120, 1e300};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        ranks r;
        ranks_init(&r);
        r.of[0].gradients = (numbers){.b = {3 * sizes[i]}};
        r.of[1].gradients = (numbers){.b = {4 * sizes[i]}};
        ranks_step(&r, NULL);
        CHECK(r.statuses[0] == RT_OK && r.statuses[1] == RT_OK);
        CHECK(is_near(r.of[0].stats.gradient_norm / sizes[i], 5, 1e-12));
    }
}

TEST(a_second_round_decides_an_unproved_step) {
    for (int clips = 0; clips < 2; clips++) {
        ranks r;
        ranks_init(&r);
        r.of[0].options.maximum_gradient_norm = r.of[1].options.maximum_gradient_norm =
            clips ? 1 : INFINITY;
        r.of[1].gradients.w[7] = 1e21F;
        ranks_step(&r, NULL);
        CHECK(r.rounds == 2 && has_moved(&r.of[1]) == clips && (clips || !has_moved(&r.of[0])));
        CHECK(r.statuses[0] == (clips ? RT_OK : RT_ERROR_NONFINITE));
        CHECK(r.statuses[1] == (clips ? RT_OK : RT_ERROR_OVERFLOW));
    }
}

TEST(a_bad_gradient_on_one_rank_stops_all) {
    for (int i = 0; i < 4; i++) {
        const bool skips = i % 2;
        ranks r;
        ranks_init(&r);
        r.of[0].options.on_nonfinite = r.of[1].options.on_nonfinite = skips;
        r.of[1].parameters[0].is_replica = i / 2;
        OK(model_create(&r.of[1]));
        r.of[1].gradients.w[7] = NAN;
        ranks_step(&r, NULL);
        CHECK(skips || last_error_has("element 7 of the gradient of 'w'"));
        for (int rank = 0; rank < 2; rank++) {
            CHECK(r.statuses[rank] == (skips ? RT_OK : RT_ERROR_NONFINITE));
            CHECK(!has_moved(&r.of[rank]) && r.of[rank].stats.skipped == skips);
            CHECK(all_zero(&r.of[rank].gradients) == skips);
        }
    }
}

static void abandon_the_second(ranks *r) { OK(rt_adam_zero_gradients(r->of[1].optimizer)); }

TEST(a_failure_in_either_round_stops_all) {
    for (int round = 1; round <= 2; round++) {
        ranks r;
        ranks_init(&r);
        r.of[0].options.on_nonfinite = r.of[1].options.on_nonfinite = RT_ON_NONFINITE_SKIP;
        r.of[0].gradients.w[0] = round == 2 ? 1e21F : 1;
        OK(model_create(&r.of[1]));
        const numbers start = r.of[1].values;
        r.of[1].values.b[0] = round == 1 ? NAN : start.b[0];
        ranks_step(&r, round == 2 ? abandon_the_second : NULL);
        r.of[1].values.b[0] = start.b[0];
        CHECK(r.rounds == round && !has_moved(&r.of[0]) && !has_moved(&r.of[1]));
        CHECK(r.statuses[0] == RT_ERROR_ELSEWHERE && r.statuses[1] != RT_OK);
    }
}

TEST(any_change_abandons_a_step) {
    bound_model bound;
    bound_open(&bound);
    model *m = &bound.model;
    OK(bind_all(m));
    saved_state saved;
    OK(save_state(m->optimizer, &saved));
    rt_tally tally;
#define ABANDONED_BY(call)                                                                         \
    tally = (rt_tally){.struct_size = sizeof tally};                                               \
    OK(rt_adam_measure(m->optimizer, NULL, 0, 1, &tally));                                         \
    OK(call);                                                                                      \
    REFUSED(rt_adam_apply(m->optimizer, &tally, &m->stats), "no step is in hand")
    ABANDONED_BY(rt_adam_set_option(m->optimizer, RT_ALL_GROUPS, "learning_rate", 1));
    ABANDONED_BY(
        rt_adam_rebind(m->optimizer, arrays_of(&m->values).of, arrays_of(&m->gradients).of, 2));
    ABANDONED_BY(bind_all(m));
    ABANDONED_BY(load_state(m->optimizer, &saved));
    CHECK(!has_moved(m));
    ABANDONED_BY(model_step(m));
    ABANDONED_BY(rt_adam_apply(m->optimizer, &tally, &m->stats));
    CHECK(m->stats.step == 2);
    model_close(m);
}

TEST(phases_refuse_misuse) {
    model m;
    model_open(&m, rt_adam_options_init);
    rt_tally tally = {.struct_size = sizeof tally}, short_tally = {.struct_size = 8};
    REFUSED(rt_adam_measure(m.optimizer, NULL, 0, 1, NULL), "null");
    REFUSED(rt_adam_measure(m.optimizer, NULL, 0, 1, &short_tally), "struct_size");
    REFUSED(rt_adam_measure(NULL, NULL, 0, 1, &tally), "null");
    REFUSED(rt_adam_measure(m.optimizer, NULL, 0, 0, &tally), "gradient_scale");
    REFUSED(rt_adam_measure(m.optimizer, arrays_of(&m.gradients).of, 1, 1, &tally), "1 arrays");
    REFUSED(rt_adam_agree(m.optimizer, NULL), "null");
    REFUSED(rt_adam_agree(NULL, &tally), "null");
    REFUSED(rt_adam_agree(m.optimizer, &tally), "no step is in hand");
    CHECK(tally.survey[RT_TALLY_FAILED] == 3 && tally.verdict[RT_TALLY_FAILED] == 2);
    REFUSED(rt_adam_apply(NULL, &tally, &m.stats), "null");
    REFUSED(rt_adam_apply(m.optimizer, NULL, &m.stats), "null");
    REFUSED(rt_adam_apply(m.optimizer, &tally, NULL), "null");

    tally = (rt_tally){.struct_size = sizeof tally};
    m.gradients.w[0] = 1e21F;
    OK(rt_adam_measure(m.optimizer, NULL, 0, 1, &tally));
    REFUSED(rt_adam_apply(m.optimizer, &tally, &m.stats), "needs rt_adam_agree");
    CHECK(!has_moved(&m));
    model_close(&m);
}
