//! Borrowed floats whose type is known at run time, so that one call can mix types.

use std::marker::PhantomData;

use crate::float::{Element, Float};
use crate::sys::rt_array;

/// Floats that a call reads: a reference, shared or mutable, to a slice, array, `Vec` or boxed slice
/// of any [`Float`].
///
/// Calls convert for themselves. Name this type only to put different types in one list:
///
/// ```
/// use rift::Slice;
///
/// let (narrow, wide) = (vec![3.0_f32], [4.0_f64]);
/// assert_eq!(rift::global_gradient_norm([Slice::from(&narrow), Slice::from(&wide)])?, 5.0);
/// # Ok::<(), rift::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a>(pub(crate) rt_array, pub(crate) PhantomData<&'a [u8]>);

/// Floats that a call writes: the same as [`Slice`], from a mutable reference.
#[derive(Debug)]
pub struct SliceMut<'a>(pub(crate) rt_array, PhantomData<&'a mut [u8]>);

/// An array that the library only reads. An empty one is not null, so it does not count as absent.
pub(crate) fn readable<T: Element>(elements: &[T]) -> rt_array {
    array(elements.as_ptr().cast_mut(), elements.len())
}

pub(crate) fn writable<T: Element>(elements: &mut [T]) -> rt_array {
    array(elements.as_mut_ptr(), elements.len())
}

fn array<T: Element>(data: *mut T, length: usize) -> rt_array {
    rt_array { data: data.cast(), size: length as u64, dtype: T::DTYPE }
}

macro_rules! convert_from {
    ($container:ty $(, $length:ident)?) => {
        impl<'a, T: Float $(, const $length: usize)?> From<&'a $container> for Slice<'a> {
            fn from(elements: &'a $container) -> Self {
                Self(readable::<T>(elements), PhantomData)
            }
        }

        impl<'a, T: Float $(, const $length: usize)?> From<&'a mut $container> for Slice<'a> {
            fn from(elements: &'a mut $container) -> Self {
                Self::from(&*elements)
            }
        }

        impl<'a, T: Float $(, const $length: usize)?> From<&'a mut $container> for SliceMut<'a> {
            fn from(elements: &'a mut $container) -> Self {
                Self(writable::<T>(elements), PhantomData)
            }
        }
    };
}

convert_from!([T]);
convert_from!([T; N], N);
convert_from!(Vec<T>);
convert_from!(Box<[T]>);

// What comes of iterating over a borrowed list of slices.
convert_from!(&mut [T]);

impl<'a, T: Float> From<&'a &[T]> for Slice<'a> {
    fn from(elements: &'a &[T]) -> Self {
        Self::from(*elements)
    }
}

impl<'a> From<SliceMut<'a>> for Slice<'a> {
    fn from(slice: SliceMut<'a>) -> Self {
        Self(slice.0, PhantomData)
    }
}

/// Lets a type with raw pointers cross threads. The use must say why that is sound.
macro_rules! thread_safe {
    ($type:ty) => {
        // SAFETY: given where the macro is used.
        unsafe impl Send for $type {}
        // SAFETY: given where the macro is used.
        unsafe impl Sync for $type {}
    };
}
pub(crate) use thread_safe;

// SAFETY: they stand for `&[T]` and `&mut [T]`, of a `T` that is `Send` and `Sync`.
thread_safe!(Slice<'_>);
thread_safe!(SliceMut<'_>);
