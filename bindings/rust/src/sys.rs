//! The C API, for what the safe one leaves out. `rift.h` is its manual.

// Generated from rift.h by make_sys.py. Do not edit.
#![allow(missing_docs, non_camel_case_types)]

use std::ffi::{c_char, c_void};

pub type rt_status = i32;

pub const RT_OK: i32 = 0;
pub const RT_ERROR_INVALID_ARGUMENT: i32 = 1;
pub const RT_ERROR_NONFINITE: i32 = 2;
pub const RT_ERROR_OVERFLOW: i32 = 3;
pub const RT_ERROR_OUT_OF_MEMORY: i32 = 4;
pub const RT_ERROR_BACKEND_UNAVAILABLE: i32 = 5;
pub const RT_ERROR_DEVICE: i32 = 6;
pub const RT_ERROR_ELSEWHERE: i32 = 7;
pub const RT_ERROR_PRODUCT: i32 = 8;

pub const RT_ABI_VERSION: i32 = 1;

pub type rt_backend = i32;

pub const RT_BACKEND_CPU: i32 = 0;
pub const RT_BACKEND_CUDA: i32 = 1;
pub const RT_BACKEND_METAL: i32 = 2;

pub const RT_MOST_PARAMETERS: i32 = 16777216;
pub const RT_MOST_NAME_BYTES: i32 = 4096;
pub const RT_MOST_AXES: i32 = 64;
pub const RT_MOST_THREADS: i32 = 1024;

pub type rt_dtype = i32;

