//! Learning rates as pure functions of the step.
//!
//! ```
//! use rift::schedules::{Schedule, WarmupCosine};
//!
//! let schedule = WarmupCosine { peak: 0.5, warmup_steps: 10, total_steps: 100, final_rate: 0.0 };
//! assert_eq!([schedule.rate(5)?, schedule.rate(10)?, schedule.rate(200)?], [0.25, 0.5, 0.0]);
//!
//! # let mut optimizer = rift::Optimizer::new([("w", &[0.0_f32])], &rift::Options::adam())?;
//! optimizer.set_learning_rate(schedule.rate(optimizer.step_count())?)?;
//! # Ok::<(), rift::Error>(())
//! ```

use crate::error::{Error, Result, query};
use crate::sys;

/// A learning rate for every step.
pub trait Schedule {
    /// The rate for a zero-based `step`, which may lie past the schedule's end.
    ///
    /// # Errors
    ///
    /// Refuses a rate that is negative or not finite, and any other field that is out of range.
    fn rate(&self, step: u64) -> Result<f64>;
}

/// A field as the library takes it.
trait Argument {
    type Raw;
    fn raw(self, name: &str) -> Result<Self::Raw>;
}

impl Argument for f64 {
    type Raw = f64;
    fn raw(self, _: &str) -> Result<f64> {
        Ok(self)
    }
}

impl Argument for u64 {
    type Raw = i64;
    fn raw(self, name: &str) -> Result<i64> {
        let refuse = |_| Error::invalid(format!("{name} is {self}; it must be below 2^63"));
        i64::try_from(self).map_err(refuse)
    }
}

/// The fields are the function's arguments, in order.
macro_rules! schedules {
    ($(
        $(#[$documentation:meta])*
        $name:ident => $function:ident { $($(#[$meaning:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name { $($(#[$meaning])* pub $field: $type,)* }

        impl Schedule for $name {
            fn rate(&self, step: u64) -> Result<f64> {
                let step = step.raw("step")?;
                $(let $field = self.$field.raw(stringify!($field))?;)*
                // SAFETY: the call writes one number.
                query(|rate| unsafe { sys::$function(step, $($field,)* rate) })
            }
        }
    )*};
}

schedules! {
    /// A line from 0 up to the peak, which then holds.
    LinearWarmup => rt_schedule_linear_warmup {
        /// The highest rate.
        peak: f64,
        /// The step that reaches it.
        warmup_steps: u64,
    }

    /// A linear warm-up, then half a cosine.
    WarmupCosine => rt_schedule_warmup_cosine {
        /// The highest rate.
        peak: f64,
        /// The step that reaches it.
        warmup_steps: u64,
        /// The step that reaches the final rate.
        total_steps: u64,
        /// The rate from then on.
        final_rate: f64,
    }

    /// A linear warm-up, a plateau, and a linear decay.
    WarmupStableDecay => rt_schedule_warmup_stable_decay {
        /// The rate on the plateau.
        peak: f64,
        /// The step that reaches it.
        warmup_steps: u64,
        /// The length of the decay. With the warm-up, it must fit in the total.
        decay_steps: u64,
        /// The step that reaches the final rate.
        total_steps: u64,
        /// The rate from then on.
        final_rate: f64,
    }

    /// Half a cosine up, and another down. Start from [`OneCycle::new`].
    OneCycle => rt_schedule_one_cycle {
        /// The highest rate.
        peak: f64,
        /// The length of the cycle.
        total_steps: u64,
        /// The share of it that rises.
        warmup_fraction: f64,
        /// The peak over the first rate; at least 1.
        initial_divisor: f64,
        /// The first rate over the last; at least 1.
        final_divisor: f64,
    }

    /// `initial * factor.powi(step / every)`: a staircase.
    StepDecay => rt_schedule_step_decay {
        /// The rate at step 0.
        initial: f64,
        /// The steps per stair; at least 1.
        every: u64,
        /// In [0, 1].
        factor: f64,
    }

    /// The smooth curve through the corners of a [`StepDecay`].
    ExponentialDecay => rt_schedule_exponential_decay {
        /// The rate at step 0.
        initial: f64,
        /// The steps in which the rate falls by `factor`; at least 1.
        every: u64,
        /// In [0, 1].
        factor: f64,
    }
}

impl OneCycle {
    /// The cycle of torch's `OneCycleLR`: a warm-up fraction of 0.3, and divisors of 25 and 1e4.
    pub const fn new(peak: f64, total_steps: u64) -> Self {
        Self { peak, total_steps, warmup_fraction: 0.3, initial_divisor: 25.0, final_divisor: 1e4 }
    }
}
