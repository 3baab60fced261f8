/* Writes a ledger's tables from the optimizer, and sends the device the parts that have changed. */
#ifndef RT_TABLES_H
#define RT_TABLES_H

#include "capi/optimizer/optimizer.h"

/* Fills in all of a pass's batch but its addresses. */
rt_status rt_size_pass(rt_adam *optimizer, int pass, rt_batch *batch);

/* Begins a series of launches, and sends the tables' changes first. After a success, end it with
 * rt_queue_end_launches. */
rt_status rt_begin_with_tables(rt_adam *optimizer);

#endif
