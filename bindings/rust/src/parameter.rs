//! What a step borrows.

use std::marker::PhantomData;

use crate::{Float, Slice, SliceMut};

/// A value and its gradient, borrowed for one step. They may be of different float types.
///
/// All the parameters of a step are [`Zeroed`], or all are [`ReadOnly`].
#[derive(Debug)]
pub struct Parameter<'a, Use = Zeroed> {
    pub(crate) value: SliceMut<'a>,
    /// With `Zeroed`, this comes from a mutable borrow.
    pub(crate) gradient: Option<Slice<'a>>,
    gradient_use: PhantomData<Use>,
}

impl<'a> Parameter<'a, Zeroed> {
    /// The step updates `value` and zeroes `gradient`, in one pass.
    pub fn new(value: &'a mut [impl Float], gradient: &'a mut [impl Float]) -> Self {
        Self { gradient: Some(SliceMut::from(gradient).into()), ..Self::without_gradient(value) }
    }
}

impl<'a> Parameter<'a, ReadOnly> {
    /// The step updates `value`, and only reads `gradient`.
    pub fn with_read_only_gradient(
        value: &'a mut [impl Float],
        gradient: &'a [impl Float],
    ) -> Self {
        Self { gradient: Some(gradient.into()), ..Self::without_gradient(value) }
    }
}

impl<'a, Use> Parameter<'a, Use> {
    /// The step leaves this parameter alone: no decay, no change of state and no count.
    pub fn without_gradient(value: &'a mut [impl Float]) -> Self {
        Self { value: value.into(), gradient: None, gradient_use: PhantomData }
    }
}

/// Marks a [`Parameter`] whose gradient the step zeroes.
#[derive(Debug)]
pub enum Zeroed {}

/// Marks a [`Parameter`] whose gradient the step only reads.
#[derive(Debug)]
pub enum ReadOnly {}

/// [`Zeroed`] or [`ReadOnly`].
pub trait GradientUse: Sealed {}
impl GradientUse for Zeroed {}
impl GradientUse for ReadOnly {}

pub trait Sealed {
    const IS_WRITTEN: bool;
}

impl Sealed for Zeroed {
    const IS_WRITTEN: bool = true;
}

impl Sealed for ReadOnly {
    const IS_WRITTEN: bool = false;
}
