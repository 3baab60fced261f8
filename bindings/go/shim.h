/* librift keeps its error message per thread, and a goroutine may change threads between two cgo
 * calls. So each rt_NAME has a go_NAME here, which returns the message with the status. */
#ifndef RIFT_GO_SHIM_H
#define RIFT_GO_SHIM_H

#include <rift.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(RT_ABI_VERSION == 1, "this package was written for version 1 of librift's ABI");

typedef struct go_outcome {
    rt_status status;
    char *message; /* the caller frees it; NULL on success, or if memory has run out */
} go_outcome;

#define SHIM(name, arguments, ...)                                                                 \
    static inline go_outcome go_##name(__VA_ARGS__) {                                              \
        const rt_status status = rt_##name arguments;                                              \
        return (go_outcome){status, status == RT_OK ? NULL : strdup(rt_last_error())};             \
    }

/* For a call that gives a `text`, which is kept per thread too. On success that is the message. */
#define TEXT_SHIM(name, arguments, ...)                                                            \
    static inline go_outcome go_##name(__VA_ARGS__) {                                              \
        const char *text = NULL;                                                                   \
        const rt_status status = rt_##name arguments;                                              \
        return (go_outcome){status, strdup(status == RT_OK ? text : rt_last_error())};             \
    }

static inline int32_t go_thread_count(void) {
    int32_t count = 1;
    (void)rt_thread_count(&count); /* which fails only for a null pointer */
    return count;
}

typedef const rt_array *go_arrays;
typedef const rt_gradients *go_gradients;
typedef const rt_loss *go_loss;

SHIM(instruction_set, (name), const char **name)
SHIM(set_thread_count, (count), int32_t count)

SHIM(parameter_list_create, (list), rt_parameter_list **list)
SHIM(parameter_list_add, (list, added), rt_parameter_list *list, const rt_parameter *added)

SHIM(rule_options_init, (options, sizeof *options, name), rt_adam_options *options,
     const char *name)
SHIM(adam_create, (list, options, adam), const rt_parameter_list *list,
     const rt_adam_options *options, rt_adam **adam)
SHIM(adam_release, (adam), rt_adam *adam)
SHIM(adam_step, (adam, scale, stats), rt_adam *adam, double scale, rt_step_stats *stats)
SHIM(adam_step_with, (adam, gradients, count, scale, stats), rt_adam *adam, go_arrays gradients,
     uint64_t count, double scale, rt_step_stats *stats)
SHIM(adam_step_together, (adams, count, gradients, gradient_count, scale, stats),
     rt_adam *const *adams, uint64_t count, go_arrays gradients, uint64_t gradient_count,
     double scale, rt_step_stats *stats)
SHIM(adam_rebind, (adam, values, gradients, count), rt_adam *adam, go_arrays values,
     go_arrays gradients, uint64_t count)
SHIM(adam_set_products, (adam, products), rt_adam *adam, const rt_products *products)
SHIM(adam_zero_gradients, (adam), rt_adam *adam)
SHIM(adam_get_option, (adam, group, name, value), rt_adam *adam, int64_t group, const char *name,
     double *value)
SHIM(adam_set_option, (adam, group, name, value), rt_adam *adam, int64_t group, const char *name,
     double value)

SHIM(adam_swap_in_average, (adam), rt_adam *adam)
SHIM(adam_swap_out_average, (adam), rt_adam *adam)
SHIM(adam_set_mode, (adam, mode), rt_adam *adam, rt_mode mode)
SHIM(adam_mode, (adam, mode), rt_adam *adam, rt_mode *mode)

SHIM(adam_get_guard, (adam, guard), rt_adam *adam, rt_guard *guard)
SHIM(adam_set_guard, (adam, guard), rt_adam *adam, const rt_guard *guard)
SHIM(adam_gradient_norms, (adam, norms, count), rt_adam *adam, double *norms, uint64_t count)
TEXT_SHIM(adam_explain_skip, (adam, &text), rt_adam *adam)
TEXT_SHIM(explain_gradient_norms, (names, norms, count, &text), const char *const *names,
          const double *norms, uint64_t count)

