// All that Metal compiles, once embed.py has put the included files in place.
#pragma STDC FP_CONTRACT OFF

#include "kernels/metal/apply.metal"
#include "kernels/metal/measure.metal"
