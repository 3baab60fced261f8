#ifndef RT_STATE_AVERAGE_H
#define RT_STATE_AVERAGE_H

#include "capi/optimizer/optimizer.h"

/* Whether the tensor has an average that has taken in a step. */
bool rt_has_average(const rt_adam *optimizer, uint64_t tensor);

/* Frees the copy of the values, if there is one, without putting them back. */
void rt_release_stash(rt_adam *optimizer);

#endif
