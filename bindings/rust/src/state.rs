//! Exporting and loading an optimizer's state.

use std::collections::BTreeMap;
use std::slice;

use crate::error::{Error, ErrorKind, Result, c_string, call, copy_text, query};
use crate::float::Element;
use crate::slice::{readable, writable};
use crate::{Bf16, F16, Optimizer, sys};

/// A copy of an optimizer's state. It is the same for every kind of storage.
///
/// | Key | Holds |
/// |---|---|
/// | `step` | One `i64` |
/// | `step.<name>` | One `i64`, only for a parameter that has missed steps |
/// | `mode` | One `i64`, only for a rule that has a [`Mode`](crate::Mode) |
/// | `<number>.<name>` | One `f64` for each running number of the rule, such as `ema_count` |
/// | `<slot>.<name>` | A number per element, for each slot of the rule, such as `exp_avg` |
/// | `<slot>_scale.<name>` | With int8 state, an `i16` per block |
/// | `remainder.<name>` | For a 16-bit value, what its rounding left out |
pub type State = BTreeMap<String, StateArray>;

macro_rules! state_array {
    ($($variant:ident($type:ty) = $name:literal,)*) => {
        /// One entry of a [`State`].
        ///
        /// To keep it in a file, store its [`dtype`](Self::dtype) and its bytes:
        ///
        /// ```
        /// use rift::StateArray;
        ///
        /// let array = StateArray::F32(vec![1.0, 2.0]);
        /// assert_eq!((array.dtype(), array.as_bytes().len()), ("F32", 8));
        /// assert_eq!(StateArray::from_bytes(array.dtype(), array.as_bytes())?, array);
        /// # Ok::<(), rift::Error>(())
        /// ```
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum StateArray {
            $(#[doc = concat!("The dtype `", $name, "`.")] $variant(Vec<$type>),)*
        }

        impl StateArray {
            /// The type of the elements, by the name that safetensors gives it.
            pub fn dtype(&self) -> &'static str {
                match self { $(Self::$variant(_) => $name,)* }
            }

            /// The elements, in the machine's byte order.
            pub fn as_bytes(&self) -> &[u8] {
                match self { $(Self::$variant(elements) => bytes_of(elements),)* }
            }

            /// Copies elements out of bytes, which need not be aligned. An unknown `dtype`, or a
            /// part of an element, is an error.
            pub fn from_bytes(dtype: &str, bytes: &[u8]) -> Result<Self> {
                match dtype {
                    $($name => elements_of(bytes).map(Self::$variant),)*
                    _ => Err(Error::invalid(format!("state has no dtype {dtype:?}"))),
                }
            }

            fn zeros_like(array: sys::rt_array) -> Result<Self> {
                match array.dtype {
                    $(<$type>::DTYPE => Ok(Self::$variant(zeros(array.size as usize))),)*
                    dtype => Err(Error::new(
                        ErrorKind::IncompatibleLibrary,
                        format!("librift has state of type {dtype}, which this crate lacks"),
                    )),
                }
            }

            fn readable(&self) -> sys::rt_array {
                match self { $(Self::$variant(elements) => readable(elements),)* }
            }

            fn writable(&mut self) -> sys::rt_array {
                match self { $(Self::$variant(elements) => writable(elements),)* }
            }
        }
    };
}

state_array! {
    F32(f32) = "F32",
    F64(f64) = "F64",
    Bf16(Bf16) = "BF16",
    F16(F16) = "F16",
    I64(i64) = "I64",
    I16(i16) = "I16",
    I8(i8) = "I8",
    U8(u8) = "U8",
}

fn zeros<T: Element>(length: usize) -> Vec<T> {
    vec![T::default(); length]
}

fn bytes_of<T: Element>(elements: &[T]) -> &[u8] {
    // SAFETY: an `Element` has no padding.
    unsafe { slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) }
}

fn elements_of<T: Element>(bytes: &[u8]) -> Result<Vec<T>> {
    let (length, width) = (bytes.len(), size_of::<T>());
    if length % width != 0 {
        return Err(Error::invalid(format!("{length} bytes are not whole elements of {width}")));
    }
    let mut elements = zeros::<T>(length / width);
    // SAFETY: `elements` is `length` bytes long, and any bits are an `Element`.
    unsafe { bytes.as_ptr().copy_to_nonoverlapping(elements.as_mut_ptr().cast(), length) };
    Ok(elements)
}

impl Optimizer {
    /// Copies the state out. A run that resumes from it and from the [`guard`](Self::guard) is bit
    /// for bit one that never stopped.
    ///
    /// ```
    /// use rift::{Optimizer, Options, Parameter};
    ///
    /// let mut w = [1.0_f32, 2.0];
    /// let mut optimizer = Optimizer::new([("w", &w)], &Options::adam())?;
    /// optimizer.step([Parameter::new(&mut w, &mut [0.5_f32, 0.5])])?;
    /// let state = optimizer.state()?;
    /// assert!(state.keys().eq(["exp_avg.w", "exp_avg_sq.w", "step"]));
    ///
    /// let mut resumed = Optimizer::new([("w", &w)], &Options::adam())?;
    /// resumed.load_state(&state)?;
    /// resumed.set_guard(optimizer.guard())?;
    /// assert_eq!(resumed.step_count(), 1);
    /// # Ok::<(), rift::Error>(())
    /// ```
    pub fn state(&self) -> Result<State> {
        // SAFETY: the handle is alive.
        let count = query(|count| unsafe { sys::rt_adam_state_entry_count(self.handle, count) })?;
        (0..count).map(|index| self.state_entry(index)).collect()
    }

    fn state_entry(&self, index: u64) -> Result<(String, StateArray)> {
        let struct_size = size_of::<sys::rt_state_entry>() as u64;
        let mut entry = sys::rt_state_entry { struct_size, ..Default::default() };
        // SAFETY: the handle is alive.
        call(|| unsafe { sys::rt_adam_state_entry(self.handle, index, &mut entry) })?;
        let mut array = StateArray::zeros_like(entry.array)?;
        // SAFETY: the key lasts until a step, load or release, none of which `&self` allows.
        unsafe {
            call(|| sys::rt_adam_read_state(self.handle, entry.key, &array.writable()))?;
            Ok((copy_text(entry.key), array))
        }
    }

    /// Replaces the whole state. State of another precision is converted. The guard's reference
    /// starts afresh.
    ///
    /// # Errors
    ///
    /// Refuses missing or unknown keys, wrong lengths, numbers that are not finite, and negative
    /// counts or second moments. The old state then stays.
    pub fn load_state(&mut self, state: &State) -> Result<()> {
        let keys = state.keys().map(|key| c_string("the key", key.as_bytes()));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let texts: Vec<_> = keys.iter().map(|key| key.as_ptr()).collect();
        let arrays: Vec<_> = state.values().map(StateArray::readable).collect();
        let count = arrays.len() as u64;
        // SAFETY: both tables have `count` entries, whose contents are alive and only read.
        call(|| unsafe {
            sys::rt_adam_load_state(self.handle, texts.as_ptr(), arrays.as_ptr(), count)
        })
    }
}
