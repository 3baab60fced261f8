//! The types of values and gradients.

use std::slice;

use crate::sys;

/// A type without padding whose every bit pattern is valid, and the library's name for it. No other
/// crate can name this trait, so none can implement it.
pub trait Element: Copy + Default + Send + Sync + 'static {
    const DTYPE: sys::rt_dtype;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {
        $(impl Element for $type { const DTYPE: sys::rt_dtype = sys::$dtype; })*
    };
}

elements!(f32 => RT_FLOAT32, f64 => RT_FLOAT64, Bf16 => RT_BFLOAT16, F16 => RT_FLOAT16);
elements!(i64 => RT_INT64, i16 => RT_INT16, i8 => RT_INT8, u8 => RT_UINT8);

/// What values and gradients are made of: `f32`, `f64`, [`Bf16`] or [`F16`].
pub trait Float: Element {}
impl Float for f32 {}
impl Float for f64 {}

/// `f32` or `f64`: wide enough to accumulate in.
pub trait WideFloat: Float {}
impl WideFloat for f32 {}
impl WideFloat for f64 {}

macro_rules! half_float {
    ($(#[$documentation:meta])* $name:ident) => {
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub u16);

        impl Float for $name {}

        impl $name {
            /// Views bits as numbers, without a copy.
            pub fn from_bits(bits: &[u16]) -> &[Self] {
                // SAFETY: `Self` is a transparent `u16`.
                unsafe { slice::from_raw_parts(bits.as_ptr().cast(), bits.len()) }
            }

            /// Views bits as numbers that can be written, without a copy.
            pub fn from_bits_mut(bits: &mut [u16]) -> &mut [Self] {
                // SAFETY: `Self` is a transparent `u16`.
                unsafe { slice::from_raw_parts_mut(bits.as_mut_ptr().cast(), bits.len()) }
            }
        }
    };
}

half_float! {
    /// The bits of a bfloat16. It has no arithmetic, and compares by its bits.
    ///
    /// The optimizer keeps what rounding leaves out of a 16-bit value, so small updates add up:
    ///
    /// ```
    /// use rift::{Bf16, Optimizer, Options, Parameter};
    ///
    /// let mut bits = [0x3f80_u16]; // 1.0
    /// let mut optimizer = Optimizer::new([("w", Bf16::from_bits(&bits))], &Options::sgd())?;
    /// for _ in 0..500 {
    ///     optimizer.step([Parameter::new(Bf16::from_bits_mut(&mut bits), &mut [1.0_f32])])?;
    /// }
    /// assert_eq!(bits, [0x3f00]); // 0.5
    /// # Ok::<(), rift::Error>(())
    /// ```
    Bf16
}

half_float! {
    /// The bits of an IEEE float16, used as [`Bf16`] is.
    F16
}
