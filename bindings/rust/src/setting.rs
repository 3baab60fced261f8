//! The options that can be read and changed between steps.
//!
//! ```
//! use rift::{Optimizer, Options, setting};
//!
//! let mut optimizer = Optimizer::new([("w", &[1.0_f32])], &Options::adamw())?;
//! optimizer.set(setting::WEIGHT_DECAY, 0.1)?;
//! optimizer.set(setting::MAXIMUM_GRADIENT_NORM, None)?;
//! assert_eq!(optimizer.get(setting::BETA1)?, 0.9);
//! assert!(!optimizer.get(setting::AMSGRAD)?);
//! # Ok::<(), rift::Error>(())
//! ```

use std::ffi::CStr;
use std::fmt;

pub use crate::rules::settings::*;

/// Names an option whose value is a `T`.
#[derive(Clone, Copy)]
pub struct Setting<T> {
    pub(crate) name: &'static CStr,
    pub(crate) encode: fn(T) -> f64,
    pub(crate) decode: fn(f64) -> T,
    /// The rules that have it, unless all do.
    rules: Option<&'static [&'static str]>,
}

impl<T> Setting<T> {
    const fn new(name: &'static CStr, encode: fn(T) -> f64, decode: fn(f64) -> T) -> Self {
        Self { name, encode, decode, rules: None }
    }

    pub(crate) const fn only_in(self, rules: &'static [&'static str]) -> Self {
        Self { rules: Some(rules), ..self }
    }

    pub(crate) fn is_in(&self, rule: &str) -> bool {
        self.rules.is_none_or(|rules| rules.contains(&rule))
    }

    pub(crate) fn name(&self) -> String {
        self.name.to_string_lossy().into_owned()
    }
}

impl<T> fmt::Debug for Setting<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(formatter)
    }
}

pub(crate) const fn number(name: &'static CStr) -> Setting<f64> {
    Setting::new(name, |value| value, |value| value)
}

pub(crate) const fn flag(name: &'static CStr) -> Setting<bool> {
    Setting::new(name, f64::from, |value| value != 0.0)
}

/// A number that `None` turns off, which librift takes as infinity.
pub(crate) const fn limit(name: &'static CStr) -> Setting<Option<f64>> {
    Setting::new(
        name,
        |limit| limit.unwrap_or(f64::INFINITY),
        |limit| limit.is_finite().then_some(limit),
    )
}

/// See [`Options::spike_factor`](crate::Options::spike_factor). A group cannot have its own.
pub const SPIKE_FACTOR: Setting<Option<f64>> = limit(c"spike_factor");

/// See [`Options::max_consecutive_skips`](crate::Options::max_consecutive_skips). A group cannot
/// have its own.
pub const MAX_CONSECUTIVE_SKIPS: Setting<Option<u64>> = Setting::new(
    c"max_consecutive_skips",
    |limit| limit.map_or(f64::INFINITY, |count| count as f64),
    |limit| limit.is_finite().then_some(limit as u64),
);
