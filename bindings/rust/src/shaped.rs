//! Values with a shape, for the rules that work on rows, columns or matrices.

use crate::Slice;

/// A value and the lengths of its axes, in row-major order. A bare slice converts to a vector.
///
/// ```
/// use rift::{Optimizer, Options, Shaped};
///
/// let weights = vec![0.0_f32; 6];
/// assert!(Optimizer::new([("w", Shaped::new(&weights, [2, 3]))], &Options::muon()).is_ok());
/// assert!(Optimizer::new([("w", Shaped::new(&weights, [2, 4]))], &Options::muon()).is_err());
/// ```
#[derive(Clone, Debug)]
pub struct Shaped<'a> {
    pub(crate) elements: Slice<'a>,
    pub(crate) shape: Vec<u64>,
}

impl<'a> Shaped<'a> {
    /// The optimizer refuses a shape that does not multiply out to the number of elements.
    pub fn new(elements: impl Into<Slice<'a>>, shape: impl IntoIterator<Item = usize>) -> Self {
        let shape = shape.into_iter().map(|length| length as u64).collect();
        Self { elements: elements.into(), shape }
    }
}

impl<'a, Elements: Into<Slice<'a>>> From<Elements> for Shaped<'a> {
    fn from(elements: Elements) -> Self {
        Self::new(elements, [])
    }
}