SHIM(adam_step_count, (adam, count), rt_adam *adam, int64_t *count)
SHIM(adam_skipped_step_count, (adam, count), rt_adam *adam, int64_t *count)
SHIM(adam_state_page_count, (adam, count), rt_adam *adam, uint64_t *count)
SHIM(adam_state_payload_bytes, (adam, bytes), rt_adam *adam, uint64_t *bytes)
SHIM(adam_state_entry_count, (adam, count), rt_adam *adam, uint64_t *count)
SHIM(adam_state_entry, (adam, index, entry), rt_adam *adam, uint64_t index, rt_state_entry *entry)
SHIM(adam_read_state, (adam, key, to), rt_adam *adam, const char *key, go_arrays to)
SHIM(adam_full_values, (adam, full, count), rt_adam *adam, go_arrays full, uint64_t count)
SHIM(adam_load_state, (adam, keys, arrays, count), rt_adam *adam, const char *const *keys,
     go_arrays arrays, uint64_t count)

SHIM(global_gradient_norm, (set, norm), go_gradients set, double *norm)
SHIM(clip_gradient_norm, (set, maximum, norm), go_gradients set, double maximum, double *norm)
SHIM(clip_gradient_value, (set, limit), go_gradients set, double limit)
SHIM(accumulate_gradients, (means, gradients, weight, total), go_gradients means,
     go_arrays gradients, double weight, double *total)

SHIM(loss_init, (loss, sizeof *loss), rt_loss *loss)
SHIM(cross_entropy_options_init, (options, sizeof *options), rt_cross_entropy_options *options)
SHIM(loss_cross_entropy_with, (loss, logits, targets, weights, options, value), go_loss loss,
     go_arrays logits, go_arrays targets, go_arrays weights,
     const rt_cross_entropy_options *options, double *value)
SHIM(loss_binary_cross_entropy, (loss, logits, targets, weights, weight, value), go_loss loss,
     go_arrays logits, go_arrays targets, go_arrays weights, double weight, double *value)
SHIM(loss_mse, (loss, predictions, targets, value), go_loss loss, go_arrays predictions,
     go_arrays targets, double *value)
SHIM(loss_mae, (loss, predictions, targets, value), go_loss loss, go_arrays predictions,
     go_arrays targets, double *value)
SHIM(loss_huber, (loss, predictions, targets, delta, value), go_loss loss, go_arrays predictions,
     go_arrays targets, double delta, double *value)
SHIM(loss_contrastive, (loss, a, b, similar, margin, value), go_loss loss, go_arrays a, go_arrays b,
     go_arrays similar, double margin, double *value)
SHIM(loss_info_nce, (loss, similarities, temperature, value), go_loss loss, go_arrays similarities,
     double temperature, double *value)
SHIM(loss_gaussian_kl, (loss, mean, log_variance, value), go_loss loss, go_arrays mean,
     go_arrays log_variance, double *value)
SHIM(reparameterize, (loss, mean, log_variance, noise, sample), go_loss loss, go_arrays mean,
     go_arrays log_variance, go_arrays noise, go_arrays sample)
SHIM(reparameterize_backward, (loss, log_variance, noise, upstream), go_loss loss,
     go_arrays log_variance, go_arrays noise, go_arrays upstream)
SHIM(normalize_rows, (loss, rows, units), go_loss loss, go_arrays rows, go_arrays units)
SHIM(normalize_rows_backward, (loss, rows, upstream), go_loss loss, go_arrays rows,
     go_arrays upstream)

SHIM(schedule_linear_warmup, (step, peak, warmup, rate), int64_t step, double peak, int64_t warmup,
     double *rate)
SHIM(schedule_warmup_cosine, (step, peak, warmup, total, final, rate), int64_t step, double peak,
     int64_t warmup, int64_t total, double final, double *rate)
SHIM(schedule_warmup_stable_decay, (step, peak, warmup, decay, total, final, rate), int64_t step,
     double peak, int64_t warmup, int64_t decay, int64_t total, double final, double *rate)
SHIM(schedule_one_cycle, (step, peak, total, fraction, initial, final, rate), int64_t step,
     double peak, int64_t total, double fraction, double initial, double final, double *rate)
SHIM(schedule_step_decay, (step, initial, every, factor, rate), int64_t step, double initial,
     int64_t every, double factor, double *rate)
SHIM(schedule_exponential_decay, (step, initial, every, factor, rate), int64_t step, double initial,
     int64_t every, double factor, double *rate)

#endif
