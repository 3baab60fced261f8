/* librift: optimizer steps that are all or nothing. This header is the reference manual.
 *
 * Errors.   A call that returns an rt_status other than RT_OK has changed nothing, and
 *           rt_last_error() says why. The library never prints, exits or aborts. A null pointer is
 *           an error unless its description gives it a meaning.
 * Structs.  Set `struct_size` to the size of the struct. Structs only ever grow at the end, so a
 *           program keeps working with later libraries. rt_array, rt_device and rt_override, which
 *           sit inside other structs and arrays, never change.
 * Floats.   The caller's rounding, trapping and flush-to-zero modes are neither relied on nor left
 *           changed.
 */
#ifndef RIFT_H
#define RIFT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef int32_t rt_status;
enum {
    RT_OK = 0,
    RT_ERROR_INVALID_ARGUMENT = 1,
    RT_ERROR_NONFINITE = 2, /* an input holds a NaN or an infinity */
    RT_ERROR_OVERFLOW = 3,  /* a result, the norm or a counter does not fit its type */
    RT_ERROR_OUT_OF_MEMORY = 4,
    RT_ERROR_BACKEND_UNAVAILABLE = 5,
    RT_ERROR_DEVICE = 6,    /* a launch or a copy failed */
    RT_ERROR_ELSEWHERE = 7, /* another participant in a phased step failed */
    RT_ERROR_PRODUCT = 8    /* one of the caller's rt_products failed */
};

/* A few static words for any status. */
const char *rt_status_string(rt_status status);

/* The message of this thread's latest failed call, valid until the thread calls librift again.
 * Elements are numbered from 0 in memory order. */
const char *rt_last_error(void);

/* ---- The library (any thread, at any time) --------------------------------------------------- */

enum { RT_ABI_VERSION = 1 };

/* The RT_ABI_VERSION that the library was built with. It changes only if old programs break. */
uint32_t rt_abi_version(void);

/* The release, such as "0.1.0". */
const char *rt_version(void);

typedef int32_t rt_backend;
enum { RT_BACKEND_CPU = 0, RT_BACKEND_CUDA = 1, RT_BACKEND_METAL = 2 };

/* Whether the backend was compiled in. */
rt_status rt_backend_is_built(rt_backend backend, int32_t *built);

/* Whether it can run here. If not, rt_last_error() gives the reason. */
rt_status rt_backend_is_available(rt_backend backend, int32_t *available);

/* The CPU kernels in use: "baseline", "avx2" or "avx512". The environment variable RIFT_ISA, read
 * once, forces one; naming one that this CPU lacks makes the CPU backend unavailable. */
rt_status rt_instruction_set(const char **name);

/* The most threads that a CPU call uses. 0, the default, follows OpenMP (OMP_NUM_THREADS), but
 * uses one thread for a while whenever busy cores have made more of them slower. Results never
 * depend on it. A forked child uses one thread. */
rt_status rt_set_thread_count(int32_t count);
rt_status rt_thread_count(int32_t *count);

/* Where the threads come from: "openmp" if the process or the system has a runtime, which is looked
 * up on first use; otherwise "pthreads", started for each call; on macOS, "libdispatch". */
rt_status rt_thread_source(const char **name);

/* What goes past one of these is refused. Within them, time and memory grow in step with the
 * numbers of parameters, groups and elements. An array has at most 2^48 elements. Pages have no
 * limit of their own, for nothing is kept per page. */
enum {
    RT_MOST_PARAMETERS = 16777216, /* in a list; also groups, and arrays in an rt_gradients */
    RT_MOST_NAME_BYTES = 4096,     /* of a parameter's name, without its NUL */
    RT_MOST_AXES = 64,             /* in a parameter's shape */
    RT_MOST_THREADS = 1024         /* for rt_set_thread_count; any number may call librift */
};

/* ---- Arrays and devices ---------------------------------------------------------------------- */

/* Values and gradients are of the four float types. The integers are for state and labels. */
typedef int32_t rt_dtype;
enum {
    RT_FLOAT32 = 0,
    RT_FLOAT64 = 1,
    RT_INT64 = 2,
    RT_BFLOAT16 = 3,
    RT_FLOAT16 = 4,
    RT_INT8 = 5,
    RT_UINT8 = 6,
    RT_INT16 = 7
};

/* `size` consecutive elements at their natural alignment. A value, its gradient and its state list
 * their elements in the same order. A gradient whose `data` is NULL is absent. */
typedef struct rt_array {
    void *data;
    uint64_t size;
    rt_dtype dtype;
} rt_array;

/* Where arrays live. All zeros is the CPU. */
typedef struct rt_device {
    rt_backend backend;
    int32_t index; /* the CUDA device ordinal, else 0; the thread's current device is left alone */
} rt_device;

/* Streams are `cudaStream_t`s, NULL being the legacy default stream; other backends ignore them.
 * This makes later work on `stream` wait for the work now queued on `other`, without blocking. */
rt_status rt_stream_wait(rt_device device, void *stream, void *other);

/* Copies between the host and `device`, in either direction, after the work now queued on `stream`,
 * and waits for the copy. */
rt_status rt_copy(rt_device device, void *stream, void *to, const void *from, uint64_t bytes);

/* An array on Metal is a part of a registered MTLBuffer, and its `data` is `*contents` plus its
 * offset in bytes. Registering retains the buffer, whose storage mode must be shared. Unregister it
 * as many times as it was registered, once no later call will use its arrays.
 *
 * Wait for your own command buffers before a call that uses their arrays. Every call waits for its
 * own, so the results are ready for the CPU and for any queue when it returns. */
rt_status rt_metal_register_buffer(void *buffer, void **contents);
rt_status rt_metal_unregister_buffer(void *buffer);

/* Asks the system for huge pages under fresh host memory, which is then several times faster to
 * write for the first time. It changes no contents, and does nothing where there are none. */
rt_status rt_advise_huge_pages(void *memory, uint64_t bytes);

/* ---- Parameters ------------------------------------------------------------------------------ */

typedef struct rt_parameter {
    uint64_t struct_size;
    const char *name;  /* not empty, unique; copied */
    rt_array value;    /* borrowed, and updated in place */
    rt_array gradient; /* borrowed, and zeroed by each step; any float type; may be absent */
    rt_device device;
    uint64_t group; /* below the options' group_count */
    /* If not NULL, called with `owner`, once, when the last list or optimizer that holds this
     * parameter is released. Not called if rt_parameter_list_add fails. */
    void (*release)(void *owner);
    void *owner;
    /* Not 0 if another participant in a phased step has the same gradient, and counts it. */
    int64_t is_replica;
    /* The value's shape, which only rules that work on rows, columns or matrices look at. With a
     * rank of 0 it is a vector. `strides` are in elements, and NULL for row-major order; they may
     * put the axes in any order, but leave no gaps. Both have `rank` entries, and are copied. */
    uint64_t rank;
    const uint64_t *shape, *strides;
} rt_parameter;

