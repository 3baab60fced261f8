//! The optimizer and its step.
//!
//! The library keeps the pointers that it was last given, and they dangle once that call's borrows
//! end. Only a step follows them, and every step replaces them all first. A method that lets the
//! library touch values or gradients has to do the same.

mod create;
mod evaluate;
mod full_values;
mod products;
mod properties;
mod together;

use std::fmt;

use crate::error::{Error, Result, call};
use crate::slice::thread_safe;
use crate::sys::{self, rt_array};
use crate::{GradientUse, Parameter};

pub use evaluate::Mode;
pub use products::{Factor, Product};

/// A rule, and its state for a fixed list of parameters.
///
/// It borrows nothing between calls, so the model may be read, moved or reallocated at will.
/// Dropping it frees the state.
pub struct Optimizer {
    pub(crate) handle: *mut sys::rt_adam,
    pub(crate) names: Vec<String>,
    // One entry per parameter in each, kept so that a step does not allocate.
    values: Box<[rt_array]>,
    gradients: Box<[rt_array]>,
    absent: Box<[rt_array]>,
    products: Option<products::Closure>,
}

// SAFETY: the library ties an optimizer to no thread, and makes calls on it take turns. The tables
// and the closure, which is `Send`, are used only through `&mut self`.
thread_safe!(Optimizer);

/// What a step did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepStats {
    /// The successful steps so far.
    pub step: u64,
    /// The L2 norm before clipping. It is not finite after a bad gradient, or if not measured.
    pub gradient_norm: f64,
    /// Exactly 1, unless the gradients were clipped, or were a spike.
    pub clip_scale: f64,
    /// Whether [`OnNonFinite::Skip`](crate::OnNonFinite::Skip) passed over this step.
    pub skipped: bool,
    /// Whether the [`Guard`](crate::Guard) scaled this step down.
    pub is_spike: bool,
}

impl Optimizer {
    /// Clips the gradients by their global norm, and updates state and values. Allocates nothing.
    ///
    /// `parameters` are matched to their state by position: give all of them, in the order in which
    /// they were named.
    ///
    /// # Errors
    ///
    /// A step that fails leaves values, gradients, state and counters bit for bit as they were. It
    /// fails on a wrong count, length or value type, on a NaN or an infinity, and on a result that
    /// would overflow.
    ///
    /// ```
    /// use rift::{ErrorKind, Optimizer, Options, Parameter};
    ///
    /// let mut w = [1.0_f32, 1.0];
    /// let mut optimizer = Optimizer::new([("w", &w)], &Options::sgd().learning_rate(0.5))?;
    ///
    /// let error = optimizer.step([Parameter::new(&mut w, &mut [3.0, f32::NAN])]).unwrap_err();
    /// assert_eq!((error.kind(), w), (ErrorKind::NonFinite, [1.0, 1.0]));
    ///
    /// let mut gradient = [3.0_f32, 4.0];
    /// let stats = optimizer.step([Parameter::new(&mut w, &mut gradient)])?;
    /// assert_eq!((stats.gradient_norm, w, gradient), (5.0, [-0.5, -1.0], [0.0, 0.0]));
    /// # Ok::<(), rift::Error>(())
    /// ```
    pub fn step<'a, Use: GradientUse>(
        &mut self,
        parameters: impl IntoIterator<Item = Parameter<'a, Use>>,
    ) -> Result<StepStats> {
        self.step_scaled(parameters, 1.0)
    }

    /// A [`step`](Self::step) that first multiplies the gradients by `gradient_scale`, at no cost.
    /// This undoes loss scaling.
    pub fn step_scaled<'a, Use: GradientUse>(
        &mut self,
        parameters: impl IntoIterator<Item = Parameter<'a, Use>>,
        gradient_scale: f64,
    ) -> Result<StepStats> {
        let (mut parameters, count) = (parameters.into_iter(), self.parameter_count());
        self.fill_tables(&mut parameters, 0, count)?;
        check_none_left(parameters, count)?;
        self.rebind::<Use>()?;
        let (handle, gradients) = (self.handle, self.gradients.as_ptr());
        // SAFETY: every array that the library now holds is borrowed for `'a`, which outlasts this
        // call, and those that it writes are borrowed mutably.
        take_step(|stats| unsafe {
            if Use::IS_WRITTEN {
                sys::rt_adam_step(handle, gradient_scale, stats)
            } else {
                sys::rt_adam_step_with(handle, gradients, count as u64, gradient_scale, stats)
            }
        })
    }

    /// Takes the next parameters, and succeeds only if every entry was replaced. `taken` of the
    /// step's `total` parameters came before these.
    fn fill_tables<'a, Use>(
        &mut self,
        parameters: &mut impl Iterator<Item = Parameter<'a, Use>>,
        taken: usize,
        total: usize,
    ) -> Result<()> {
        let entries = self.values.iter_mut().zip(&mut self.gradients);
        for (index, (value, gradient)) in entries.enumerate() {
            let parameter = parameters.next().ok_or_else(|| wrong_count(total, taken + index))?;
            *value = parameter.value.0;
            *gradient = parameter.gradient.map(|slice| slice.0).unwrap_or_default();
        }
        Ok(())
    }

    /// Points the library at what the tables hold.
    fn rebind<Use: GradientUse>(&mut self) -> Result<()> {
        let (values, count) = (self.values.as_ptr(), self.values.len() as u64);
        let bound = if Use::IS_WRITTEN { &self.gradients } else { &self.absent };
        // SAFETY: each table has `count` entries.
        call(|| unsafe { sys::rt_adam_rebind(self.handle, values, bound.as_ptr(), count) })
    }
}

fn wrong_count(count: usize, given: impl fmt::Display) -> Error {
    Error::invalid(format!("the step has {count} parameters, but was given {given}"))
}

fn check_none_left(mut parameters: impl Iterator, count: usize) -> Result<()> {
    parameters.next().map_or(Ok(()), |_| Err(wrong_count(count, "more")))
}

fn take_step(step: impl FnOnce(&mut sys::rt_step_stats) -> sys::rt_status) -> Result<StepStats> {
    let struct_size = size_of::<sys::rt_step_stats>() as u64;
    let mut stats = sys::rt_step_stats { struct_size, ..Default::default() };
    call(|| step(&mut stats)).inspect_err(|_| products::resume_any_panic())?;
    Ok(StepStats {
        step: stats.step as u64,
        gradient_norm: stats.gradient_norm,
        clip_scale: stats.clip_scale,
        skipped: stats.skipped != 0,
        is_spike: stats.is_spike != 0,
    })
}

impl Drop for Optimizer {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and is not used again.
        unsafe { sys::rt_adam_release(self.handle) };
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Optimizer")
            .field("parameter_count", &self.parameter_count())
            .field("step_count", &self.step_count())
            .finish_non_exhaustive()
    }
}
