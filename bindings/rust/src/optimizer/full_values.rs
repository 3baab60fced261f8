//! 16-bit values with their remainders added.

use crate::error::{Result, call};
use crate::slice::writable;
use crate::{Optimizer, Slice, WideFloat, sys};

impl Optimizer {
    /// Copies of the values as training follows them: a 16-bit one has its remainder added. While
    /// the average is swapped in, they are that, before it was rounded to 16 bits.
    ///
    /// ```
    /// use rift::{Bf16, Optimizer, Options, Parameter};
    ///
    /// let mut w = [Bf16(0x3f80)]; // 1.0
    /// let mut optimizer = Optimizer::new([("w", &w)], &Options::sgd().learning_rate(0.001))?;
    /// optimizer.step([Parameter::new(&mut w, &mut [1.0_f32])])?;
    /// assert_eq!(w, [Bf16(0x3f80)]);
    /// assert_eq!(optimizer.full_values::<f32>([&w])?, [[0.999]]);
    /// assert!(optimizer.full_values::<f32>([&w, &w]).is_err());
    /// # Ok::<(), rift::Error>(())
    /// ```
    pub fn full_values<'a, T: WideFloat>(
        &mut self,
        values: impl IntoIterator<Item: Into<Slice<'a>>>,
    ) -> Result<Vec<Vec<T>>> {
        self.point_at_arrays(values.into_iter().map(|value| value.into().0))?;
        let zeros = |value: &sys::rt_array| vec![T::default(); value.size as usize];
        let mut full: Vec<_> = self.values.iter().map(zeros).collect();
        let arrays: Vec<_> = full.iter_mut().map(|each| writable(each)).collect();
        // SAFETY: the library only reads `values`, which are borrowed for `'a`, and writes `full`.
        call(|| unsafe {
            sys::rt_adam_full_values(self.handle, arrays.as_ptr(), arrays.len() as u64)
        })?;
        Ok(full)
    }
}