/* The parameters for an optimizer, in order. One thread at a time may use a list. It can be
 * released as soon as the optimizer is made. */
typedef struct rt_parameter_list rt_parameter_list;

rt_status rt_parameter_list_create(rt_parameter_list **list);
rt_status rt_parameter_list_add(rt_parameter_list *list, const rt_parameter *parameter);
rt_status rt_parameter_list_release(rt_parameter_list *list);

/* ---- Rules (any thread) ---------------------------------------------------------------------- */

/* A rule is a formula for the step, with its options and its slots: the arrays of state that it
 * keeps for each parameter. Rules are numbered from 0, and have names such as "AdamW". The calls
 * below describe them, so that a binding need restate nothing; docs/python.md has the same as a
 * table. All the text that they give is static. */
typedef int32_t rt_rule;
enum { RT_RULE_ADAM = 0, RT_RULE_ADAMW = 1, RT_RULE_SGD = 2, RT_RULE_RMSPROP = 3 };

rt_status rt_rule_count(int32_t *count);
rt_status rt_find_rule(const char *name, rt_rule *rule);

typedef struct rt_rule_info {
    uint64_t struct_size;
    const char *name;
    uint64_t option_count, slot_count;
    int32_t
        decouples_decay; /* weight_decay acts on the values alone, and never reaches the state */
    uint64_t running_count;
    int32_t has_modes;      /* see rt_adam_set_mode */
    int32_t needs_products; /* see rt_adam_set_products */
} rt_rule_info;

rt_status rt_describe_rule(rt_rule rule, rt_rule_info *info);

/* Every rule's options begin with learning_rate, learning_rate_scale, weight_decay, maximize,
 * maximum_gradient_norm and ema_decay. Its own follow. */
typedef struct rt_option_info {
    uint64_t struct_size;
    const char *name;
    double default_value;
    double least, most;       /* both allowed */
    const char *range;        /* the same in words, such as "in [0, 1)" */
    int32_t is_flag;          /* 0 or 1, and nothing between */
    int32_t is_for_optimizer; /* may be set for RT_ALL_GROUPS */
    int32_t is_for_groups;    /* may be set for one group */
} rt_option_info;

rt_status rt_describe_option(rt_rule rule, uint64_t index, rt_option_info *info);

typedef struct rt_slot_info {
    uint64_t struct_size;
    const char *name;
    const char *enabled_by;   /* the option that needs the slot unless it is 0; NULL for always */
    const char *starts_at;    /* the option that gives its initial value; NULL for zeros */
    int32_t is_second_moment; /* never negative */
    /* 0, or for a factor -1 or -2: it holds means along the last axis or the last but one, and so
     * has the parameter's shape and order of axes, with that length made 1. A parameter of two axes
     * or more keeps its rule's factors in place of the first slot; others keep no factors. */
    int64_t averaged_axis;
} rt_slot_info;

/* Every rule's last slot is "ema", the average of the values: see rt_adam_swap_in_average. */
rt_status rt_describe_slot(rt_rule rule, uint64_t index, rt_slot_info *info);

/* A running number is state with one float64 per parameter. Every rule's first is "ema_count", the
 * steps that the average has taken in. */
rt_status rt_describe_running_number(rt_rule rule, uint64_t index, const char **name);

/* How the slots are stored, all but "ema". Arithmetic is the same for all. The compact ones round
 * at random, from bits that depend only on the seed, the parameter's name, its step count and the
 * element. */
typedef int32_t rt_state_precision;
enum {
    RT_PRECISION_FLOAT32 = 0, /* float64 for a float64 parameter */
    RT_PRECISION_BFLOAT16 = 1,
    RT_PRECISION_INT8 = 2 /* a byte per element, and a 16-bit scale per block */
};

/* A field is one of the arrays that hold a parameter's state: a slot, the scales of an int8 slot,
 * or the remainder of a 16-bit value. Its key in the state is "<name>.<parameter's name>". */
typedef struct rt_field_info {
    uint64_t struct_size;
    const char *name;
    const char *slot;    /* the field is needed if this slot is; NULL for the remainder */
    uint64_t size;       /* ceil(the parameter's size / block_size) */
    uint64_t block_size; /* the parameter's elements per element of the field */
    rt_dtype dtype;
} rt_field_info;

/* The fields of all the rule's slots, for a vector of `size` elements of `value_type`. A factor has
 * the type of the slot that it stands for. */
rt_status rt_state_field_count(rt_rule rule, rt_dtype value_type, rt_state_precision precision,
                               uint64_t *count);
rt_status rt_describe_state_field(rt_rule rule, rt_dtype value_type, rt_state_precision precision,
                                  uint64_t size, uint64_t index, rt_field_info *info);

/* ---- Options --------------------------------------------------------------------------------- */

/* What a non-finite gradient or an overflowing result does. A non-finite value always fails. */
typedef int32_t rt_on_nonfinite;
enum {
    RT_ON_NONFINITE_RAISE = 0, /* the step fails */
    RT_ON_NONFINITE_SKIP = 1   /* the step reports `skipped` and only zeroes the bound gradients */
};

typedef int32_t rt_validation;
enum {
    RT_VALIDATION_FULL = 0,
    /* Values that are already non-finite are not looked for, unless coupled weight decay would
     * carry them into the state, or the rule measures the values, as Adafactor does. An infinite
     * one stays as it is. Saves reading the values twice. */
    RT_VALIDATION_GRADIENTS = 1,
    RT_VALIDATION_NONE = 2 /* one pass: no guarantee and no norm, so no skipping or clipping */
};

typedef int32_t rt_state_storage;
enum {
    RT_STATE_CONTIGUOUS = 0, /* one array per parameter and slot */
    RT_STATE_PAGED = 1,      /* whole pages in allocations of at most 8 MiB, or of one page */
    RT_STATE_BOUND = 2       /* the caller's own arrays: see rt_adam_bind_state */
};

/* Elements per block of int8 state. Its page_size must be a multiple of this. */
enum { RT_BLOCK_SIZE = 64 };

enum { RT_ALL_GROUPS = -1 };

/* Sets an option by name, for one group or, with (uint64_t)RT_ALL_GROUPS, for the optimizer. The
 * latter takes the place of the field in rt_adam_options, and is the way to give an option that has
 * no field. A group's rate is the optimizer's times its "learning_rate_scale", which starts at 1.
 */
typedef struct rt_override {
    uint64_t group;
    const char *option;
    double value;
} rt_override;

/* Start from one of the *_options_init calls. Numbers must be finite and flags 0 or 1. Fields of
 * other rules must stay 0. */
