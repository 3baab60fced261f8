//! The caller's matrix products, which Muon needs.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::slice;

use crate::error::{Result, call};
use crate::{Optimizer, WideFloat, sys};

/// A factor of a [`Product`]. One of its strides is 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Factor<'a, T> {
    /// Element (row, column) is at `row * row_stride + column * column_stride`.
    pub elements: &'a [T],
    /// The distance between rows, in elements.
    pub row_stride: usize,
    /// The distance between columns, in elements.
    pub column_stride: usize,
}

/// A request to store `a` times `b` in `c`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Product<'a, T> {
    /// Of `a` and of `c`.
    pub rows: usize,
    /// The columns of `a`, and the rows of `b`.
    pub inner: usize,
    /// Of `b` and of `c`.
    pub columns: usize,
    /// The left factor.
    pub a: Factor<'a, T>,
    /// The right factor.
    pub b: Factor<'a, T>,
    /// Element (row, column) is at `row * c_row_stride + column`. Leave those in between alone.
    pub c: &'a mut [T],
    /// The distance between the rows of `c`, in elements.
    pub c_row_stride: usize,
}

impl Optimizer {
    /// Gives Muon its matrix products, from any library, in `f32` or `f64`. A step that panics in
    /// `multiply` has changed nothing.
    ///
    /// # Errors
    ///
    /// Refuses a rule that takes no products.
    ///
    /// ```
    /// use rift::{Optimizer, Options, Parameter, Product, Shaped};
    ///
    /// let mut w = [0.0_f32; 4];
    /// let options = Options::muon().learning_rate(1.0);
    /// let mut muon = Optimizer::new([("w", Shaped::new(&w, [2, 2]))], &options)?;
    /// muon.set_products(|p: Product<'_, f32>| {
    ///     for row in 0..p.rows {
    ///         for column in 0..p.columns {
    ///             let a = |i| p.a.elements[row * p.a.row_stride + i * p.a.column_stride];
    ///             let b = |i| p.b.elements[i * p.b.row_stride + column * p.b.column_stride];
    ///             p.c[row * p.c_row_stride + column] = (0..p.inner).map(|i| a(i) * b(i)).sum();
    ///         }
    ///     }
    /// })?;
    /// muon.step([Parameter::new(&mut w, &mut [100.0_f32, 0.0, 0.0, -1.0])])?;
    /// assert!((w[0] + 0.7).abs() < 0.01 && (w[3] - 0.7).abs() < 0.01);
    /// # Ok::<(), rift::Error>(())
    /// ```
    pub fn set_products<T: WideFloat, F: FnMut(Product<'_, T>) + Send + 'static>(
        &mut self,
        multiply: F,
    ) -> Result<()> {
        let closure = Closure::new(multiply);
        let products = sys::rt_products {
            struct_size: size_of::<sys::rt_products>() as u64,
            context: closure.address,
            multiply: Some(call_closure::<T, F>),
            types: 1 << T::DTYPE,
            ..Default::default()
        };
        // SAFETY: the closure is kept for as long as the library may call it, which it does only
        // within a step, and so under `&mut self`.
        call(|| unsafe { sys::rt_adam_set_products(self.handle, &products) })?;
        self.products = Some(closure);
        Ok(())
    }
}

/// A boxed closure, at an address that stays valid when this is moved.
pub(super) struct Closure {
    address: *mut c_void,
    free: unsafe fn(*mut c_void),
}

impl Closure {
    fn new<F>(closure: F) -> Self {
        // SAFETY: `drop` passes the address that was leaked here, once.
        let free = |address: *mut c_void| drop(unsafe { Box::from_raw(address.cast::<F>()) });
        Self { address: Box::into_raw(Box::new(closure)).cast(), free }
    }
}

impl Drop for Closure {
    fn drop(&mut self) {
        // SAFETY: the two were made for each other.
        unsafe { (self.free)(self.address) }
    }
}

thread_local! {
    /// A panic cannot pass through the library, so it waits here until the step has returned.
    static PANIC: Cell<Option<Box<dyn Any + Send>>> = const { Cell::new(None) };
}

pub(super) fn resume_any_panic() {
    if let Some(payload) = PANIC.take() {
        panic::resume_unwind(payload);
    }
}

/// The start and the length of one of the matrices, and its two strides.
fn locate<T>(
    of: &sys::rt_matrices,
    index: u64,
    [rows, columns]: [usize; 2],
) -> (*mut T, usize, [usize; 2]) {
    let leading = of.leading as usize;
    let strides = if of.is_transposed == 0 { [leading, 1] } else { [1, leading] };
    let length = (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1;
    (of.data.cast::<T>().wrapping_add((index * of.stride) as usize), length, strides)
}

unsafe extern "C" fn call_closure<T, F: FnMut(Product<'_, T>)>(
    context: *mut c_void,
    product: *const sys::rt_product,
) -> i32 {
    // SAFETY: the library passes the context that it was given, and a valid product.
    let (multiply, all) = unsafe { (&mut *context.cast::<F>(), &*product) };
    let [rows, inner, columns] = [all.rows, all.inner, all.columns].map(|length| length as usize);
    let factor = |of, index, shape| {
        let (start, length, [row_stride, column_stride]) = locate::<T>(of, index, shape);
        // SAFETY: the workspace is initialised, and nothing writes a factor during its product.
        let elements = unsafe { slice::from_raw_parts(start, length) };
        Factor { elements, row_stride, column_stride }
    };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        for index in 0..all.count {
            let a = factor(&all.a, index, [rows, inner]);
            let b = factor(&all.b, index, [inner, columns]);
            let (start, length, [c_row_stride, _]) = locate(&all.c, index, [rows, columns]);
            // SAFETY: the result lies in another array of the workspace than the factors do.
            let c = unsafe { slice::from_raw_parts_mut(start, length) };
            multiply(Product { rows, inner, columns, a, b, c, c_row_stride });
        }
    }));
    let failed = outcome.is_err();
    PANIC.set(outcome.err());
    failed.into()
}
