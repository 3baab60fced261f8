/* Says in words why a step cannot be taken. */
#ifndef RT_EXPLAIN_H
#define RT_EXPLAIN_H

#include "capi/optimizer/optimizer.h"

/* Sets the thread's message to why the step that these optimizers have in hand cannot be taken, and
 * returns the status to fail with. Finding a bad element reads its gradient once more. */
rt_status rt_explain_refusal(rt_adam *const *optimizers, uint64_t count, bool finds_element);

/* `cause` is the thread's latest error. This adds to its message why the step was not skipped. */
rt_status rt_explain_no_skip(const rt_settings *settings, int64_t skips, rt_status cause);

/* Both of those, for a step that a GPU has skipped or failed. `norms` are its gradients'. */
rt_status rt_explain_event(const rt_adam *optimizer, const rt_event *event, const double *norms,
                           bool has_failed);

/* A copy of the thread's message. */
rt_explanation rt_latest_explanation(void);

#endif