typedef struct rt_adam_options {
    uint64_t struct_size;
    rt_rule rule;
    rt_on_nonfinite on_nonfinite;
    rt_validation validation;
    rt_state_storage state_storage;
    uint64_t page_size;           /* elements per page, at least 1; 4096 */
    double maximum_gradient_norm; /* above 0, or INFINITY for no clipping */
    void *stream;
    uint64_t group_count;         /* 1 */
    const rt_override *overrides; /* may be NULL if there are none */
    uint64_t override_count;

    double learning_rate; /* every rule; at least 0 */
    double weight_decay;  /* every rule; at least 0 */
    double beta1, beta2;  /* rules that have them, such as Adam; in [0, 1) */
    double epsilon;       /* rules that have one; above 0 */
    double momentum;      /* SGD, RMSProp; at least 0 */
    double dampening;     /* SGD */
    double alpha;         /* RMSProp; in [0, 1) */
    int32_t maximize;     /* every rule */
    int32_t amsgrad;      /* Adam, AdamW */
    int32_t nesterov;     /* SGD; needs momentum and no dampening */
    int32_t centered;     /* RMSProp */

    /* Where the state lives: NULL for beside the parameters, or as for rt_spill_allocate. Spilled
     * state is one allocation, paged or not. A forked child cannot change it. */
    const char *state_spill;
    uint64_t seed;
    rt_state_precision state_precision;
    int32_t reserved; /* 0 */

    /* See rt_guard. In both, 0 stands for the default, and INFINITY turns it off. */
    double spike_factor;          /* above 1; 20 */
    double max_consecutive_skips; /* a whole number, at least 1; 50 */

    /* Not 0 to have a CUDA GPU decide each step by itself: see rt_adam_queue_step. It needs a rule
     * that works element by element, and RT_ON_NONFINITE_SKIP or RT_VALIDATION_NONE. */
    int64_t capturable;
} rt_adam_options;

/* Each of these selects a rule and fills in its defaults. Pass `sizeof *options`.
 *   Adam     learning_rate 1e-3, beta1 0.9, beta2 0.999, epsilon 1e-8, maximum_gradient_norm 1
 *   AdamW    the same, with a weight_decay of 0.01 that acts on the values, not the gradients
 *   SGD      learning_rate 1e-3, no clipping
 *   RMSProp  learning_rate 1e-2, alpha 0.99, epsilon 1e-8, no clipping
 * The first takes any rule's name, and rt_describe_option gives any rule's defaults. */
rt_status rt_rule_options_init(rt_adam_options *options, uint64_t struct_size, const char *name);
rt_status rt_adam_options_init(rt_adam_options *options, uint64_t struct_size);
rt_status rt_adamw_options_init(rt_adam_options *options, uint64_t struct_size);
rt_status rt_sgd_options_init(rt_adam_options *options, uint64_t struct_size);
rt_status rt_rmsprop_options_init(rt_adam_options *options, uint64_t struct_size);

/* ---- The optimizer --------------------------------------------------------------------------- */

/* An optimizer, whichever its rule. Threads may share one: its calls take turns. Only
 * rt_adam_release must not run beside another call.
 *
 * A forked child may go on with its copy, unless another thread was in one of its calls at the
 * fork. That copy may be half stepped: it refuses every call, and releasing it frees nothing. */
typedef struct rt_adam rt_adam;

/* Refuses an empty list, a repeated name, mixed devices, values or gradients that overlap, options
 * out of range, and gradients or (with RT_VALIDATION_FULL) values that are not finite. The state is
 * on the parameters' device, and starts at zero unless its slot has a `starts_at`. */
rt_status rt_adam_create(const rt_parameter_list *parameters, const rt_adam_options *options,
                         rt_adam **optimizer);

/* Waits for the optimizer's work on the device, then frees it. Its stream need no longer exist. */
rt_status rt_adam_release(rt_adam *optimizer);

typedef struct rt_step_stats {
    uint64_t struct_size;
    int64_t step;         /* successful steps so far */
    double gradient_norm; /* before clipping; not finite after a bad gradient or if not measured */
    double clip_scale;    /* exactly 1 unless the gradients were clipped, or were a spike */
    int32_t skipped;
    int32_t is_spike; /* the step was taken, scaled down by the guard */
} rt_step_stats;

/* Multiplies the bound gradients by `gradient_scale` (above 0), clips them by their global L2
 * norm, updates state and values, and zeroes the gradients. A parameter whose gradient is absent is
 * left alone.
 *
 * A step that fails leaves values, gradients, state and counters bit for bit as they were. The one
 * exception is a device that fails after writing began: the next call that waits for it returns
 * RT_ERROR_DEVICE, and so does every step until rt_adam_load_state succeeds.
 *
 * On CUDA the call waits once, for the norm, and returns with the update queued on the stream. With
 * `capturable`, `stats` may be NULL, on any device. On CUDA the call is then rt_adam_queue_step. */
rt_status rt_adam_step(rt_adam *optimizer, double gradient_scale, rt_step_stats *stats);

/* The same with one gradient per parameter that is only read; the bound ones are left alone. These
 * may overlap each other, but no value. */
rt_status rt_adam_step_with(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                            double gradient_scale, rt_step_stats *stats);

/* A gradient that is zero but for some rows, as that of an embedding table is. To pass one, here or
 * to the calls below, give the rt_array {&rows, the parameter's size, RT_SPARSE_ROWS}.
 *
 * Repeated rows are summed, and the step is the one that the dense gradient would give. Under SGD
 * and Adagrad with no momentum, weight_decay or ema_decay, the other rows are not even read, nor
 * checked, so the time follows `count`. Otherwise the optimizer makes the gradient dense. Either
 * way it keeps the memory for the next step. */
enum { RT_SPARSE_ROWS = 64 };

typedef struct rt_sparse_rows {
    uint64_t struct_size;
    const int64_t *indices; /* on the host, in any order */
    uint64_t count;
    uint64_t width;  /* row i is the parameter's elements from i * width on, in memory order */
    rt_array values; /* count * width floats, on the parameter's device; only read */
} rt_sparse_rows;

/* The stats of the latest step that was taken or skipped. */
rt_status rt_adam_last_step(rt_adam *optimizer, rt_step_stats *stats);

/* One step of several optimizers of this process, with one norm and one verdict: all are stepped,
 * or none is, unless a GPU fails or runs out of memory while they are written. Refuses optimizers
 * that share memory, or differ in maximum_gradient_norm, spike_factor, max_consecutive_skips,
 * on_nonfinite or validation. Guards that differ start afresh. `gradients` is NULL for the bound
 * ones, or holds those of each optimizer in turn, as for rt_adam_step_with. `stats->step` is the
 * first optimizer's. */
rt_status rt_adam_step_together(rt_adam *const *optimizers, uint64_t count,
                                const rt_array *gradients, uint64_t gradient_count,
                                double gradient_scale, rt_step_stats *stats);

/* Points every parameter at new memory. Sizes, and the values' types, stay as they were. Cheap
 * enough to call before each step. */
