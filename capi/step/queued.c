#include "capi/step/queued.h"

#include "capi/step/books.h"
#include "capi/step/ledger.h"
#include "capi/step/step.h"
#include "capi/step/tables.h"

static rt_status check_number(rt_adam *optimizer, const rt_array *number, const char *role,
                              uint64_t index) {
    return rt_check_array(&optimizer->queue, number, 1, (rt_label){role, NULL, index});
}

static rt_status check_numbers(rt_adam *optimizer, const rt_queued_step *request) {
    RT_TRY(check_number(optimizer, &request->learning_rate, "learning_rate", RT_UNNUMBERED));
    RT_TRY(check_number(optimizer, &request->loss_scale, "loss_scale", RT_UNNUMBERED));
    RT_TRY(check_number(optimizer, &request->veto, "veto", RT_UNNUMBERED));
    for (uint64_t i = 0; request->learning_rate_scales && i < optimizer->settings.group_count; i++)
        RT_TRY(
            check_number(optimizer, &request->learning_rate_scales[i], "learning_rate_scale", i));
    if (request->phase == RT_QUEUE_WHOLE)
        return request->tally ? RT_REFUSE("a whole step takes no tally") : RT_OK;
    RT_REQUIRE(request->tally);
    return rt_check_array(&optimizer->queue,
                          &(rt_array){request->tally, RT_TALLY_LENGTH, RT_FLOAT64}, RT_TALLY_LENGTH,
                          (rt_label){"tally", NULL, RT_UNNUMBERED});
}

static rt_status begin(rt_adam *optimizer, const rt_queued_step *request) {
    /* A phased step does not report an earlier failure here. Ranks learn of one at different times,
     * and if a rank then left out its next step, that step would fail on the others, who would
     * leave out the one after, and so on for ever. */
    if (request->phase == RT_QUEUE_WHOLE)
        RT_TRY(rt_tell_of_failure(optimizer));
    for (uint64_t i = 0; request->gradients && i < request->count && i < optimizer->count; i++)
        if (request->gradients[i].dtype == RT_SPARSE_ROWS)
            return RT_REFUSE("the gradient of '%.200s' is sparse, and a step that the GPU decides "
                             "needs a dense one",
                             optimizer->names[i]);
    RT_TRY(rt_step_begin(optimizer, request->gradients, request->count, request->gradient_scale));
    RT_TRY(check_numbers(optimizer, request));
    if (!optimizer->ledger)
        RT_TRY(rt_ledger_open(optimizer));
    optimizer->ledger->errand = (rt_errand){
        .ledger = optimizer->ledger->remote,
        .clears_gradients = !request->gradients,
        .has_group_rates = request->learning_rate_scales != NULL,
        .gradient_scale = request->gradient_scale,
        .learning_rate = rt_reference_to(request->learning_rate),
        .loss_scale = rt_reference_to(request->loss_scale),
        .veto = rt_reference_to(request->veto),
        .tally = request->tally,
    };
    return RT_OK;
}

/* Bound gradients travel as arguments too, and not in the tables: a graph must go on reading the
 * addresses that its own backward pass writes, whatever has been bound since. */
static rt_status post(rt_adam *optimizer, const rt_queued_step *request) {
    const rt_ledger *ledger = &optimizer->ledger->remote;
    const uint64_t count = ledger->count;
    rt_posting posting = {.posted = ledger->posted,
                          .survey = ledger->spans[RT_PASS_SURVEY],
                          .entries = ledger->entries,
                          .terms = ledger->terms,
                          .tensor_count = count};
    const uint64_t end = count + (request->learning_rate_scales ? ledger->group_count : 0);
    for (; posting.first < end; posting.first += posting.count) {
        const uint64_t left = end - posting.first;
        posting.count = left < RT_PARCEL_WORDS ? left : RT_PARCEL_WORDS;
        for (uint64_t i = 0, place = posting.first; i < posting.count; i++, place++)
            posting.references[i] =
                rt_reference_to(place < count ? optimizer->step.gradients[place]
                                              : request->learning_rate_scales[place - count]);
        RT_TRY(rt_queue_launch(&optimizer->queue, RT_LAUNCH_POSTING, &posting));
    }
    return RT_OK;
}

