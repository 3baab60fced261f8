/* Says in words why a step cannot be taken. */
#ifndef RT_EXPLAIN_H
#define RT_EXPLAIN_H

#include <stdbool.h>

#include "capi/rift.h"

/* Room for a few sentences with three names of 200 bytes. */
typedef struct rt_explanation {
    char text[1024];
} rt_explanation;

/* Sets the thread's message to why the step that these optimizers have in hand cannot be taken, and
 * returns the status to fail with. Finding a bad element reads its gradient once more. */
rt_status rt_explain_refusal(rt_adam *const *optimizers, uint64_t count, bool finds_element);

/* A copy of the thread's message. */
rt_explanation rt_latest_explanation(void);

#endif