rt_status rt_adam_rebind(rt_adam *optimizer, const rt_array *values, const rt_array *gradients,
                         uint64_t count);

/* Zeroes the bound gradients. */
rt_status rt_adam_zero_gradients(rt_adam *optimizer);

/* Moves the optimizer to another stream, on which its work follows all that it queued before. */
rt_status rt_adam_set_stream(rt_adam *optimizer, void *stream);

/* Waits for the optimizer's work on the device, and fails if any of it was lost. */
rt_status rt_adam_synchronize(rt_adam *optimizer);

/* Reads or changes a rule's option between steps. RT_ALL_GROUPS is the optimizer's own value, which
 * groups follow unless they override it, and also has "maximum_gradient_norm", "spike_factor" and
 * "max_consecutive_skips". A change that needs a state slot that the optimizer was made without is
 * refused. */
rt_status rt_adam_get_option(rt_adam *optimizer, int64_t group, const char *option, double *value);
rt_status rt_adam_set_option(rt_adam *optimizer, int64_t group, const char *option, double value);

/* Replaces every option that rt_adam_set_option can change, the groups' overrides and the seed, all
 * at once, as a resumed run needs. The state is left alone, and `stream`, `state_spill` and
 * `capturable` are not read. The other fields must be what the optimizer was made with. */
rt_status rt_adam_replace_options(rt_adam *optimizer, const rt_adam_options *options);

rt_status rt_adam_backend(rt_adam *optimizer, rt_backend *backend);
rt_status rt_adam_parameter_count(rt_adam *optimizer, uint64_t *count);
rt_status rt_adam_step_count(rt_adam *optimizer, int64_t *count);
rt_status rt_adam_skipped_step_count(rt_adam *optimizer, int64_t *count);

/* The steps that each parameter has taken. `count` is the number of parameters. */
rt_status rt_adam_step_counts(rt_adam *optimizer, int64_t *counts, uint64_t count);

/* For a resumed run: this count is not among the state's entries. */
rt_status rt_adam_set_skipped_step_count(rt_adam *optimizer, int64_t count);

/* Steps that could not be proved safe and took the slower path in double. Ordinary training has
 * none. */
rt_status rt_adam_slow_step_count(rt_adam *optimizer, int64_t *count);

/* beta1 and beta2 to the power of the step count, for a rule that has them. */
rt_status rt_adam_beta_powers(rt_adam *optimizer, double *beta1_power, double *beta2_power);

/* ---- Evaluating at another point than the one that is trained -------------------------------- */

/* With an "ema_decay" above 0, any rule keeps an average of each parameter's values, in float32
 * (float64 for such a parameter). It starts as the values after the first step, and each later step
 * makes it ema_decay * average + (1 - ema_decay) * values. A 16-bit value counts with its
 * remainder. A step with an ema_decay of 0 discards the average, which starts afresh when there is
 * one again.
 *
 * The first call writes the average over the values, having copied them to host memory, or to
 * state_spill. A parameter that has no average yet is left alone. The second call puts the values
 * back bit for bit, and does nothing if they are back already. In between, the optimizer refuses to
 * step, to change its mode, and to read, load or bind its state. Releasing it then leaves the
 * average in the values. */
rt_status rt_adam_swap_in_average(rt_adam *optimizer);
rt_status rt_adam_swap_out_average(rt_adam *optimizer);

typedef int32_t rt_mode;
enum { RT_MODE_TRAIN = 0, RT_MODE_EVAL = 1 };

/* A rule that `has_modes`, such as AdamWScheduleFree, takes its gradients at one point and gives
 * its best model at another. Changing the mode moves the values between them, with one rounding
 * each way. A step in RT_MODE_EVAL is refused. An optimizer starts in RT_MODE_TRAIN, and one whose
 * rule has no modes stays in it. The mode is a part of the state, so save the values in the same
 * one. */
rt_status rt_adam_set_mode(rt_adam *optimizer, rt_mode mode);
rt_status rt_adam_mode(rt_adam *optimizer, rt_mode *mode);

/* ---- Spikes and skipped steps ---------------------------------------------------------------- */

/* With no maximum_gradient_norm, and unless validation is RT_VALIDATION_NONE, a guard keeps one
 * huge gradient from ruining the state. After each step taken with a norm G above 0, its reference
 * R becomes max(0.999 R, G). Once it has seen 20 such norms, a step with G > spike_factor * R is a
 * spike: its gradients are scaled by R / G, and R doubles, to G at most, so that a lasting change
 * of scale is soon followed. Other steps are exactly what they are without the guard. The reference
 * starts afresh when a parameter gets its first gradient, and in rt_adam_load_state.
 *
 * With RT_ON_NONFINITE_SKIP, up to max_consecutive_skips steps in a row are skipped. The next bad
 * one fails with RT_ERROR_NONFINITE.
 *
 * This is not among the state's entries. To resume exactly, save it too, and set it after loading
 * them. A step that fails changes none of it. */
typedef struct rt_guard {
    uint64_t struct_size;
    double reference;          /* R: finite and above 0, or 0 while measured_steps is */
    int64_t measured_steps;    /* steps with a norm above 0 since R started afresh */
    int64_t spike_count;       /* spikes so far */
    int64_t consecutive_skips; /* steps skipped since one was last taken */
} rt_guard;

rt_status rt_adam_get_guard(rt_adam *optimizer, rt_guard *guard);
rt_status rt_adam_set_guard(rt_adam *optimizer, const rt_guard *guard);

/* The L2 norm of each parameter's gradient, times gradient_scale and before clipping, as the latest
 * step or rt_adam_measure found it, whether that step was taken, was skipped or failed. It is 0 for
 * an absent gradient and before the first step, not finite for a bad gradient, and NaN with
 * RT_VALIDATION_NONE. Replicas have theirs too. `count` is the number of parameters. */
rt_status rt_adam_gradient_norms(rt_adam *optimizer, double *norms, uint64_t count);

/* Says how many of these norms are not finite, and where the good ones end and the bad ones begin.
 * List them in the order of the forward pass: a NaN spreads from where it is born to all earlier
 * parameters. The text is valid until the thread calls librift again. */
rt_status rt_explain_gradient_norms(const char *const *names, const double *norms, uint64_t count,
                                    const char **text);

/* Why the latest skipped step was skipped, or "" if none was: the message that it would have failed
 * with, without the search for a bad element. Valid until the thread calls librift again. */
rt_status rt_adam_explain_skip(rt_adam *optimizer, const char **text);

/* ---- Optimizer state ------------------------------------------------------------------------- */

rt_status rt_adam_state_storage(rt_adam *optimizer, rt_state_storage *storage);
rt_status rt_adam_state_page_size(rt_adam *optimizer, uint64_t *elements);

