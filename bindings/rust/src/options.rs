//! The rule and its options.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::error::{Result, c_string, call};
use crate::setting::{self, Setting};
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
    rule: String,
    /// The rule's options that were given, by name.
    pub(crate) named: BTreeMap<String, f64>,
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
    /// The defaults of a rule that is chosen by name, out of [`RULES`](crate::RULES). Each rule also
    /// has a function of its own, such as [`adamw`](Self::adamw).
    pub fn for_rule(name: &str) -> Self {
        let mut raw = sys::rt_adam_options::default();
        let size = size_of::<sys::rt_adam_options>() as u64;
        let initialized = c_string("the rule", name.as_bytes()).and_then(|name| {
            // SAFETY: the size is the struct's, and the name is a C string.
            call(|| unsafe { sys::rt_rule_options_init(&mut raw, size, name.as_ptr()) })
        });
        Self { rule: name.into(), named: BTreeMap::new(), raw, initialized, state_spill: None }
    }

    /// Sets an option by the name of its method, as one from a configuration file would be. A flag
    /// is 0 or 1, and infinity turns a limit off.
    pub fn with_named(mut self, name: impl Into<String>, value: f64) -> Self {
        self.named.insert(name.into(), value);
        self
    }

    pub(crate) fn with<T>(mut self, setting: Setting<T>, value: T) -> Self {
        let value = (setting.encode)(value);
        if value == 0.0 && !setting.is_in(&self.rule) {
            self.named.remove(&setting.name());
            return self;
        }
        self.with_named(setting.name(), value)
    }

    /// Without a maximum norm, a step whose norm is over this many times the reference of the
    /// [`Guard`](crate::Guard) is scaled down to the reference. Above 1 or `None`, and 20 by default.
    pub fn spike_factor(self, factor: impl Into<Option<f64>>) -> Self {
        self.with(setting::SPIKE_FACTOR, factor.into())
    }

    /// How many steps in a row [`OnNonFinite::Skip`] skips, before the next bad one is an error. At
    /// least 1 or `None`, and 50 by default.
    pub fn max_consecutive_skips(self, count: impl Into<Option<u64>>) -> Self {
        self.with(setting::MAX_CONSECUTIVE_SKIPS, count.into())
    }

    setters! {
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

    /// Keeps the state in a mapped file in `directory`. The file has no name, and its space is
    /// reserved at the start.
    pub fn state_spill(mut self, directory: impl Into<PathBuf>) -> Self {
        self.state_spill = Some(directory.into());
        self
    }
}
