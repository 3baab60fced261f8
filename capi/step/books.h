/* What the host can learn of the steps that a GPU has decided, without waiting for it. */
#ifndef RT_BOOKS_H
#define RT_BOOKS_H

#include "capi/optimizer/optimizer.h"

/* Returns the error of a queued step that has failed on the device, unless a call already has. */
rt_status rt_tell_of_failure(rt_adam *optimizer);

#endif
