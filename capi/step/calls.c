/* The calls that take a whole step, decided on the host or on a GPU, and that ask how it went. */
#include "capi/step/books.h"
#include "capi/step/queued.h"
#include "capi/step/step.h"
#include "capi/structs.h"

static rt_status give_stats(rt_adam *optimizer, rt_step_stats *stats) {
    if (optimizer->ledger) {
        RT_TRY(rt_check_not_torn(optimizer)); /* the latest books were lost with the device */
        RT_TRY(rt_settle(optimizer));
        RT_TRY(rt_tell_of_failure(optimizer));
    }
    rt_write_struct(stats, &optimizer->last_stats, sizeof *stats);
    return RT_OK;
}

static rt_status take_step(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                           double gradient_scale, rt_step_stats *stats) {
    RT_TRY(rt_turn_check_outermost(&optimizer->turn));
    if (stats || !optimizer->settings.is_capturable)
        RT_TRY(rt_check_stats(stats));
    if (!optimizer->ledger) {
        RT_TRY(rt_step_on_host(optimizer, gradients, count, gradient_scale));
    } else {
        if (stats) /* refuses a capture before anything is in it */
            RT_TRY(rt_queue_synchronize(&optimizer->queue));
        RT_TRY(rt_queue_step(optimizer, &(rt_queued_step){.gradients = gradients,
                                                          .count = count,
                                                          .gradient_scale = gradient_scale}));
    }
    return stats ? give_stats(optimizer, stats) : RT_OK;
}

rt_status rt_adam_step(rt_adam *optimizer, double gradient_scale, rt_step_stats *stats) {
    RT_RETURN_AT_ONCE(optimizer, take_step(optimizer, NULL, 0, gradient_scale, stats));
}

rt_status rt_adam_step_with(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                            double gradient_scale, rt_step_stats *stats) {
    RT_REQUIRE(gradients);
    RT_RETURN_AT_ONCE(optimizer, take_step(optimizer, gradients, count, gradient_scale, stats));
}

rt_status rt_adam_queue_step(rt_adam *optimizer, const rt_queued_step *step) {
    RT_REQUIRE(step);
    rt_queued_step known;
    RT_TRY(rt_read_struct("rt_queued_step", step, RT_SIZE_THROUGH(rt_queued_step, phase), &known,
                          sizeof known));
    RT_RETURN_AT_ONCE(optimizer, rt_queue_step(optimizer, &known));
}

static rt_status note_state_written(rt_adam *optimizer) {
    RT_TRY(rt_abandon_step(optimizer));
    for (uint64_t i = 0; i < optimizer->count; i++)
        optimizer->tensors[i].bounds = rt_unknown_bounds();
    return optimizer->ledger ? rt_queue_forgetting(optimizer) : RT_OK;
}

rt_status rt_adam_note_state_written(rt_adam *optimizer) {
    RT_RETURN_AT_ONCE(optimizer, note_state_written(optimizer));
}

rt_status rt_adam_last_step(rt_adam *optimizer, rt_step_stats *stats) {
    RT_TRY(rt_check_stats(stats));
    RT_RETURN_AT_ONCE(optimizer, give_stats(optimizer, stats));
}

static rt_status give_news(rt_adam *optimizer, rt_step_news *news) {
    RT_TRY(rt_tell_of_failure(optimizer));
    rt_step_news known = {.skipped_step_count = optimizer->skipped_step_count,
                          .spike_count = optimizer->guard.spike_count,
                          .skip_text = optimizer->latest_skip.text};
    if (optimizer->ledger) {
        rt_report *report = optimizer->ledger->report;
        const rt_event *spike = &report->latest[RT_EVENT_SPIKE];
        known.skipped_step_count = report->skipped_step_count;
        known.spike_count = report->spike_count;
        known.skip_norms = rt_norms_in(report, RT_EVENT_SKIP, optimizer->count);
        known.spike_norms = rt_norms_in(report, RT_EVENT_SPIKE, optimizer->count);
        known.spike_step = spike->step;
        known.spike_gradient_norm = spike->gradient_norm;
        known.spike_clip_scale = spike->clip_scale;
    }
    rt_write_struct(news, &known, sizeof known);
    return RT_OK;
}

rt_status rt_adam_poll(rt_adam *optimizer, rt_step_news *news) {
    RT_REQUIRE(news);
    RT_TRY(rt_check_struct_size("rt_step_news", news->struct_size,
                                RT_SIZE_THROUGH(rt_step_news, spike_clip_scale)));
    RT_RETURN_AT_ONCE(optimizer, give_news(optimizer, news));
}

static rt_status zero_gradients(rt_adam *optimizer) {
    RT_TRY(rt_abandon_step(optimizer));
    return rt_zero_arrays(&optimizer->queue, optimizer->gradients, optimizer->count);
}

rt_status rt_adam_zero_gradients(rt_adam *optimizer) {
    RT_RETURN_AT_ONCE(optimizer, zero_gradients(optimizer));
}
