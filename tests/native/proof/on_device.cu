// A kernel that prepares and proves a step of each rule. It is only compiled, to show that a GPU
// could decide a step without the host.
#include "kernels/rules/proof.hpp"
#include "kernels/rules/registry.hpp"

#define RT_DECIDE(Rule)                                                                            \
    extern "C" __global__ void decide_##Rule(const rt_occasion *step, const rt_premises *known,    \
                                             rt_constants *k, rt_running *next, rt_bounds *bounds, \
                                             bool *is_safe) {                                      \
        *is_safe = prepare<Rule>(step, k, next) && prove<Rule>(k, known, bounds);                  \
    }
RT_FOR_EACH_RULE(RT_DECIDE)
