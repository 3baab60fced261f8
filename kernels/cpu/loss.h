#ifndef RT_CPU_LOSS_H
#define RT_CPU_LOSS_H

#include "kernels/backend.h"

rt_outcome rt_cpu_run_loss(void *context, rt_loss_job job, rt_loss_tally *total);

#endif