/* The sum of ceil(size / page_size) over the parameters; 0 for contiguous state. */
rt_status rt_adam_state_page_count(rt_adam *optimizer, uint64_t *count);

/* The bytes of all slots of all parameters, without padding. */
rt_status rt_adam_state_payload_bytes(rt_adam *optimizer, uint64_t *bytes);

/* State is exchanged as named host arrays, the same for every backend and storage kind:
 *   "step"                 one RT_INT64
 *   "step.<name>"          one RT_INT64, only for a parameter that has missed steps
 *   "mode"                 one RT_INT64, only for a rule that has modes
 *   "<running>.<name>"     one RT_FLOAT64 for each running number; "ema_count" only with an "ema"
 *   "<slot>.<name>"        as many elements as the parameter <name>
 *   "<slot>_scale.<name>"  with RT_PRECISION_INT8: one RT_INT16 per block, the last maybe partial
 *   "remainder.<name>"     for a 16-bit value, what its rounding left out: an RT_INT16 per element,
 *                          or with RT_PRECISION_INT8 an RT_INT8
 * A slot is RT_FLOAT32 (RT_FLOAT64 for such a parameter), RT_BFLOAT16, or RT_INT8 (RT_UINT8 for a
 * second moment), as the precision says. Only the slots that the options need exist, out of those
 * that rt_describe_slot lists. For example:
 *   Adam, AdamW      exp_avg, exp_avg_sq, max_exp_avg_sq
 *   SGD              momentum_buffer
 *   RMSProp          square_avg, momentum_buffer, grad_avg */
typedef struct rt_state_entry {
    uint64_t struct_size;
    const char *key; /* valid until the next step, load or release */
    /* The size and type. If the entry is one array in host memory, as what the optimizer has
     * spilled always is, `data` points at it, to be read only and for as long as `key`; otherwise
     * `data` is NULL. */
    rt_array array;
} rt_state_entry;

rt_status rt_adam_state_entry_count(rt_adam *optimizer, uint64_t *count);
rt_status rt_adam_state_entry(rt_adam *optimizer, uint64_t index, rt_state_entry *entry);

/* Copies one entry into host memory of its size and type. */
rt_status rt_adam_read_state(rt_adam *optimizer, const char *key, const rt_array *destination);

/* Copies all the running numbers, one parameter's after another's. `count` is the number of
 * parameters times the rule's running_count. */
rt_status rt_adam_running_numbers(rt_adam *optimizer, double *numbers, uint64_t count);

/* Replaces the whole state from host arrays, in any order and of any precision, which is converted.
 * A missing remainder is zeros, and one for a wider parameter is dropped. A missing "ema" starts at
 * the next step; one that is given is not checked, since it follows the values wherever they go.
 * Refuses other missing, repeated or unknown keys, wrong sizes, numbers that are not finite in the
 * slot's type, and negative counts or second moments. */
rt_status rt_adam_load_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                             uint64_t count);

/* Gives the RT_FLOAT32 numbers of an int8 slot, all on the host. Loading them restores it exactly.
 */
rt_status rt_decode_state(const rt_array *slot, const rt_array *scales, const rt_array *numbers);

/* Copies the values as training follows them: a 16-bit one with its remainder added, which float32
 * holds exactly. While the average is swapped in, it gives that, not rounded to 16 bits. `full` has
 * an RT_FLOAT32 or RT_FLOAT64 array for each parameter, on their device; an absent one is passed
 * over. On CUDA the call returns with the copies queued on the stream. */
rt_status rt_adam_full_values(rt_adam *optimizer, const rt_array *full, uint64_t count);

/* The same without an optimizer, for one 16-bit value and its remainder, which may be spilled. */
rt_status rt_join_remainder(rt_device device, void *stream, const rt_array *value,
                            const rt_array *remainder, const rt_array *full);

/* Zeroed host memory that `device` can step in. For the CPU, `place` is a directory, where a file
 * is reserved in full and mapped; it has no name, so it is gone when the process is. For a GPU,
 * `place` is "host", for pinned memory. Such memory may be bound if state_spill is set. */
rt_status rt_spill_allocate(rt_device device, const char *place, uint64_t bytes, void **memory);
rt_status rt_spill_release(rt_device device, void *memory, uint64_t bytes);

/* Lends arrays on the parameters' device to an optimizer with RT_STATE_BOUND, which has no state of
 * its own. Keys that are not given stay as they were. A slot may be bound late, or taken back with
 * a NULL `data`: only a step that needs it is refused. Step counts, the mode and running numbers
 * are on the host, and copied. Fresh state is all zeros. A slot with a `starts_at` is filled in by
 * this call, if it is all zeros and its parameter has taken no step; and likewise when that option
 * is set.
 *
 * The arrays are checked as by rt_adam_load_state, and for overlap. Bind one again after writing to
 * it. So that such an optimizer can be made in mid-run, rt_adam_create leaves it to the step to
 * find values and gradients that are not finite, and options may come to need any slot. As in a
 * framework's own optimizer, its learning_rate_scale may be negative, and on the CPU its values
 * need not be aligned. */
rt_status rt_adam_bind_state(rt_adam *optimizer, const char *const *keys, const rt_array *arrays,
                             uint64_t count);

/* ---- One step over several optimizers, devices or ranks -------------------------------------- */

/* The participants share one norm and one verdict through a tally, which they add up by any means:
 *
 *     rt_tally tally = {.struct_size = sizeof tally};
 *     rt_adam_measure(optimizer, NULL, 0, 1.0, &tally);
 *     sum_over_ranks(tally.survey, RT_SURVEY_LENGTH);
 *     if (tally.survey[RT_TALLY_UNPROVED] > 0) {          // never in ordinary training
 *         rt_adam_agree(optimizer, &tally);
 *         sum_over_ranks(tally.verdict, RT_VERDICT_LENGTH);
 *     }
 *     status = rt_adam_apply(optimizer, &tally, &stats);
 *
 * Optimizers in one process take each phase in turn with the same tally. A phase that fails says so
 * in the tally, so carry on to the end: rt_adam_apply then fails everywhere, and nothing is
 * written. A participant that cannot even begin adds 1 to survey[RT_TALLY_FAILED] itself. Once they
 * have agreed, only a failure of memory or device in rt_adam_apply can leave one of them behind.
 *
 * Give all the same maximum_gradient_norm, spike_factor, max_consecutive_skips, on_nonfinite and
 * validation. Their guards stay equal if they begin so, and all start afresh when one does. Any
 * other change to an optimizer abandons its step, and arrays must not change between the phases. */
enum {
    RT_TALLY_FAILED = 0,    /* participants that cannot step */
    RT_TALLY_NONFINITE = 1, /* participants with a bad gradient, or a result that overflows */
    RT_VERDICT_LENGTH = 2,
    RT_TALLY_UNPROVED = 2, /* participants whose step is not known to be safe without the norm */
    RT_TALLY_SQUARES = 3,  /* the sum of squares, in three ranges of magnitude */
    RT_SURVEY_LENGTH = 6
};