static rt_status send_clerk(rt_adam *optimizer) {
    rt_errand *errand = &optimizer->ledger->errand;
    const rt_status status =
        errand->stages ? rt_queue_launch(&optimizer->queue, RT_LAUNCH_CLERK, errand) : RT_OK;
    errand->stages = 0;
    return status;
}

/* Launches a pass over the arrays, after the stages of the clerk (the kernel that decides the step)
 * that are pending. Stages with no pass between them thus share one launch. */
static rt_status run_pass(rt_adam *optimizer, int pass) {
    rt_batch *batch = &optimizer->ledger->passes[pass];
    if (batch->tile_count == 0)
        return RT_OK;
    RT_TRY(send_clerk(optimizer));
    const rt_status status = rt_queue_launch(&optimizer->queue, RT_LAUNCH_PASS, batch);
    /* The books already count the step, unless it was only being captured. */
    if (status != RT_OK && pass == RT_PASS_UPDATE && !optimizer->queue.is_capturing) {
        optimizer->queue.write_lost = true;
        return RT_FAIL(RT_ERROR_DEVICE, "the device failed after writing began");
    }
    return status;
}

static bool includes(const rt_queued_step *request, rt_queue_phase phase) {
    return request->phase == RT_QUEUE_WHOLE || request->phase == phase;
}

static rt_status launch(rt_adam *optimizer, const rt_queued_step *request) {
    unsigned *stages = &optimizer->ledger->errand.stages;
    if (includes(request, RT_QUEUE_MEASURE)) {
        RT_TRY(post(optimizer, request));
        RT_TRY(run_pass(optimizer, RT_PASS_SURVEY));
        *stages |= RT_ADD_UP;
    }
    if (includes(request, RT_QUEUE_AGREE)) {
        *stages |= RT_DECIDE;
        RT_TRY(run_pass(optimizer, RT_PASS_SLOTS));
        RT_TRY(run_pass(optimizer, RT_PASS_RATIOS));
        RT_TRY(run_pass(optimizer, RT_PASS_REHEARSAL));
        *stages |= RT_REVIEW;
    }
    if (includes(request, RT_QUEUE_APPLY)) {
        *stages |= RT_COMMIT;
        RT_TRY(run_pass(optimizer, RT_PASS_UPDATE));
        optimizer->queue.write_in_flight = true;
    }
    return send_clerk(optimizer);
}

static rt_status queue_phase(rt_adam *optimizer, const rt_queued_step *request) {
    if ((uint32_t)request->phase > RT_QUEUE_APPLY)
        return RT_REFUSE("%" PRId32 " is not a phase of a queued step", request->phase);
    if (includes(request, RT_QUEUE_MEASURE))
        RT_TRY(begin(optimizer, request));
    else if (optimizer->step.phase !=
             (request->phase == RT_QUEUE_AGREE ? RT_PHASE_QUEUED_MEASURE : RT_PHASE_QUEUED_AGREE))
        return RT_REFUSE("the phases of a queued step are measure, agree and apply, in that order");
    RT_TRY(rt_begin_with_tables(optimizer));
    optimizer->ledger->is_behind = true;
    const rt_status status = launch(optimizer, request);
    rt_queue_end_launches(&optimizer->queue);
    return status;
}

rt_status rt_queue_step(rt_adam *optimizer, const rt_queued_step *request) {
    RT_TRY(rt_turn_check_outermost(&optimizer->turn));
    const rt_status status = queue_phase(optimizer, request);
    optimizer->step.phase = status != RT_OK                      ? RT_PHASE_IDLE
                            : request->phase == RT_QUEUE_MEASURE ? RT_PHASE_QUEUED_MEASURE
                            : request->phase == RT_QUEUE_AGREE   ? RT_PHASE_QUEUED_AGREE
                                                                 : RT_PHASE_IDLE;
    return status;
}

rt_status rt_queue_forgetting(rt_adam *optimizer) {
    optimizer->ledger->errand =
        (rt_errand){.ledger = optimizer->ledger->remote, .stages = RT_FORGET};
    RT_TRY(rt_begin_with_tables(optimizer));
    const rt_status status = send_clerk(optimizer);
    rt_queue_end_launches(&optimizer->queue);
    return status;
}
