//! Putting another point than the trained one into the values: the average, or that of eval mode.

use super::{check_none_left, wrong_count};
use crate::error::{Result, call, query};
use crate::{Optimizer, SliceMut, sys};

/// Which point the values hold, under a rule that evaluates another one than it trains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Where gradients are taken. A new optimizer is in this mode.
    Train,
    /// The better model. A step is refused.
    Eval,
}

impl Optimizer {
    /// Writes the average that an `ema_decay` keeps over the values, and keeps a copy of those.
    ///
    /// Until [`swap_out_average`](Self::swap_out_average), the optimizer refuses to step, to change
    /// its mode, and to give or load its state.
    ///
    /// ```
    /// use rift::{Optimizer, Options, Parameter};
    ///
    /// let mut w = [0.0_f32];
    /// let options = Options::sgd().learning_rate(1.0).ema_decay(0.75);
    /// let mut optimizer = Optimizer::new([("w", &w)], &options)?;
    /// for _ in 0..2 {
    ///     optimizer.step([Parameter::new(&mut w, &mut [-4.0_f32])])?;
    /// }
    /// optimizer.swap_in_average([&mut w])?;
    /// assert_eq!(w, [5.0]);
    /// optimizer.swap_out_average([&mut w])?;
    /// assert_eq!(w, [8.0]);
    /// # Ok::<(), rift::Error>(())
    /// ```
    pub fn swap_in_average<'a>(
        &mut self,
        values: impl IntoIterator<Item: Into<SliceMut<'a>>>,
    ) -> Result<()> {
        self.point_at(values)?;
        // SAFETY: the library now holds only `values`, which are borrowed mutably for `'a`.
        call(|| unsafe { sys::rt_adam_swap_in_average(self.handle) })
    }

    /// Puts the values back bit for bit. Does nothing if they are back already.
    pub fn swap_out_average<'a>(
        &mut self,
        values: impl IntoIterator<Item: Into<SliceMut<'a>>>,
    ) -> Result<()> {
        self.point_at(values)?;
        // SAFETY: the library now holds only `values`, which are borrowed mutably for `'a`.
        call(|| unsafe { sys::rt_adam_swap_out_average(self.handle) })
    }

    /// Moves the values to a mode's point, unless they are there. Of the rules, only
    /// [Schedule-Free](crate::Options::adamw_schedule_free) ever leaves [`Mode::Train`].
    ///
    /// The mode is a part of the [`state`](Self::state), so save the values in the same one.
    pub fn set_mode<'a>(
        &mut self,
        mode: Mode,
        values: impl IntoIterator<Item: Into<SliceMut<'a>>>,
    ) -> Result<()> {
        self.point_at(values)?;
        let mode = if mode == Mode::Train { sys::RT_MODE_TRAIN } else { sys::RT_MODE_EVAL };
        // SAFETY: the library now holds only `values`, which are borrowed mutably for `'a`.
        call(|| unsafe { sys::rt_adam_set_mode(self.handle, mode) })
    }

    /// The mode that was last set or loaded.
    pub fn mode(&self) -> Mode {
        // SAFETY: the handle is alive.
        let mode = query(|mode| unsafe { sys::rt_adam_mode(self.handle, mode) });
        let trains = mode.expect("only a null pointer fails") == sys::RT_MODE_TRAIN;
        if trains { Mode::Train } else { Mode::Eval }
    }

    fn point_at<'a>(&mut self, values: impl IntoIterator<Item: Into<SliceMut<'a>>>) -> Result<()> {
        self.point_at_arrays(values.into_iter().map(|value| value.into().0))
    }

    /// Replaces every pointer that the library holds: with these values, and no gradients.
    pub(super) fn point_at_arrays(
        &mut self,
        mut values: impl Iterator<Item = sys::rt_array>,
    ) -> Result<()> {
        let count = self.parameter_count();
        for (index, entry) in self.values.iter_mut().enumerate() {
            *entry = values.next().ok_or_else(|| wrong_count(count, index))?;
        }
        check_none_left(values, count)?;
        let (values, absent) = (self.values.as_ptr(), self.absent.as_ptr());
        // SAFETY: each table has `count` entries.
        call(|| unsafe { sys::rt_adam_rebind(self.handle, values, absent, count as u64) })
    }
}