typedef struct rt_tally {
    uint64_t struct_size;
    double survey[RT_SURVEY_LENGTH];
    double verdict[RT_VERDICT_LENGTH];
} rt_tally;

/* Begins a step and adds to `survey`. `gradients` are as for rt_adam_step_with, or NULL for the
 * bound ones. */
rt_status rt_adam_measure(rt_adam *optimizer, const rt_array *gradients, uint64_t count,
                          double gradient_scale, rt_tally *tally);

/* Tries the step under the shared norm, writing nothing, and adds to `verdict`. */
rt_status rt_adam_agree(rt_adam *optimizer, rt_tally *tally);

/* Writes, skips or fails, as every participant does. */
rt_status rt_adam_apply(rt_adam *optimizer, const rt_tally *tally, rt_step_stats *stats);

/* ---- Muon, and the caller's matrix products -------------------------------------------------- */

/* Muon moves each matrix along its orthogonalised momentum; docs/muon.md has the equations. Its
 * parameters need a shape of two axes or more. The first axis is the rows, or with the option
 * "outputs_last" the last, and the others are the columns. With "stacked", only the last two axes
 * are a matrix, and the others count the matrices. Metal does not run it.
 *
 * librift links no BLAS, so a step calls you for its products. Until they are all done it writes
 * only scratch memory: a direction of 2 bytes per element (8 for float64), and a workspace. */

/* Row-major matrices. Element (row, column) of matrix i is data[i * stride + row * leading +
 * column], with `row` and `column` exchanged if `is_transposed`. */
typedef struct rt_matrices {
    void *data;
    uint64_t leading, stride;
    int64_t is_transposed;
} rt_matrices;

/* c = a b, for each of `count` matrices. a is rows x inner, and b is inner x columns. c is never
 * transposed and overlaps neither. What it holds beforehand must not be read. */
typedef struct rt_product {
    uint64_t struct_size;
    uint64_t count, rows, columns, inner; /* none is 0 */
    rt_matrices a, b, c;
    void *stream; /* on CUDA, queue the product here and return */
    rt_dtype dtype;
    int32_t reserved;
} rt_product;

/* The functions run on the thread that steps, in the default floating-point mode, and return 0 or
 * else make the step fail with RT_ERROR_PRODUCT. They may read from the optimizer, which is as it
 * was before the step. A call of theirs that would change it is refused. */
typedef struct rt_products {
    uint64_t struct_size;
    void *context;
    int32_t (*multiply)(void *context, const rt_product *product);
    /* The float types that you multiply fast, each as 1 << its rt_dtype. librift takes the first of
     * float16, bfloat16, float32 and float64, but for float64 parameters the most exact. */
    uint64_t types;
    /* Optional. Gives the workspace, in which all the products' matrices lie: memory on the device,
     * aligned as by malloc. It is asked for in every step, and is yours again when that returns. */
    int32_t (*reserve)(void *context, uint64_t bytes, void **memory);
    /* Equal matrices are batched while the workspace stays within this, though one matrix may need
     * more. 0 is 8 MiB on the CPU and 256 MiB on CUDA. */
    uint64_t batch_bytes;
    /* A symmetric product is asked for in panels of at least this many columns, each from its
     * diagonal down, if it has room for three. 0 is 128 on the CPU and 1024 on CUDA. */
    uint64_t least_panel;
} rt_products;

/* Copies `products`. Every kind of step then works with Muon. On CUDA it waits twice: for the norm,
 * and to see that the directions are finite. In a phased step Muon always needs rt_adam_agree,
 * which is where the products are taken. */
rt_status rt_adam_set_products(rt_adam *optimizer, const rt_products *products);

/* Ranks that hold shards of a matrix, or that share out the work, find the directions themselves:
 *
 *     rt_adam_measure(...), and sum the survey
 *     rt_adam_look_ahead(optimizer, &tally, directions, count, &is_wanted);
 *     if (is_wanted) {
 *         send each matrix's parts to one rank
 *         rt_adam_orthogonalize(optimizer, wholes, whole_count);
 *         send the parts back into `directions`
 *     }
 *     rt_adam_agree(...), sum the verdict, and rt_adam_apply(...)
 *
 * This call writes the momentum that is to be orthogonalised, and no state. `directions` has an
 * array for each parameter, which may be absent if its gradient is. It lists the elements as the
 * value does, in RT_BFLOAT16, or RT_FLOAT64 for such a value. rt_adam_agree checks what the arrays
 * hold by then, and rt_adam_apply moves along that. `is_wanted` follows from the survey alone: it
 * is 0 if the step is already lost. A failure here is added to the verdict. After one of your own,
 * add 1 to verdict[RT_TALLY_FAILED]. */
rt_status rt_adam_look_ahead(rt_adam *optimizer, rt_tally *tally, const rt_array *directions,
                             uint64_t count, int32_t *is_wanted);

/* The fields are as in rt_parameter. Like rt_array, this struct never changes. */
typedef struct rt_direction {
    rt_array array; /* RT_BFLOAT16 or RT_FLOAT64 */
    uint64_t group, rank;
    const uint64_t *shape, *strides;
} rt_direction;

/* Orthogonalises whole matrices in place, and multiplies each by the learning rate's adjustment for
 * its shape. The optimizer lends its device, stream, products and options, and is left as it was.
 * The call does not wait. If a product fails, the arrays may be partly written. */
rt_status rt_adam_orthogonalize(rt_adam *optimizer, const rt_direction *directions, uint64_t count);

/* ---- Steps that never wait, and CUDA graphs -------------------------------------------------- */

/* A queued step is decided by the GPU, which then keeps the counts, the guard and the stats. The
 * call neither waits nor allocates, so a CUDA graph can capture it. Its results are bit for bit
 * those of a step that waits. An optimizer that is not `capturable` allocates, and waits, in its
 * first such call.
 *
 * A step that fails on the GPU changes nothing there, as ever, but its call has long returned
 * RT_OK. The error comes from rt_adam_poll, rt_adam_last_step, or a later whole step, which is then
 * not queued. A step in phases never brings it. Several failures in a row may give one error.
 *
 * Setting options, rebinding, zeroing gradients, and reading settings do not wait either. Any other
 * call first waits for the queued steps, and is refused during a capture.
 *
 * A graph keeps `gradient_scale`, and the addresses of the numbers below and of the gradients,
 * passed or bound. It follows the optimizer's options, values and state as they are rebound or
 * changed. Before changing them, give rt_adam_set_stream the stream on which the graph is launched.
 * Replay no graph after rt_adam_release. */
typedef int32_t rt_queue_phase;
enum { RT_QUEUE_WHOLE = 0, RT_QUEUE_MEASURE = 1, RT_QUEUE_AGREE = 2, RT_QUEUE_APPLY = 3 };

