//! One step of several optimizers.

use std::ptr;

use super::{StepStats, check_none_left, take_step};
use crate::error::Result;
use crate::{GradientUse, Optimizer, Parameter, sys};

impl Optimizer {
    /// One step of several optimizers, with one norm and one verdict: all are stepped, or none is.
    ///
    /// `parameters` are the first optimizer's, then the second's, and so on. The stats count the
    /// first one's steps.
    ///
    /// # Errors
    ///
    /// As for [`step`](Self::step). It also refuses optimizers that differ in their maximum norm,
    /// spike factor, limit on skips, `on_nonfinite` or validation.
    ///
    /// ```
    /// use rift::{Optimizer, Options, Parameter};
    ///
    /// let (mut w, mut b) = ([0.0_f32], [0.0_f32]);
    /// let mut adam = Optimizer::new([("w", &w)], &Options::adam())?;
    /// let mut sgd = Optimizer::new([("b", &b)], &Options::sgd().maximum_gradient_norm(1.0))?;
    /// let stats = Optimizer::step_together(
    ///     [&mut adam, &mut sgd],
    ///     [Parameter::new(&mut w, &mut [3.0_f32]), Parameter::new(&mut b, &mut [4.0_f32])],
    /// )?;
    /// assert_eq!((stats.gradient_norm, stats.clip_scale), (5.0, 0.2));
    /// # Ok::<(), rift::Error>(())
    /// ```
    pub fn step_together<'a, 'b, Use: GradientUse>(
        optimizers: impl IntoIterator<Item = &'b mut Self>,
        parameters: impl IntoIterator<Item = Parameter<'a, Use>>,
    ) -> Result<StepStats> {
        Self::step_together_scaled(optimizers, parameters, 1.0)
    }

    /// A [`step_together`](Self::step_together) that first multiplies the gradients by
    /// `gradient_scale`.
    pub fn step_together_scaled<'a, 'b, Use: GradientUse>(
        optimizers: impl IntoIterator<Item = &'b mut Self>,
        parameters: impl IntoIterator<Item = Parameter<'a, Use>>,
        gradient_scale: f64,
    ) -> Result<StepStats> {
        let mut optimizers: Vec<_> = optimizers.into_iter().collect();
        let total = optimizers.iter().map(|optimizer| optimizer.parameter_count()).sum();
        let mut parameters = parameters.into_iter();
        let (mut handles, mut gradients) = (Vec::new(), Vec::with_capacity(total));
        for optimizer in &mut optimizers {
            optimizer.fill_tables(&mut parameters, gradients.len(), total)?;
            handles.push(optimizer.handle);
            gradients.extend_from_slice(&optimizer.gradients);
        }
        check_none_left(parameters, total)?;
        optimizers.iter_mut().try_for_each(|optimizer| optimizer.rebind::<Use>())?;
        let (handles, count) = (handles.as_ptr(), handles.len() as u64);
        let passed = if Use::IS_WRITTEN { ptr::null() } else { gradients.as_ptr() };
        // SAFETY: every array that these optimizers now hold is borrowed for `'a`, which outlasts
        // this call, and those that they write are borrowed mutably.
        take_step(|stats| unsafe {
            sys::rt_adam_step_together(handles, count, passed, total as u64, gradient_scale, stats)
        })
    }
}