pub const RT_FLOAT32: i32 = 0;
pub const RT_FLOAT64: i32 = 1;
pub const RT_INT64: i32 = 2;
pub const RT_BFLOAT16: i32 = 3;
pub const RT_FLOAT16: i32 = 4;
pub const RT_INT8: i32 = 5;
pub const RT_UINT8: i32 = 6;
pub const RT_INT16: i32 = 7;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_array {
    pub data: *mut c_void,
    pub size: u64,
    pub dtype: rt_dtype,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_device {
    pub backend: rt_backend,
    pub index: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_parameter {
    pub struct_size: u64,
    pub name: *const c_char,
    pub value: rt_array,
    pub gradient: rt_array,
    pub device: rt_device,
    pub group: u64,
    pub release: Option<unsafe extern "C" fn(owner: *mut c_void)>,
    pub owner: *mut c_void,
    pub is_replica: i64,
    pub rank: u64,
    pub shape: *const u64,
    pub strides: *const u64,
}

#[repr(C)]
#[derive(Debug)]
pub struct rt_parameter_list {
    _opaque: [u8; 0],
}

pub type rt_rule = i32;

pub const RT_RULE_ADAM: i32 = 0;
pub const RT_RULE_ADAMW: i32 = 1;
pub const RT_RULE_SGD: i32 = 2;
pub const RT_RULE_RMSPROP: i32 = 3;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_rule_info {
    pub struct_size: u64,
    pub name: *const c_char,
    pub option_count: u64,
    pub slot_count: u64,
    pub decouples_decay: i32,
    pub running_count: u64,
    pub has_modes: i32,
    pub needs_products: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_option_info {
    pub struct_size: u64,
    pub name: *const c_char,
    pub default_value: f64,
    pub least: f64,
    pub most: f64,
    pub range: *const c_char,
    pub is_flag: i32,
    pub is_for_optimizer: i32,
    pub is_for_groups: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_slot_info {
    pub struct_size: u64,
    pub name: *const c_char,
    pub enabled_by: *const c_char,
    pub starts_at: *const c_char,
    pub is_second_moment: i32,
    pub averaged_axis: i64,
}

pub type rt_state_precision = i32;

pub const RT_PRECISION_FLOAT32: i32 = 0;
pub const RT_PRECISION_BFLOAT16: i32 = 1;
pub const RT_PRECISION_INT8: i32 = 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_field_info {
    pub struct_size: u64,
    pub name: *const c_char,
    pub slot: *const c_char,
    pub size: u64,
    pub block_size: u64,
    pub dtype: rt_dtype,
}

pub type rt_on_nonfinite = i32;

pub const RT_ON_NONFINITE_RAISE: i32 = 0;
pub const RT_ON_NONFINITE_SKIP: i32 = 1;

pub type rt_validation = i32;

pub const RT_VALIDATION_FULL: i32 = 0;
pub const RT_VALIDATION_GRADIENTS: i32 = 1;
pub const RT_VALIDATION_NONE: i32 = 2;

pub type rt_state_storage = i32;

pub const RT_STATE_CONTIGUOUS: i32 = 0;
pub const RT_STATE_PAGED: i32 = 1;
pub const RT_STATE_BOUND: i32 = 2;

pub const RT_BLOCK_SIZE: i32 = 64;

pub const RT_ALL_GROUPS: i32 = -1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_override {
    pub group: u64,
    pub option: *const c_char,
    pub value: f64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_adam_options {
    pub struct_size: u64,
    pub rule: rt_rule,
    pub on_nonfinite: rt_on_nonfinite,
    pub validation: rt_validation,
    pub state_storage: rt_state_storage,
    pub page_size: u64,
    pub maximum_gradient_norm: f64,
    pub stream: *mut c_void,
    pub group_count: u64,
    pub overrides: *const rt_override,
    pub override_count: u64,
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub momentum: f64,
    pub dampening: f64,
    pub alpha: f64,
    pub maximize: i32,
    pub amsgrad: i32,
    pub nesterov: i32,
    pub centered: i32,
    pub state_spill: *const c_char,
    pub seed: u64,
    pub state_precision: rt_state_precision,
    pub reserved: i32,
    pub spike_factor: f64,
    pub max_consecutive_skips: f64,
    pub capturable: i64,
}

#[repr(C)]
#[derive(Debug)]
pub struct rt_adam {
    _opaque: [u8; 0],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_step_stats {
    pub struct_size: u64,
    pub step: i64,
    pub gradient_norm: f64,
    pub clip_scale: f64,
    pub skipped: i32,
    pub is_spike: i32,
}

pub const RT_SPARSE_ROWS: i32 = 64;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_sparse_rows {
    pub struct_size: u64,
    pub indices: *const i64,
    pub count: u64,
    pub width: u64,
    pub values: rt_array,
}

pub type rt_mode = i32;

pub const RT_MODE_TRAIN: i32 = 0;
pub const RT_MODE_EVAL: i32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_guard {
    pub struct_size: u64,
    pub reference: f64,
    pub measured_steps: i64,
    pub spike_count: i64,
    pub consecutive_skips: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_state_entry {
    pub struct_size: u64,
    pub key: *const c_char,
    pub array: rt_array,
}

pub const RT_TALLY_FAILED: i32 = 0;
pub const RT_TALLY_NONFINITE: i32 = 1;
pub const RT_VERDICT_LENGTH: i32 = 2;
pub const RT_TALLY_UNPROVED: i32 = 2;
pub const RT_TALLY_SQUARES: i32 = 3;
pub const RT_SURVEY_LENGTH: i32 = 6;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_tally {
    pub struct_size: u64,
    pub survey: [f64; RT_SURVEY_LENGTH as usize],
    pub verdict: [f64; RT_VERDICT_LENGTH as usize],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_matrices {
    pub data: *mut c_void,
    pub leading: u64,
    pub stride: u64,
    pub is_transposed: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_product {
    pub struct_size: u64,
    pub count: u64,
    pub rows: u64,
    pub columns: u64,
    pub inner: u64,
    pub a: rt_matrices,
    pub b: rt_matrices,
    pub c: rt_matrices,
    pub stream: *mut c_void,
    pub dtype: rt_dtype,
    pub reserved: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_products {
    pub struct_size: u64,
    pub context: *mut c_void,
    pub multiply:
        Option<unsafe extern "C" fn(context: *mut c_void, product: *const rt_product) -> i32>,
    pub types: u64,
    pub reserve: Option<
        unsafe extern "C" fn(context: *mut c_void, bytes: u64, memory: *mut *mut c_void) -> i32,
    >,
    pub batch_bytes: u64,
    pub least_panel: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_direction {
    pub array: rt_array,
    pub group: u64,
    pub rank: u64,
    pub shape: *const u64,
    pub strides: *const u64,
}

pub type rt_queue_phase = i32;

pub const RT_QUEUE_WHOLE: i32 = 0;
pub const RT_QUEUE_MEASURE: i32 = 1;
pub const RT_QUEUE_AGREE: i32 = 2;
pub const RT_QUEUE_APPLY: i32 = 3;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_queued_step {
    pub struct_size: u64,
    pub gradients: *const rt_array,
    pub count: u64,
    pub gradient_scale: f64,
    pub learning_rate: rt_array,
    pub learning_rate_scales: *const rt_array,
    pub loss_scale: rt_array,
    pub veto: rt_array,
    pub tally: *mut f64,
    pub phase: rt_queue_phase,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_step_news {
    pub struct_size: u64,
    pub skipped_step_count: i64,
    pub spike_count: i64,
    pub skip_text: *const c_char,
    pub skip_norms: *const f64,
    pub spike_norms: *const f64,
    pub spike_step: i64,
    pub spike_gradient_norm: f64,
    pub spike_clip_scale: f64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_gradients {
    pub struct_size: u64,
    pub arrays: *const rt_array,
    pub names: *const *const c_char,
    pub count: u64,
    pub device: rt_device,
    pub stream: *mut c_void,
}

pub type rt_reduction = i32;

pub const RT_REDUCTION_MEAN: i32 = 0;
pub const RT_REDUCTION_SUM: i32 = 1;
pub const RT_REDUCTION_NONE: i32 = 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_loss {
    pub struct_size: u64,
    pub device: rt_device,
    pub stream: *mut c_void,
    pub rows: u64,
    pub columns: u64,
    pub reduction: rt_reduction,
    pub upstream: f64,
    pub gradients: [rt_array; 2],
    pub values: rt_array,
    pub upstreams: rt_array,
    pub total: rt_array,
    pub never_waits: i32,
    pub scratch: rt_array,
    pub divisor: rt_array,
    pub row_stride: u64,
}

pub const RT_LOSS_SCRATCH_SIZE: i32 = 16384;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct rt_cross_entropy_options {
    pub struct_size: u64,
    pub ignore_index: i64,
    pub label_smoothing: f64,
    pub softcap: f64,
    pub temperature: f64,
    pub z_loss: f64,
    pub entropies: rt_array,
    pub entropy_upstreams: rt_array,
}

unsafe extern "C" {
    pub fn rt_status_string(status: rt_status) -> *const c_char;
    pub fn rt_last_error() -> *const c_char;
    pub fn rt_abi_version() -> u32;
    pub fn rt_version() -> *const c_char;
    pub fn rt_backend_is_built(backend: rt_backend, built: *mut i32) -> rt_status;
    pub fn rt_backend_is_available(backend: rt_backend, available: *mut i32) -> rt_status;
    pub fn rt_instruction_set(name: *mut *const c_char) -> rt_status;
    pub fn rt_set_thread_count(count: i32) -> rt_status;
    pub fn rt_thread_count(count: *mut i32) -> rt_status;
    pub fn rt_thread_source(name: *mut *const c_char) -> rt_status;
    pub fn rt_stream_wait(device: rt_device, stream: *mut c_void, other: *mut c_void) -> rt_status;
    pub fn rt_copy(
        device: rt_device,
        stream: *mut c_void,
        to: *mut c_void,
        from: *const c_void,
        bytes: u64,
    ) -> rt_status;
    pub fn rt_metal_register_buffer(buffer: *mut c_void, contents: *mut *mut c_void) -> rt_status;
    pub fn rt_metal_unregister_buffer(buffer: *mut c_void) -> rt_status;
    pub fn rt_advise_huge_pages(memory: *mut c_void, bytes: u64) -> rt_status;
    pub fn rt_parameter_list_create(list: *mut *mut rt_parameter_list) -> rt_status;
    pub fn rt_parameter_list_add(
        list: *mut rt_parameter_list,
        parameter: *const rt_parameter,
    ) -> rt_status;
    pub fn rt_parameter_list_release(list: *mut rt_parameter_list) -> rt_status;
    pub fn rt_rule_count(count: *mut i32) -> rt_status;
    pub fn rt_find_rule(name: *const c_char, rule: *mut rt_rule) -> rt_status;
    pub fn rt_describe_rule(rule: rt_rule, info: *mut rt_rule_info) -> rt_status;
    pub fn rt_describe_option(rule: rt_rule, index: u64, info: *mut rt_option_info) -> rt_status;
    pub fn rt_describe_slot(rule: rt_rule, index: u64, info: *mut rt_slot_info) -> rt_status;
    pub fn rt_describe_running_number(
        rule: rt_rule,
        index: u64,
        name: *mut *const c_char,
    ) -> rt_status;
    pub fn rt_state_field_count(
        rule: rt_rule,
        value_type: rt_dtype,
        precision: rt_state_precision,
        count: *mut u64,
    ) -> rt_status;
    pub fn rt_describe_state_field(
        rule: rt_rule,
        value_type: rt_dtype,
        precision: rt_state_precision,
        size: u64,
        index: u64,
        info: *mut rt_field_info,
    ) -> rt_status;
    pub fn rt_rule_options_init(
        options: *mut rt_adam_options,
        struct_size: u64,
        name: *const c_char,
    ) -> rt_status;
    pub fn rt_adam_options_init(options: *mut rt_adam_options, struct_size: u64) -> rt_status;
    pub fn rt_adamw_options_init(options: *mut rt_adam_options, struct_size: u64) -> rt_status;
    pub fn rt_sgd_options_init(options: *mut rt_adam_options, struct_size: u64) -> rt_status;
    pub fn rt_rmsprop_options_init(options: *mut rt_adam_options, struct_size: u64) -> rt_status;
    pub fn rt_adam_create(
        parameters: *const rt_parameter_list,
        options: *const rt_adam_options,
        optimizer: *mut *mut rt_adam,
    ) -> rt_status;
    pub fn rt_adam_release(optimizer: *mut rt_adam) -> rt_status;
    pub fn rt_adam_step(
        optimizer: *mut rt_adam,
        gradient_scale: f64,
        stats: *mut rt_step_stats,
    ) -> rt_status;
    pub fn rt_adam_step_with(
        optimizer: *mut rt_adam,
        gradients: *const rt_array,
        count: u64,
        gradient_scale: f64,
        stats: *mut rt_step_stats,
    ) -> rt_status;
    pub fn rt_adam_last_step(optimizer: *mut rt_adam, stats: *mut rt_step_stats) -> rt_status;
    pub fn rt_adam_step_together(
        optimizers: *const *mut rt_adam,
        count: u64,
        gradients: *const rt_array,
        gradient_count: u64,
        gradient_scale: f64,
        stats: *mut rt_step_stats,
    ) -> rt_status;
    pub fn rt_adam_rebind(
        optimizer: *mut rt_adam,
        values: *const rt_array,
        gradients: *const rt_array,
        count: u64,
    ) -> rt_status;
    pub fn rt_adam_zero_gradients(optimizer: *mut rt_adam) -> rt_status;
    pub fn rt_adam_set_stream(optimizer: *mut rt_adam, stream: *mut c_void) -> rt_status;
    pub fn rt_adam_synchronize(optimizer: *mut rt_adam) -> rt_status;
    pub fn rt_adam_get_option(
        optimizer: *mut rt_adam,
        group: i64,
        option: *const c_char,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_adam_set_option(
        optimizer: *mut rt_adam,
        group: i64,
        option: *const c_char,
        value: f64,
    ) -> rt_status;
    pub fn rt_adam_replace_options(
        optimizer: *mut rt_adam,
        options: *const rt_adam_options,
    ) -> rt_status;
    pub fn rt_adam_backend(optimizer: *mut rt_adam, backend: *mut rt_backend) -> rt_status;
    pub fn rt_adam_parameter_count(optimizer: *mut rt_adam, count: *mut u64) -> rt_status;
    pub fn rt_adam_step_count(optimizer: *mut rt_adam, count: *mut i64) -> rt_status;
    pub fn rt_adam_skipped_step_count(optimizer: *mut rt_adam, count: *mut i64) -> rt_status;
    pub fn rt_adam_step_counts(optimizer: *mut rt_adam, counts: *mut i64, count: u64) -> rt_status;
    pub fn rt_adam_set_skipped_step_count(optimizer: *mut rt_adam, count: i64) -> rt_status;
    pub fn rt_adam_slow_step_count(optimizer: *mut rt_adam, count: *mut i64) -> rt_status;
    pub fn rt_adam_beta_powers(
        optimizer: *mut rt_adam,
        beta1_power: *mut f64,
        beta2_power: *mut f64,
    ) -> rt_status;
    pub fn rt_adam_swap_in_average(optimizer: *mut rt_adam) -> rt_status;
    pub fn rt_adam_swap_out_average(optimizer: *mut rt_adam) -> rt_status;
    pub fn rt_adam_set_mode(optimizer: *mut rt_adam, mode: rt_mode) -> rt_status;
    pub fn rt_adam_mode(optimizer: *mut rt_adam, mode: *mut rt_mode) -> rt_status;
    pub fn rt_adam_get_guard(optimizer: *mut rt_adam, guard: *mut rt_guard) -> rt_status;
    pub fn rt_adam_set_guard(optimizer: *mut rt_adam, guard: *const rt_guard) -> rt_status;
    pub fn rt_adam_gradient_norms(
        optimizer: *mut rt_adam,
        norms: *mut f64,
        count: u64,
    ) -> rt_status;
    pub fn rt_explain_gradient_norms(
        names: *const *const c_char,
        norms: *const f64,
        count: u64,
        text: *mut *const c_char,
    ) -> rt_status;
    pub fn rt_adam_explain_skip(optimizer: *mut rt_adam, text: *mut *const c_char) -> rt_status;
    pub fn rt_adam_state_storage(
        optimizer: *mut rt_adam,
        storage: *mut rt_state_storage,
    ) -> rt_status;
    pub fn rt_adam_state_page_size(optimizer: *mut rt_adam, elements: *mut u64) -> rt_status;
    pub fn rt_adam_state_page_count(optimizer: *mut rt_adam, count: *mut u64) -> rt_status;
    pub fn rt_adam_state_payload_bytes(optimizer: *mut rt_adam, bytes: *mut u64) -> rt_status;
    pub fn rt_adam_state_entry_count(optimizer: *mut rt_adam, count: *mut u64) -> rt_status;
    pub fn rt_adam_state_entry(
        optimizer: *mut rt_adam,
        index: u64,
        entry: *mut rt_state_entry,
    ) -> rt_status;
    pub fn rt_adam_read_state(
        optimizer: *mut rt_adam,
        key: *const c_char,
        destination: *const rt_array,
    ) -> rt_status;
    pub fn rt_adam_running_numbers(
        optimizer: *mut rt_adam,
        numbers: *mut f64,
        count: u64,
    ) -> rt_status;
    pub fn rt_adam_load_state(
        optimizer: *mut rt_adam,
        keys: *const *const c_char,
        arrays: *const rt_array,
        count: u64,
    ) -> rt_status;
    pub fn rt_decode_state(
        slot: *const rt_array,
        scales: *const rt_array,
        numbers: *const rt_array,
    ) -> rt_status;
    pub fn rt_adam_full_values(
        optimizer: *mut rt_adam,
        full: *const rt_array,
        count: u64,
    ) -> rt_status;
    pub fn rt_join_remainder(
        device: rt_device,
        stream: *mut c_void,
        value: *const rt_array,
        remainder: *const rt_array,
        full: *const rt_array,
    ) -> rt_status;
    pub fn rt_spill_allocate(
        device: rt_device,
        place: *const c_char,
        bytes: u64,
        memory: *mut *mut c_void,
    ) -> rt_status;
    pub fn rt_spill_release(device: rt_device, memory: *mut c_void, bytes: u64) -> rt_status;
    pub fn rt_adam_bind_state(
        optimizer: *mut rt_adam,
        keys: *const *const c_char,
        arrays: *const rt_array,
        count: u64,
    ) -> rt_status;
    pub fn rt_adam_measure(
        optimizer: *mut rt_adam,
        gradients: *const rt_array,
        count: u64,
        gradient_scale: f64,
        tally: *mut rt_tally,
    ) -> rt_status;
    pub fn rt_adam_agree(optimizer: *mut rt_adam, tally: *mut rt_tally) -> rt_status;
    pub fn rt_adam_apply(
        optimizer: *mut rt_adam,
        tally: *const rt_tally,
        stats: *mut rt_step_stats,
    ) -> rt_status;
    pub fn rt_adam_set_products(optimizer: *mut rt_adam, products: *const rt_products)
    -> rt_status;
    pub fn rt_adam_look_ahead(
        optimizer: *mut rt_adam,
        tally: *mut rt_tally,
        directions: *const rt_array,
        count: u64,
        is_wanted: *mut i32,
    ) -> rt_status;
    pub fn rt_adam_orthogonalize(
        optimizer: *mut rt_adam,
        directions: *const rt_direction,
        count: u64,
    ) -> rt_status;
    pub fn rt_adam_queue_step(optimizer: *mut rt_adam, step: *const rt_queued_step) -> rt_status;
    pub fn rt_adam_note_state_written(optimizer: *mut rt_adam) -> rt_status;
    pub fn rt_adam_poll(optimizer: *mut rt_adam, news: *mut rt_step_news) -> rt_status;
    pub fn rt_global_gradient_norm(gradients: *const rt_gradients, norm: *mut f64) -> rt_status;
    pub fn rt_clip_gradient_norm(
        gradients: *const rt_gradients,
        maximum: f64,
        norm: *mut f64,
    ) -> rt_status;
    pub fn rt_clip_gradient_value(gradients: *const rt_gradients, limit: f64) -> rt_status;
    pub fn rt_accumulate_gradients(
        means: *const rt_gradients,
        gradients: *const rt_array,
        weight: f64,
        total_weight: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_init(loss: *mut rt_loss, struct_size: u64) -> rt_status;
    pub fn rt_loss_cross_entropy(
        loss: *const rt_loss,
        logits: *const rt_array,
        targets: *const rt_array,
        class_weights: *const rt_array,
        ignore_index: i64,
        label_smoothing: f64,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_cross_entropy_options_init(
        options: *mut rt_cross_entropy_options,
        struct_size: u64,
    ) -> rt_status;
    pub fn rt_loss_cross_entropy_with(
        loss: *const rt_loss,
        logits: *const rt_array,
        targets: *const rt_array,
        class_weights: *const rt_array,
        options: *const rt_cross_entropy_options,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_cross_entropy_divisor(
        loss: *const rt_loss,
        targets: *const rt_array,
        class_weights: *const rt_array,
        ignore_index: i64,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_binary_cross_entropy(
        loss: *const rt_loss,
        logits: *const rt_array,
        targets: *const rt_array,
        positive_weights: *const rt_array,
        positive_weight: f64,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_mse(
        loss: *const rt_loss,
        predictions: *const rt_array,
        targets: *const rt_array,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_mae(
        loss: *const rt_loss,
        predictions: *const rt_array,
        targets: *const rt_array,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_huber(
        loss: *const rt_loss,
        predictions: *const rt_array,
        targets: *const rt_array,
        delta: f64,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_contrastive(
        loss: *const rt_loss,
        a: *const rt_array,
        b: *const rt_array,
        similar: *const rt_array,
        margin: f64,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_info_nce(
        loss: *const rt_loss,
        similarities: *const rt_array,
        temperature: f64,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_loss_gaussian_kl(
        loss: *const rt_loss,
        mean: *const rt_array,
        log_variance: *const rt_array,
        value: *mut f64,
    ) -> rt_status;
    pub fn rt_rescale_gradient(
        loss: *const rt_loss,
        gradient: *const rt_array,
        factor: *const rt_array,
    ) -> rt_status;
    pub fn rt_reparameterize(
        loss: *const rt_loss,
        mean: *const rt_array,
        log_variance: *const rt_array,
        noise: *const rt_array,
        sample: *const rt_array,
    ) -> rt_status;
    pub fn rt_reparameterize_backward(
        loss: *const rt_loss,
        log_variance: *const rt_array,
        noise: *const rt_array,
        sample_gradient: *const rt_array,
    ) -> rt_status;
    pub fn rt_normalize_rows(
        loss: *const rt_loss,
        rows: *const rt_array,
        units: *const rt_array,
    ) -> rt_status;
    pub fn rt_normalize_rows_backward(
        loss: *const rt_loss,
        rows: *const rt_array,
        unit_gradient: *const rt_array,
    ) -> rt_status;
    pub fn rt_schedule_linear_warmup(
        step: i64,
        peak: f64,
        warmup_steps: i64,
        rate: *mut f64,
    ) -> rt_status;
    pub fn rt_schedule_warmup_cosine(
        step: i64,
        peak: f64,
        warmup_steps: i64,
        total_steps: i64,
        r#final: f64,
        rate: *mut f64,
    ) -> rt_status;
    pub fn rt_schedule_warmup_stable_decay(
        step: i64,
        peak: f64,
        warmup_steps: i64,
        decay_steps: i64,
        total_steps: i64,
        r#final: f64,
        rate: *mut f64,
    ) -> rt_status;
    pub fn rt_schedule_one_cycle(
        step: i64,
        peak: f64,
        total_steps: i64,
        warmup_fraction: f64,
        initial_divisor: f64,
        final_divisor: f64,
        rate: *mut f64,
    ) -> rt_status;
    pub fn rt_schedule_step_decay(
        step: i64,
        initial: f64,
        every: i64,
        factor: f64,
        rate: *mut f64,
    ) -> rt_status;
    pub fn rt_schedule_exponential_decay(
        step: i64,
        initial: f64,
        every: i64,
        factor: f64,
        rate: *mut f64,
    ) -> rt_status;
}