typedef struct rt_queued_step {
    uint64_t struct_size;
    const rt_array *gradients; /* as for rt_adam_step_with, or NULL for the bound ones */
    uint64_t count;
    double gradient_scale;

    /* Each of these is absent, or one number of a float type on the GPU, read as the step runs. */
    rt_array learning_rate;               /* takes the option's place */
    const rt_array *learning_rate_scales; /* NULL, or one for each group; likewise */
    rt_array loss_scale;                  /* divides gradient_scale, unless it is 0 */
    /* Unless this is 0 the step is left out, as a loss scaler's overflow asks. That is no skip, and
     * leaves the stats alone. But a step fails if it is vetoed at a loss scale of at most 1, after
     * max_consecutive_skips vetoes in a row. */
    rt_array veto;

    /* Participants share one norm and one verdict in three calls, of which only the first reads the
     * fields above. `tally` is RT_SURVEY_LENGTH + RT_VERDICT_LENGTH zeros on the GPU. After
     * RT_QUEUE_MEASURE, sum the first RT_SURVEY_LENGTH of them over the participants, in the order
     * of the stream. After RT_QUEUE_AGREE, sum the rest. A participant whose first call fails adds
     * 1 to tally[RT_TALLY_FAILED] itself, and still takes part in both sums. */
    double *tally; /* NULL for RT_QUEUE_WHOLE */
    rt_queue_phase phase;
} rt_queued_step;

rt_status rt_adam_queue_step(rt_adam *optimizer, const rt_queued_step *step);

/* Says that the caller may write to bound state before the next step, or has since the last. Unlike
 * binding it again, this does not wait and checks nothing: a bad number makes that step a bad one.
 */
rt_status rt_adam_note_state_written(rt_adam *optimizer);

/* What is known of skips and spikes without waiting. A GPU's latest steps may be missing from it.
 * The pointers are valid until the optimizer's next call. */
typedef struct rt_step_news {
    uint64_t struct_size;
    int64_t skipped_step_count, spike_count;
    const char *skip_text; /* as rt_adam_explain_skip gives it */
    /* The rest is NULL or 0 unless a GPU decides the steps. */
    const double *skip_norms, *spike_norms; /* rt_adam_gradient_norms at the latest of each */
    int64_t spike_step;
    double spike_gradient_norm, spike_clip_scale;
} rt_step_news;

rt_status rt_adam_poll(rt_adam *optimizer, rt_step_news *news);

/* ---- Gradients without an optimizer (any thread) --------------------------------------------- */

typedef struct rt_gradients {
    uint64_t struct_size;
    const rt_array *arrays;   /* absent ones are passed over */
    const char *const *names; /* for messages; NULL numbers the arrays instead */
    uint64_t count;
    rt_device device;
    void *stream;
} rt_gradients;

/* The L2 norm over all the arrays; not finite if one of their elements is not. */
rt_status rt_global_gradient_norm(const rt_gradients *gradients, double *norm);

/* Scales the arrays so that their norm is at most `maximum`, and gives the norm they had. Both
 * clipping calls refuse arrays that overlap or are not finite. */
rt_status rt_clip_gradient_norm(const rt_gradients *gradients, double maximum, double *norm);

/* Clamps every element to [-limit, limit]. */
rt_status rt_clip_gradient_value(const rt_gradients *gradients, double limit);

/* Folds one micro-batch into a running weighted mean, and adds `weight` (at least 0) to
 * `*total_weight`. While that is 0 the means are overwritten, not read: set it to 0 to start
 * afresh. `gradients` has one array per mean; an absent one counts as zeros. */
rt_status rt_accumulate_gradients(const rt_gradients *means, const rt_array *gradients,
                                  double weight, double *total_weight);

/* ---- Losses (any thread) --------------------------------------------------------------------- */

/* A loss gives its value and its gradient in one call. Each has a term per row or per element.
 * Metal has none. */
typedef int32_t rt_reduction;
enum {
    RT_REDUCTION_MEAN = 0, /* summed in double; the mean of nothing is 0 */
    RT_REDUCTION_SUM = 1,
    RT_REDUCTION_NONE = 2
};

/* What all losses share. Their inputs hold rows * columns elements, row after row. Class indices
 * aside, the arrays are all float64, or any mixture of float32, bfloat16 and float16, for which the
 * arithmetic is float32 and only what is stored is rounded. Targets are constants. A NaN in an
 * input is no error, and gives NaN where it counts. Subnormal numbers, other than float16's, may be
 * read or written as zero. */
typedef struct rt_loss {
    uint64_t struct_size;
    rt_device device;
    void *stream;
    uint64_t rows, columns;
    rt_reduction reduction;
    double upstream; /* multiplies the gradients */
    /* Receive the gradient of each trained input, unless all are absent. One may be exactly an
     * input, which it then replaces; any other overlap with what is written is refused. */
    rt_array gradients[2];
    /* One element per term, for RT_REDUCTION_NONE only. Either may be absent. */
    rt_array values;    /* receives the terms */
    rt_array upstreams; /* multiplies each term's gradients */
    /* Absent, or one float32 or float64 on the device, which receives what `value` does. */
    rt_array total;
    /* Nonzero for a call that does not wait for the device, and that a CUDA graph can capture.
     * `value` must then be NULL, and labels are not checked: a class out of range, or a `similar`
     * that is not 0 or 1, gives NaN in its term, in its row's gradients and in the total. */
    int32_t never_waits;
    /* Required with `never_waits` on CUDA: RT_LOSS_SCRATCH_SIZE float64s on the device, which the
     * call overwrites. Calls that may run at the same time, in graphs or not, each need their own.
     */
    rt_array scratch;
    /* Absent, or one float64 on the device. It divides the value and the gradients, in place of the
     * number that the reduction would, and leaves the terms alone. 0 makes them 0. */
    rt_array divisor;
    /* 0, or for a loss with a term per row, the elements from the start of one row to the next in
     * its inputs and gradients. Those then hold rows * row_stride, and the gaps are not touched. */
    uint64_t row_stride;
} rt_loss;

enum { RT_LOSS_SCRATCH_SIZE = 16384 };

/* Sets the CPU, one column, the mean, an upstream of 1 and no arrays. Pass `sizeof *loss`. */
rt_status rt_loss_init(rt_loss *loss, uint64_t struct_size);

/* `value` receives the mean or the sum, for which a call on CUDA waits. With RT_REDUCTION_NONE it
 * receives the sum. It may be NULL then, or if there is a `total`. Class indices and `similar` are
 * checked before anything is written, which is one more wait, unless `never_waits` is set. A device
 * that fails may leave the outputs partly written. */

