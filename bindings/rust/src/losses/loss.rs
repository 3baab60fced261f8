//! What all losses share: their inputs, gradients and reductions.

use crate::error::{Error, Result, call, query};
use crate::sys::{self, rt_array};
use crate::{Slice, SliceMut};

/// An input that a loss has a gradient for: whatever converts to a [`Slice`], or [`in_place`].
#[derive(Debug)]
pub struct Input<'a> {
    elements: Slice<'a>,
    /// Comes from a mutable borrow.
    gradient: Option<Slice<'a>>,
}

impl<'a, S: Into<Slice<'a>>> From<S> for Input<'a> {
    fn from(elements: S) -> Self {
        Self { elements: elements.into(), gradient: None }
    }
}

/// An input that its gradient replaces, which saves the memory for one.
pub fn in_place<'a>(input: impl Into<SliceMut<'a>>) -> Input<'a> {
    let elements = Slice::from(input.into());
    Input { elements, gradient: Some(elements) }
}

/// Which loss a [`Loss`] is. No other crate can implement it.
pub trait Formula: Evaluate {}
impl<F: Evaluate> Formula for F {}

pub trait Evaluate {
    /// Refuses options that do not go together, where the library cannot tell that they were given.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Calls the library with the formula's own arrays and options.
    ///
    /// # Safety
    ///
    /// `inputs`, one per trained input, must be readable, and the outputs in `loss` writable.
    unsafe fn evaluate(
        &self,
        loss: &sys::rt_loss,
        inputs: &[rt_array],
        value: &mut f64,
    ) -> sys::rt_status;
}

/// A loss with `N` trained inputs, ready to be computed.
///
/// Computing it is an error if a length is wrong, if an option or a label is out of range, or if
/// `f64` is mixed with other types. Nothing is written then.
#[derive(Debug)]
#[must_use = "a loss is computed by `mean`, `sum` or `terms`"]
pub struct Loss<'a, F, const N: usize = 1> {
    pub(super) formula: F,
    inputs: [Input<'a>; N],
    columns: usize,
    upstream: f64,
}

impl<'a, F: Formula> Loss<'a, F, 1> {
    /// Writes the gradient to `gradient`, which is as long as the input.
    pub fn gradient(self, gradient: impl Into<SliceMut<'a>>) -> Self {
        self.writing(0, gradient.into())
    }
}

impl<'a, F: Formula> Loss<'a, F, 2> {
    /// Writes the gradient of each input. The library computes both or neither.
    pub fn gradients(
        self,
        first: impl Into<SliceMut<'a>>,
        second: impl Into<SliceMut<'a>>,
    ) -> Self {
        self.writing(0, first.into()).writing(1, second.into())
    }
}

impl<'a, F: Formula, const N: usize> Loss<'a, F, N> {
    pub(super) fn new(formula: F, inputs: [Input<'a>; N], columns: usize) -> Self {
        Self { formula, inputs, columns, upstream: 1.0 }
    }

    fn writing(mut self, index: usize, gradient: SliceMut<'a>) -> Self {
        self.inputs[index].gradient = Some(gradient.into());
        self
    }

    /// Multiplies the gradients, but not the value.
    pub fn upstream(self, upstream: f64) -> Self {
        Self { upstream, ..self }
    }

    /// The mean of the terms, summed in `f64`. The mean of nothing is 0.
    pub fn mean(self) -> Result<f64> {
        self.compute(sys::RT_REDUCTION_MEAN, None, None)
    }

    /// The sum of the terms, in `f64`.
    pub fn sum(self) -> Result<f64> {
        self.compute(sys::RT_REDUCTION_SUM, None, None)
    }

    /// Writes the term of each row or element to `terms`, and gives their sum.
    pub fn terms<'b>(self, terms: impl Into<SliceMut<'b>>) -> Result<f64> {
        self.compute(sys::RT_REDUCTION_NONE, Some(terms.into()), None)
    }

    /// The same as [`terms`](Self::terms), with each term's gradient multiplied by its element of
    /// `upstreams`.
    ///
    /// ```
    /// let (mut terms, mut gradient, mask) = ([0.0; 2], [0.0; 2], [1.0, 0.0]);
    /// rift::losses::huber(&[3.0, 0.5], &[0.0, 0.0])
    ///     .gradient(&mut gradient)
    ///     .terms_with_upstreams(&mut terms, &mask)?;
    /// assert_eq!((terms, gradient), ([2.5, 0.125], [1.0, 0.0]));
    /// # Ok::<(), rift::Error>(())
    /// ```
    pub fn terms_with_upstreams<'b>(
        self,
        terms: impl Into<SliceMut<'b>>,
        upstreams: impl Into<Slice<'b>>,
    ) -> Result<f64> {
        self.compute(sys::RT_REDUCTION_NONE, Some(terms.into()), Some(upstreams.into()))
    }

    fn compute(
        self,
        reduction: sys::rt_reduction,
        terms: Option<SliceMut<'_>>,
        upstreams: Option<Slice<'_>>,
    ) -> Result<f64> {
        self.formula.check()?;
        let mut loss = sys::rt_loss {
            reduction,
            upstream: self.upstream,
            values: or_absent(terms.map(Slice::from)),
            upstreams: or_absent(upstreams),
            ..shaped_like(self.inputs[0].elements, self.columns)?
        };
        for (gradient, input) in loss.gradients.iter_mut().zip(&self.inputs) {
            *gradient = or_absent(input.gradient);
        }
        let inputs = self.inputs.map(|input| input.elements.0);
        // SAFETY: every array is still borrowed, and the outputs mutably. The library checks each
        // length against the shape.
        query(|value| unsafe { self.formula.evaluate(&loss, &inputs, value) })
    }
}

pub(super) fn or_absent(slice: Option<Slice<'_>>) -> rt_array {
    slice.map(|slice| slice.0).unwrap_or_default()
}

/// The library's defaults, with the shape of `matrix`. Dividing, unlike multiplying, cannot
/// overflow.
pub(super) fn shaped_like(matrix: Slice<'_>, columns: usize) -> Result<sys::rt_loss> {
    let (size, columns) = (matrix.0.size, columns as u64);
    let rows = size.checked_div(columns).unwrap_or(0);
    if rows * columns != size {
        return Err(Error::invalid(format!("{size} elements are not whole rows of {columns}")));
    }
    let mut loss = sys::rt_loss::default();
    // SAFETY: the size is the struct's.
    call(|| unsafe { sys::rt_loss_init(&mut loss, size_of::<sys::rt_loss>() as u64) })?;
    Ok(sys::rt_loss { rows, columns, ..loss })
}
