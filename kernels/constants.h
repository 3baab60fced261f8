/* The numbers that a formula needs besides its elements. They are worked out once per step, in
 * double; a kernel rounds them to the type that it computes in. */
#ifndef RT_CONSTANTS_H
#define RT_CONSTANTS_H

/* Those that the rules share. The last four are for a rule with a second moment, and else 0. */
#define RT_FOR_EACH_CONSTANT(X)                                                                    \
    X(gradient_scale)  /* the caller's scale times the clip; negative to maximize */               \
    X(coupled_decay)   /* the share of the value that joins the gradient */                        \
    X(decoupled_decay) /* the share of the value that joins the update */                          \
    X(average_keep)    /* average = keep * itself + gain * the new value */                        \
    X(average_gain)                                                                                \
    X(learning_rate)                                                                               \
    X(second_keep) /* second moment = keep * itself + gain * gradient squared */                   \
    X(second_gain)                                                                                 \
    X(root_correction) /* denominator = correction * the moment's square root + epsilon */         \
    X(epsilon)

enum { RT_OWN_CONSTANT_LIMIT = 6 };

#ifndef __METAL_VERSION__
#include <stdint.h>

typedef struct rt_constants {
#define RT_DECLARE(name) double name;
    RT_FOR_EACH_CONSTANT(RT_DECLARE)
#undef RT_DECLARE
    double own[RT_OWN_CONSTANT_LIMIT]; /* named by an enum in the formula */
    /* float32 kernels hold second moments times the square of this power of two, so that squares
     * which matter beside a tiny epsilon do not underflow. */
    double root_headroom;
    uint64_t random_key; /* for stochastic rounding: of the seed and the step count */
} rt_constants;
#endif

#endif
