/* The numbers that a formula needs besides its elements. The host works them out once per step, in
 * double; a kernel rounds them to the type that it computes in. */
#ifndef RT_CONSTANTS_H
#define RT_CONSTANTS_H

#define RT_FOR_EACH_CONSTANT(X)                                                                    \
    X(gradient_scale)  /* the caller's scale times the clip; negative to maximize */               \
    X(coupled_decay)   /* the share of the value that joins the gradient */                        \
    X(decoupled_decay) /* the share of the value that joins the update */                          \
    X(learning_rate)                                                                               \
    X(epsilon)                                                                                     \
    X(first_keep) /* first moment = keep * itself + gain * gradient */                             \
    X(first_gain)                                                                                  \
    X(first_correction) /* undoes its bias towards zero */                                         \
    X(second_keep)      /* second moment = keep * itself + gain * gradient squared */              \
    X(second_gain)                                                                                 \
    X(root_correction) /* undoes the bias of its root */                                           \
    X(least_variance)  /* the share of a second moment that centering must leave */                \
    X(momentum)                                                                                    \
    X(limit)

#ifndef __METAL_VERSION__
#include <stdint.h>

typedef struct rt_constants {
#define RT_DECLARE(name) double name;
    RT_FOR_EACH_CONSTANT(RT_DECLARE)
#undef RT_DECLARE
    /* float32 kernels hold second moments times the square of this power of two, so that squares
     * which matter beside a tiny epsilon do not underflow. */
    double root_headroom;
    uint64_t random_key; /* for stochastic rounding: of the seed and the step count */
} rt_constants;
#endif

#endif
