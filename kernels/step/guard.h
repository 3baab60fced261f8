/* The arithmetic of clipping and of the guard against spikes, for the host and a GPU alike. */
#ifndef RT_STEP_GUARD_H
#define RT_STEP_GUARD_H

#include <stdbool.h>

#include "kernels/batch.h"

typedef struct rt_guard_options {
    double spike_factor, max_consecutive_skips;
} rt_guard_options;

/* Changing either of these would stop stored checkpoints from resuming exactly. */
enum { RT_STEPS_TO_LEARN_THE_SCALE = 20 };
#define RT_DECAY_OF_REFERENCE 0.999

RT_EVERYWHERE double rt_clip_scale(double norm, double maximum) {
    return norm > maximum ? maximum / norm : 1;
}

/* A count that was set to its maximum stays there. */
RT_EVERYWHERE void rt_increment(int64_t *count) { *count += *count < INT64_MAX; }

/* Forgets the norms so far, and keeps the counts of spikes and skips. */
RT_EVERYWHERE void rt_guard_restart(rt_guard *guard) {
    guard->reference = 0;
    guard->measured_steps = 0;
}

/* Sets `is_spike` and `clip_scale` from the norm. Pass an infinite factor if there is no guard. */
RT_EVERYWHERE void rt_guard_clip(const rt_guard *guard, double spike_factor, double maximum_norm,
                                 rt_step_stats *stats) {
    stats->is_spike = guard->measured_steps >= RT_STEPS_TO_LEARN_THE_SCALE &&
                      stats->gradient_norm > spike_factor * guard->reference;
    stats->clip_scale =
        rt_clip_scale(stats->gradient_norm, stats->is_spike ? guard->reference : maximum_norm);
}

/* Moves the guard on by a step that was taken. */
RT_EVERYWHERE void rt_guard_follow(rt_guard *guard, double spike_factor,
                                   const rt_step_stats *stats) {
    const double norm = stats->gradient_norm;
    guard->consecutive_skips = 0;
    /* A norm of 0 says nothing of the scale. If it wore the reference down, every real gradient
     * after a long stretch without rewards or errors would be taken for a spike. */
    if (isinf(spike_factor) || norm == 0)
        return;
    rt_increment(&guard->measured_steps);
    if (stats->is_spike)
        rt_increment(&guard->spike_count);
    guard->reference = stats->is_spike ? fmin(2 * guard->reference, norm)
                                       : fmax(RT_DECAY_OF_REFERENCE * guard->reference, norm);
}

#endif
