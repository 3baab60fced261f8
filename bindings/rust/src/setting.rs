//! The options that can be read and changed between steps. [`Options`](crate::Options) gives their
//! meanings and ranges.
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

/// Names an option whose value is a `T`.
#[derive(Clone, Copy)]
pub struct Setting<T> {
    pub(crate) name: &'static CStr,
    pub(crate) encode: fn(T) -> f64,
    pub(crate) decode: fn(f64) -> T,
}

impl<T> fmt::Debug for Setting<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(formatter)
    }
}

const fn number(name: &'static CStr) -> Setting<f64> {
    Setting { name, encode: |value| value, decode: |value| value }
}

const fn flag(name: &'static CStr) -> Setting<bool> {
    Setting { name, encode: f64::from, decode: |value| value != 0.0 }
}

/// Set for the whole optimizer. Read from a group, it includes the group's scale.
pub const LEARNING_RATE: Setting<f64> = number(c"learning_rate");
/// Set for a group only. It multiplies the optimizer's rate, and starts at 1.
pub const LEARNING_RATE_SCALE: Setting<f64> = number(c"learning_rate_scale");
/// Every rule.
pub const WEIGHT_DECAY: Setting<f64> = number(c"weight_decay");
/// Every rule.
pub const MAXIMIZE: Setting<bool> = flag(c"maximize");
/// Adam and AdamW.
pub const BETA1: Setting<f64> = number(c"beta1");
/// Adam and AdamW.
pub const BETA2: Setting<f64> = number(c"beta2");
/// Adam, AdamW and RMSProp.
pub const EPSILON: Setting<f64> = number(c"epsilon");
/// Adam and AdamW.
pub const AMSGRAD: Setting<bool> = flag(c"amsgrad");
/// SGD and RMSProp.
pub const MOMENTUM: Setting<f64> = number(c"momentum");
/// SGD.
pub const DAMPENING: Setting<f64> = number(c"dampening");
/// SGD.
pub const NESTEROV: Setting<bool> = flag(c"nesterov");
/// RMSProp.
pub const ALPHA: Setting<f64> = number(c"alpha");
/// RMSProp.
pub const CENTERED: Setting<bool> = flag(c"centered");
/// Set for the whole optimizer. `None` is no clipping.
pub const MAXIMUM_GRADIENT_NORM: Setting<Option<f64>> = Setting {
    name: c"maximum_gradient_norm",
    encode: |maximum| maximum.unwrap_or(f64::INFINITY),
    decode: |maximum| maximum.is_finite().then_some(maximum),
};
