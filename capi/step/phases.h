/* The phases of a step, for callers inside the library that already hold the optimizer's turn. */
#ifndef RT_PHASES_H
#define RT_PHASES_H

#include "capi/step/step.h"

rt_status rt_phase_measure(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                           double gradient_scale, double *survey);

rt_status rt_phase_agree(rt_step *step, rt_tally *tally);

/* Takes the shared norm from the tally, and says whether the step must be skipped or fail. */
bool rt_phase_is_refused(rt_step *step, const rt_tally *tally);

/* Does all that can still fail on the host before a step that is not refused is written. */
rt_status rt_phase_get_ready(rt_step *step, const rt_tally *tally);

#endif
