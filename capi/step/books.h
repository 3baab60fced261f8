/* What the host can learn of the steps that a GPU has decided, without waiting for it. */
#ifndef RT_BOOKS_H
#define RT_BOOKS_H

#include "capi/optimizer/optimizer.h"

/* Reads the device's report, and fails if that has a failed step of which no call has told. */
rt_status rt_tell_of_failure(rt_adam *optimizer);

#endif
