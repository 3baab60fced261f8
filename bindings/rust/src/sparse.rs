//! Gradients that are zero but for some rows.

use std::marker::PhantomData;

use crate::slice::thread_safe;
use crate::{Float, Parameter, ReadOnly, Slice, sys};

/// A gradient that is zero but for some rows, as that of an embedding table is.
///
/// Under SGD and Adagrad a step then takes time only for those rows, unless an option such as a
/// momentum or a weight decay moves the others too. It allocates when they are more than before.
///
/// ```
/// use rift::{Optimizer, Options, Parameter, SparseRows};
///
/// let mut table = [0.0_f32; 6];
/// let mut optimizer = Optimizer::new([("table", &table)], &Options::sgd().learning_rate(1.0))?;
/// let rows = SparseRows::new(&[2, 0, 2], &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], 2);
/// optimizer.step([Parameter::with_sparse_rows(&mut table, &rows)])?;
/// assert_eq!(table, [-3.0, -4.0, 0.0, 0.0, -6.0, -8.0]);
///
/// let beyond = SparseRows::new(&[3], &[1.0_f32, 2.0], 2);
/// assert!(optimizer.step([Parameter::with_sparse_rows(&mut table, &beyond)]).is_err());
/// # Ok::<(), rift::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct SparseRows<'a>(sys::rt_sparse_rows, PhantomData<&'a [u8]>);

// SAFETY: it stands for two shared slices of numbers.
thread_safe!(SparseRows<'_>);

impl<'a> SparseRows<'a> {
    /// `values` has a row of `width` elements for each index. Rows with the same index are summed.
    pub fn new(indices: &'a [i64], values: &'a [impl Float], width: usize) -> Self {
        let rows = sys::rt_sparse_rows {
            struct_size: size_of::<sys::rt_sparse_rows>() as u64,
            indices: indices.as_ptr(),
            count: indices.len() as u64,
            width: width as u64,
            values: Slice::from(values).0,
        };
        Self(rows, PhantomData)
    }
}

impl<'a> Parameter<'a, ReadOnly> {
    /// The step updates `value` by a gradient that has only these rows.
    pub fn with_sparse_rows(value: &'a mut [impl Float], rows: &'a SparseRows<'_>) -> Self {
        let gradient = sys::rt_array {
            data: (&raw const rows.0).cast_mut().cast(),
            size: value.len() as u64,
            dtype: sys::RT_SPARSE_ROWS,
        };
        let mut parameter = Self::without_gradient(value);
        parameter.gradient = Some(Slice(gradient, PhantomData));
        parameter
    }
}
