/* Each gradient's norm, and the words for a bad step. */
#include <math.h>
#include <string.h>

#include "bound.h"

static void check_norms(const model *m, double w, double b) {
    double norms[2];
    OK(rt_adam_gradient_norms(m->optimizer, norms, 2));
    CHECK(isfinite(w) ? fabs(norms[0] - w) <= 1e-6 * w : !isfinite(norms[0]));
    CHECK(isfinite(b) ? fabs(norms[1] - b) <= 1e-6 * b : !isfinite(norms[1]));
}

TEST(each_gradient_has_its_norm_whatever_the_other_holds) {
    const float narrow[] = {0, 1e-30F, 1, 1e30F, NAN, INFINITY};
    const double wide[] = {0, 1e-300, 1, 1e300, NAN};
    for (size_t i = 0; i < LENGTH(narrow) * LENGTH(wide) * 2; i++) {
        const float w = narrow[i / 2 % LENGTH(narrow)];
        const double b = wide[i / 2 / LENGTH(narrow)];
        model m;
        model_init(&m, rt_adam_options_init);
        m.options.on_nonfinite = i % 2;
        OK(model_create(&m));
        check_norms(&m, 0, 0);
        m.gradients = (numbers){.w = {3 * w, 4 * w}, .b = {5 * b, 12 * b}};
        const rt_status status = rt_adam_step(m.optimizer, 0.5, &m.stats);
        CHECK((status == RT_OK) == (i % 2 || isfinite(w + b)));
        check_norms(&m, 2.5 * w, 6.5 * b);
        model_close(&m);
    }
}

TEST(norms_cover_replicas_and_not_absent_gradients) {
    model m;
    model_init(&m, rt_adam_options_init);
    m.parameters[0].is_replica = 1;
    m.gradients = (numbers){.w = {3, 4}, .b = {2}};
    OK(model_create(&m));
    rt_tally tally = {.struct_size = sizeof tally};
    OK(rt_adam_measure(m.optimizer, NULL, 0, 1, &tally));
    check_norms(&m, 5, 2);
    OK(rt_adam_apply(m.optimizer, &tally, &m.stats));
    CHECK(m.stats.gradient_norm == 2);
    numbers next = {.w = {7}};
    OK(rt_adam_step_with(m.optimizer, (rt_array[]){arrays_of(&next).of[0], {0}}, 2, 1, &m.stats));
    check_norms(&m, 7, 0);
    REFUSED(rt_adam_gradient_norms(m.optimizer, (double[3]){0}, 3), "room for 3 norms");
    REFUSED(rt_adam_gradient_norms(m.optimizer, NULL, 2), "null");
    model_close(&m);
}

TEST(an_unchecked_step_has_no_norms) {
    model m;
    model_init(&m, rt_sgd_options_init);
    m.options.validation = RT_VALIDATION_NONE;
    OK(model_create(&m));
    OK(model_step(&m));
    check_norms(&m, NAN, NAN);
    model_close(&m);
}

TEST(the_explanation_blames_the_boundary) {
    const char *const names[] = {"0", "1", "2", "3", "4"};
    const struct {
        double norms[5];
        const char *words;
    } cases[] = {
        {{1, 1, 1, 1, 1}, "every gradient is finite"},
        {{1, INFINITY, 1, 1, 1}, "1 of 5 gradients is not finite, that of '1'"},
        {{NAN, NAN, NAN, 1, 1}, "3 of 5 gradients are not finite"},
        {{NAN, NAN, NAN, 1, 1}, "the good ones end at '3' and the bad ones begin at '2'"},
        {{NAN, 1, NAN, 0, 1}, "the good ones end at '4' and the bad ones begin at '2'"},
        {{NAN, NAN, NAN, NAN, 0}, "the bad ones begin at once, at '3'"},
    };
    const char *text = NULL;
    for (size_t i = 0; i < LENGTH(cases); i++) {
        OK(rt_explain_gradient_norms(names, cases[i].norms, 5, &text));
        CHECK(strstr(text, cases[i].words));
    }
    const double *norms = cases[0].norms;
    REFUSED(rt_explain_gradient_norms(NULL, norms, 5, &text), "null");
    REFUSED(rt_explain_gradient_norms(names, NULL, 5, &text), "null");
    REFUSED(rt_explain_gradient_norms(names, norms, 5, NULL), "null");
    REFUSED(rt_explain_gradient_norms((const char *[]){"0", NULL}, norms, 2, &text), "name 1");
}

TEST(an_error_has_room_for_the_longest_names) {
    static char names[3][RT_MOST_NAME_BYTES + 1];
    float values[3] = {0}, gradients[3] = {0};
    rt_parameter parameters[3];
    for (int i = 0; i < 3; i++)
        parameters[i] = (rt_parameter){.struct_size = sizeof(rt_parameter),
                                       .name = memset(names[i], 'a' + i, RT_MOST_NAME_BYTES),
                                       .value = {&values[i], 1, RT_FLOAT32},
                                       .gradient = {&gradients[i], 1, RT_FLOAT32}};
    model m;
    model_init(&m, rt_sgd_options_init);
    OK(create_optimizer(parameters, 3, &m.options, &m.optimizer));
    gradients[2] = 1;
    OK(model_step(&m));
    gradients[0] = NAN, gradients[1] = -INFINITY, gradients[2] = 1;
    FAILS(model_step(&m), RT_ERROR_NONFINITE, "step 2: element 0 of the gradient of 'bbb");
    CHECK(last_error_has("is -inf; 2 of 3 gradients") && last_error_has("good ones end at 'ccc"));
    CHECK(strcmp(rt_last_error() + strlen(rt_last_error()) - 2, "b'") == 0);
    model_close(&m);
}

TEST(a_skip_is_explained_afterwards) {
    model m;
    model_init(&m, rt_adam_options_init);
    m.options.on_nonfinite = RT_ON_NONFINITE_SKIP;
    m.options.maximum_gradient_norm = INFINITY;
    OK(model_create(&m));
    const char *text = NULL;
    OK(rt_adam_explain_skip(m.optimizer, &text));
    CHECK(*text == 0);
    m.gradients.w[4] = NAN;
    OK(model_step(&m));
    OK(model_step(&m));
    OK(rt_adam_explain_skip(m.optimizer, &text));
    CHECK(strcmp(text, "step 1: 1 of 2 gradients is not finite, that of 'w'") == 0);
    m.gradients.w[4] = 1e21F;
    OK(step_in_phases(&m));
    OK(rt_adam_explain_skip(m.optimizer, &text));
    CHECK(strstr(text, "step 2: element 4 of the exp_avg_sq of 'w' would overflow"));
    REFUSED(rt_adam_explain_skip(m.optimizer, NULL), "null");
    model_close(&m);
}
