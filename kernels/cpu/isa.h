/* The builds of loops.cpp, and the choice among them. */
#ifndef RT_ISA_H
#define RT_ISA_H

#include "kernels/cpu/parallel.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each runs a range of the tiles of an rt_batch. */
rt_range_function rt_run_tiles_baseline, rt_run_tiles_avx2, rt_run_tiles_avx512;
/* The same for an rt_loss_job. */
rt_range_function rt_run_loss_tiles_baseline, rt_run_loss_tiles_avx2, rt_run_loss_tiles_avx512;
/* The same for an rt_stage_job. */
rt_range_function rt_run_reduction_tiles_baseline, rt_run_reduction_tiles_avx2,
    rt_run_reduction_tiles_avx512;
/* The same for the parts of an rt_matrix_job. */
rt_range_function rt_run_matrix_parts_baseline, rt_run_matrix_parts_avx2,
    rt_run_matrix_parts_avx512;

typedef struct rt_isa {
    const char *name;
    rt_range_function *run_tiles, *run_loss_tiles, *run_matrix_parts, *run_reduction_tiles;
} rt_isa;

/* The best that this CPU has, or the one that RIFT_ISA names; NULL if that one cannot run here. */
const rt_isa *rt_chosen_isa(void);

#ifdef __cplusplus
}
#endif
#endif
