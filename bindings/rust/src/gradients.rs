//! The norm, clipping and accumulation, on gradients that no optimizer holds.

use crate::error::{Error, Result, call, query};
use crate::sys::{self, rt_array};
use crate::{Slice, SliceMut, WideFloat};

/// The L2 norm over all the gradients. It is not finite if one of their elements is not.
pub fn global_gradient_norm<'a>(
    gradients: impl IntoIterator<Item = impl Into<Slice<'a>>>,
) -> Result<f64> {
    let arrays = readable_table(gradients);
    // SAFETY: the arrays are borrowed for `'a`, and only read.
    query(|norm| unsafe { sys::rt_global_gradient_norm(&set_of(&arrays), norm) })
}

/// Scales the gradients so that their norm is at most `maximum`, and gives the norm that they had.
/// A gradient that is not finite is an error.
///
/// A step clips for itself at no cost: see
/// [`maximum_gradient_norm`](crate::Options::maximum_gradient_norm).
///
/// ```
/// let mut gradients = [vec![6.0_f32], vec![0.0, 8.0]];
/// assert_eq!(rift::clip_gradient_norm(&mut gradients, 5.0)?, 10.0);
/// assert_eq!(gradients, [vec![3.0], vec![0.0, 4.0]]);
/// # Ok::<(), rift::Error>(())
/// ```
pub fn clip_gradient_norm<'a>(
    gradients: impl IntoIterator<Item = impl Into<SliceMut<'a>>>,
    maximum: f64,
) -> Result<f64> {
    let arrays = writable_table(gradients);
    // SAFETY: the arrays are borrowed mutably for `'a`.
    query(|norm| unsafe { sys::rt_clip_gradient_norm(&set_of(&arrays), maximum, norm) })
}

/// Clamps every element to `-limit..=limit`. A gradient that is not finite is an error.
pub fn clip_gradient_value<'a>(
    gradients: impl IntoIterator<Item = impl Into<SliceMut<'a>>>,
    limit: f64,
) -> Result<()> {
    let arrays = writable_table(gradients);
    // SAFETY: the arrays are borrowed mutably for `'a`.
    call(|| unsafe { sys::rt_clip_gradient_value(&set_of(&arrays), limit) })
}

/// The weighted mean of gradients over micro-batches, kept as `T`s. Weighted by row count, it is
/// the gradient of the whole batch.
///
/// ```
/// use rift::{GradientAccumulator, Optimizer, Options, Parameter};
///
/// let mut values = [vec![0.0_f32]];
/// let mut optimizer = Optimizer::new([("w", &values[0])], &Options::sgd().learning_rate(1.0))?;
/// let mut accumulator = GradientAccumulator::<f32>::new(values.iter().map(Vec::len));
/// accumulator.add([&[8.0_f32]], 1.0)?;
/// accumulator.add([&[4.0_f32]], 3.0)?;
///
/// let pairs = values.iter_mut().zip(accumulator.take_mean()?);
/// optimizer.step(pairs.map(|(value, mean)| Parameter::new(value, mean)))?;
/// assert_eq!(values, [[-5.0]]);
/// # Ok::<(), rift::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GradientAccumulator<T = f32> {
    means: Vec<Vec<T>>,
    total_weight: f64,
}

impl<T: WideFloat> GradientAccumulator<T> {
    /// An empty accumulator for gradients of these lengths.
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        let means = lengths.into_iter().map(|length| vec![T::default(); length]);
        Self { means: means.collect(), total_weight: 0.0 }
    }

    /// Takes in one micro-batch, with a `weight` of at least 0. A wrong count or length of
    /// gradients is an error.
    pub fn add<'a>(
        &mut self,
        gradients: impl IntoIterator<Item = impl Into<Slice<'a>>>,
        weight: f64,
    ) -> Result<()> {
        let (means, gradients) = (writable_table(&mut self.means), readable_table(gradients));
        let (count, given) = (means.len(), gradients.len());
        if given != count {
            let message = format!("the accumulator has {count} gradients, but was given {given}");
            return Err(Error::invalid(message));
        }
        let total = &mut self.total_weight;
        // SAFETY: there is a gradient per mean, borrowed for `'a` and only read. The means are ours.
        call(|| unsafe {
            sys::rt_accumulate_gradients(&set_of(&means), gradients.as_ptr(), weight, total)
        })
    }

    /// The sum of the weights since the last mean.
    pub fn total_weight(&self) -> f64 {
        self.total_weight
    }

    /// Lends out the mean of each gradient, and starts afresh. With no weight there is no mean,
    /// which is an error.
    pub fn take_mean(&mut self) -> Result<impl ExactSizeIterator<Item = &mut [T]>> {
        if self.total_weight == 0.0 {
            return Err(Error::invalid("nothing has been added since the last mean".into()));
        }
        self.total_weight = 0.0;
        Ok(self.means.iter_mut().map(Vec::as_mut_slice))
    }
}

fn readable_table<'a>(slices: impl IntoIterator<Item = impl Into<Slice<'a>>>) -> Vec<rt_array> {
    slices.into_iter().map(|slice| slice.into().0).collect()
}

fn writable_table<'a>(slices: impl IntoIterator<Item = impl Into<SliceMut<'a>>>) -> Vec<rt_array> {
    slices.into_iter().map(|slice| slice.into().0).collect()
}

fn set_of(arrays: &[rt_array]) -> sys::rt_gradients {
    sys::rt_gradients {
        struct_size: size_of::<sys::rt_gradients>() as u64,
        arrays: arrays.as_ptr(),
        count: arrays.len() as u64,
        ..Default::default()
    }
}
