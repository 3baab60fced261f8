#ifndef RT_STATE_AVERAGE_H
#define RT_STATE_AVERAGE_H

#include "capi/optimizer/optimizer.h"

/* Frees the copy of the values, if there is one, without putting them back. */
void rt_release_stash(rt_adam *optimizer);

#endif