/* Per row, -sum(weight * target * log(softmax(logits))), with `label_smoothing` (in [0, 1]) of the
 * target spread evenly over the classes. `targets` is either a probability per element or an
 * RT_INT64 class per row. Rows of class `ignore_index` give 0 and a zero gradient, and the mean
 * over classes divides by the weight of the other rows. `class_weights` is one per column, or
 * NULL. With probabilities no row can be ignored, and `ignore_index` must be negative. */
rt_status rt_loss_cross_entropy(const rt_loss *loss, const rt_array *logits,
                                const rt_array *targets, const rt_array *class_weights,
                                int64_t ignore_index, double label_smoothing, double *value);

/* All of cross-entropy's options. The softmax is taken of the adjusted logits,
 * softcap * tanh(logits / softcap) / temperature. */
typedef struct rt_cross_entropy_options {
    uint64_t struct_size;
    int64_t ignore_index;
    double label_smoothing;
    double softcap; /* 0 for no cap */
    double temperature;
    double z_loss; /* each row that is not ignored gains z_loss * logsumexp(adjusted logits)^2 */
    /* One element per row, for RT_REDUCTION_NONE only. Either may be absent. */
    rt_array entropies;         /* receives the softmax's entropy, or 0 for an ignored row */
    rt_array entropy_upstreams; /* like `upstreams`, for the entropies; absent for zeros */
} rt_cross_entropy_options;

/* Sets an ignore_index of -100, a temperature of 1, and the rest to 0. Pass `sizeof *options`. */
rt_status rt_cross_entropy_options_init(rt_cross_entropy_options *options, uint64_t struct_size);

rt_status rt_loss_cross_entropy_with(const rt_loss *loss, const rt_array *logits,
                                     const rt_array *targets, const rt_array *class_weights,
                                     const rt_cross_entropy_options *options, double *value);

/* What the mean over these classes divides by, as a loss's value. Rows that are taken a chunk at a
 * time get their share of the whole mean with this as each chunk's `divisor`. With `never_waits`, a
 * class out of range makes it NaN. */
rt_status rt_cross_entropy_divisor(const rt_loss *loss, const rt_array *targets,
                                   const rt_array *class_weights, int64_t ignore_index,
                                   double *value);

/* Per element, -w * target * log(sigmoid(logit)) - (1 - target) * log(sigmoid(-logit)). w is
 * `positive_weight` times `positive_weights`, which repeats along the elements or is NULL. */
rt_status rt_loss_binary_cross_entropy(const rt_loss *loss, const rt_array *logits,
                                       const rt_array *targets, const rt_array *positive_weights,
                                       double positive_weight, double *value);

/* Per element, of r = prediction - target: r^2; |r|; and r^2 / 2, linear from |r| = delta on. */
rt_status rt_loss_mse(const rt_loss *loss, const rt_array *predictions, const rt_array *targets,
                      double *value);
rt_status rt_loss_mae(const rt_loss *loss, const rt_array *predictions, const rt_array *targets,
                      double *value);
rt_status rt_loss_huber(const rt_loss *loss, const rt_array *predictions, const rt_array *targets,
                        double delta, double *value);

/* Per row, of d = sqrt(|a - b|^2 + 1e-12): d^2 / 2 where `similar` is 1, and
 * max(0, margin - d)^2 / 2 where it is 0. Two gradients. */
rt_status rt_loss_contrastive(const rt_loss *loss, const rt_array *a, const rt_array *b,
                              const rt_array *similar, double margin, double *value);

/* Per row of a square matrix, the cross-entropy of similarities / temperature against the diagonal.
 * The matrix is the caller's product of queries and keys from rt_normalize_rows. */
rt_status rt_loss_info_nce(const rt_loss *loss, const rt_array *similarities, double temperature,
                           double *value);

/* Per row, sum(mean^2 + exp(log_variance) - 1 - log_variance) / 2. Two gradients. */
rt_status rt_loss_gaussian_kl(const rt_loss *loss, const rt_array *mean,
                              const rt_array *log_variance, double *value);

/* The rest have no value and no reduction, and do not wait. A result may be one of the inputs. */

/* Multiplies a gradient in place by `factor`, which is one number on the device. Zeros stay zero
 * whatever it is. On CUDA a factor of 1 costs no pass over the gradient. */
rt_status rt_rescale_gradient(const rt_loss *loss, const rt_array *gradient,
                              const rt_array *factor);

/* sample = mean + exp(log_variance / 2) * noise, and the gradients of mean and log_variance. */
rt_status rt_reparameterize(const rt_loss *loss, const rt_array *mean, const rt_array *log_variance,
                            const rt_array *noise, const rt_array *sample);
rt_status rt_reparameterize_backward(const rt_loss *loss, const rt_array *log_variance,
                                     const rt_array *noise, const rt_array *sample_gradient);

/* unit = row / sqrt(|row|^2 + 1e-12), and the gradient of the rows. A CUDA graph can capture these
 * only with `never_waits`. */
rt_status rt_normalize_rows(const rt_loss *loss, const rt_array *rows, const rt_array *units);
rt_status rt_normalize_rows_backward(const rt_loss *loss, const rt_array *rows,
                                     const rt_array *unit_gradient);

/* ---- Learning-rate schedules (any thread) ---------------------------------------------------- */

/* Each gives the rate for a zero-based `step`, which may lie past the schedule's end. Phases may be
 * empty. Counts must be at least 0, and rates finite and at least 0. */

/* peak * step / warmup_steps, then `peak`. */
rt_status rt_schedule_linear_warmup(int64_t step, double peak, int64_t warmup_steps, double *rate);

/* The same warm-up, then half a cosine that reaches `final` at `total_steps` and stays there. */
rt_status rt_schedule_warmup_cosine(int64_t step, double peak, int64_t warmup_steps,
                                    int64_t total_steps, double final, double *rate);

/* The same warm-up, then `peak`, then a line over the last `decay_steps` that reaches `final` at
 * `total_steps` and stays there. The warm-up and the decay must fit in the total. */
rt_status rt_schedule_warmup_stable_decay(int64_t step, double peak, int64_t warmup_steps,
                                          int64_t decay_steps, int64_t total_steps, double final,
                                          double *rate);

/* Half a cosine from peak / initial_divisor up to `peak`, over `warmup_fraction` of the steps, then
 * another down to peak / initial_divisor / final_divisor, reached at total_steps - 1. The divisors
 * must be at least 1. With 0.3, 25 and 1e4 this is the default of torch's OneCycleLR. */
rt_status rt_schedule_one_cycle(int64_t step, double peak, int64_t total_steps,
                                double warmup_fraction, double initial_divisor,
                                double final_divisor, double *rate);

/* initial * factor^floor(step / every), for `every` at least 1 and `factor` in [0, 1]. */
rt_status rt_schedule_step_decay(int64_t step, double initial, int64_t every, double factor,
                                 double *rate);

/* The same without the floor. */
rt_status rt_schedule_exponential_decay(int64_t step, double initial, int64_t every, double factor,
                                        double *rate);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif
#endif
