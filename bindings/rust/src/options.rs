//! The rule and its options.

use std::path::PathBuf;

use crate::error::{Result, call};
use crate::setting::MAXIMUM_GRADIENT_NORM;
use crate::slice::thread_safe;
use crate::sys;

/// A rule and its options, which are checked when an [`Optimizer`](crate::Optimizer) is made. One
/// that is out of range is an error then, and so is one of another rule that is not 0 or `false`.
///
/// ```
/// use rift::{OnNonFinite, Options, StatePrecision, StateStorage};
///
/// let options = Options::adamw()
///     .learning_rate(3e-4)
///     .beta2(0.95)
///     .on_nonfinite(OnNonFinite::Skip)
///     .state_storage(StateStorage::Paged)
///     .state_precision(StatePrecision::Int8);
/// let optimizer = rift::Optimizer::new([("w", &vec![0.0_f32; 10_000])], &options)?;
/// assert_eq!(optimizer.state_page_count(), 3);
/// # Ok::<(), rift::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) raw: sys::rt_adam_options,
    /// Whether the library filled in its defaults.
    pub(crate) initialized: Result<()>,
    pub(crate) state_spill: Option<PathBuf>,
}

// SAFETY: the pointers in `raw` stay null.
thread_safe!(Options);

/// What a step does about a gradient that is not finite, or a result that overflows. A value that
/// is not finite is always an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum OnNonFinite {
    /// The step is an error. The default.
    Fail = sys::RT_ON_NONFINITE_RAISE,
    /// The step reports [`skipped`](crate::StepStats::skipped), and only zeroes the gradients.
    Skip = sys::RT_ON_NONFINITE_SKIP,
}

/// What a step checks before it writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Validation {
    /// Gradients, values and results. The default.
    Full = sys::RT_VALIDATION_FULL,
    /// Values that are already not finite are not looked for, which saves reading them twice.
    Gradients = sys::RT_VALIDATION_GRADIENTS,
    /// One pass, with no guarantee and no norm, so no skipping or clipping.
    None = sys::RT_VALIDATION_NONE,
}

/// How the state is allocated. It changes no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum StateStorage {
    /// One run of memory per parameter and slot. The default.
    Contiguous = sys::RT_STATE_CONTIGUOUS,
    /// Whole pages, in allocations of at most 8 MiB or of one page.
    Paged = sys::RT_STATE_PAGED,
}

/// How the state's numbers are stored. The arithmetic is the same for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum StatePrecision {
    /// `f32`, or `f64` for such a parameter. The default.
    Float32 = sys::RT_PRECISION_FLOAT32,
    /// bfloat16, rounded at random.
    Bfloat16 = sys::RT_PRECISION_BFLOAT16,
    /// A byte per element, rounded at random, and a 16-bit scale per block of 64.
    Int8 = sys::RT_PRECISION_INT8,
}

type Initializer = unsafe extern "C" fn(*mut sys::rt_adam_options, u64) -> sys::rt_status;

macro_rules! setters {
    ($($(#[$documentation:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$documentation])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.raw.$name = $name as _;
            self
        }
    )*};
}

impl Options {
    /// Adam, with a rate of 1e-3, betas of 0.9 and 0.999, and gradients clipped to a norm of 1.
    pub fn adam() -> Self {
        Self::starting_from(sys::rt_adam_options_init)
    }

    /// The same as Adam, with a weight decay of 0.01 that acts on the values, not the gradients.
    pub fn adamw() -> Self {
        Self::starting_from(sys::rt_adamw_options_init)
    }

    /// SGD, with a rate of 1e-3, no momentum and no clipping.
    pub fn sgd() -> Self {
        Self::starting_from(sys::rt_sgd_options_init)
    }

    /// RMSProp, with a rate of 1e-2, an alpha of 0.99 and no clipping.
    pub fn rmsprop() -> Self {
        Self::starting_from(sys::rt_rmsprop_options_init)
    }

    fn starting_from(initialize: Initializer) -> Self {
        let mut raw = sys::rt_adam_options::default();
        // SAFETY: the size is the struct's.
        let initialized =
            call(|| unsafe { initialize(&mut raw, size_of::<sys::rt_adam_options>() as u64) });
        Self { raw, initialized, state_spill: None }
    }

    setters! {
        /// Every rule; at least 0.
        learning_rate: f64,
        /// Every rule; at least 0.
        weight_decay: f64,
        /// Every rule: climbs the gradient.
        maximize: bool,
        /// Adam and AdamW: the decay of the first moment, in [0, 1).
        beta1: f64,
        /// Adam and AdamW: the decay of the second moment, in [0, 1).
        beta2: f64,
        /// Adam, AdamW and RMSProp: added to the denominator. Above 0, and 1e-8 by default.
        epsilon: f64,
        /// Adam and AdamW: divides by the largest second moment so far.
        amsgrad: bool,
        /// SGD and RMSProp; at least 0.
        momentum: f64,
        /// SGD: the share of the gradient that is kept out of the momentum.
        dampening: f64,
        /// SGD: Nesterov's momentum. It needs a momentum, and no dampening.
        nesterov: bool,
        /// RMSProp: the decay of the mean square, in [0, 1).
        alpha: f64,
        /// RMSProp: divides by the gradient's deviation instead.
        centered: bool,
        /// Whether a bad gradient fails the step or skips it.
        on_nonfinite: OnNonFinite,
        /// What a step checks before it writes.
        validation: Validation,
        /// How the state is allocated.
        state_storage: StateStorage,
        /// Elements per page, 4096 by default. For paged int8 state, a multiple of 64.
        page_size: usize,
        /// How the state's numbers are stored.
        state_precision: StatePrecision,
        /// Seeds the rounding of compact state.
        seed: u64,
    }

    /// The L2 norm over all gradients to which a step clips them: above 0, or `None`.
    pub fn maximum_gradient_norm(mut self, maximum: impl Into<Option<f64>>) -> Self {
        self.raw.maximum_gradient_norm = (MAXIMUM_GRADIENT_NORM.encode)(maximum.into());
        self
    }

    /// Keeps the state in a mapped file in `directory`. The file has no name, and its space is
    /// reserved at the start.
    pub fn state_spill(mut self, directory: impl Into<PathBuf>) -> Self {
        self.state_spill = Some(directory.into());
        self
    }
}
