/* Says in words why a step cannot be taken. */
#ifndef RT_EXPLAIN_H
#define RT_EXPLAIN_H

#include <stdbool.h>

#include "capi/error.h"

/* Sets the thread's message to why the step that these optimizers have in hand cannot be taken, and
 * returns the status to fail with. Finding a bad element reads its gradient once more. */
rt_status rt_explain_refusal(rt_adam *const *optimizers, uint64_t count, bool finds_element);

/* A copy of the thread's message. */
rt_explanation rt_latest_explanation(void);

#endif
