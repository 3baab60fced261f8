/* The numbers of Muon's own options, which both muon.hpp and capi/matrices read. */
#ifndef RT_MUON_OPTIONS_H
#define RT_MUON_OPTIONS_H

enum {
    RT_MUON_MOMENTUM,
    RT_MUON_NESTEROV,
    RT_MUON_EPSILON,
    RT_MUON_MATCH_RMS_ADAMW,
    RT_MUON_STACKED,
    RT_MUON_OUTPUTS_LAST,
    /* Those from here on decide the products, so the matrices of a batch agree in them. */
    RT_MUON_ITERATIONS,
    RT_MUON_POLAR_EXPRESS,
    RT_MUON_COEFFICIENT_A,
    RT_MUON_COEFFICIENT_B,
    RT_MUON_COEFFICIENT_C,
    RT_MUON_OPTION_COUNT
};

enum { RT_MUON_MOST_ITERATIONS = 99 };

#endif
