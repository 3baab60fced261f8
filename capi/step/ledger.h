/* Lays a ledger out in memory. Nothing is allocated for it after that. */
#ifndef RT_OPEN_LEDGER_H
#define RT_OPEN_LEDGER_H

#include "capi/optimizer/optimizer.h"

/* Refuses a rule or a device that cannot have one. */
rt_status rt_ledger_open(rt_adam *optimizer);
void rt_ledger_close(rt_adam *optimizer);

#endif
