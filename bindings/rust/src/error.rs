//! Errors, and the one way in which the crate calls the library.

use std::ffi::{CStr, CString, c_char};
use std::fmt;

use crate::sys;

/// The result of a call into the library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It has changed nothing.
///
/// ```
/// use rift::{ErrorKind, Optimizer, Options};
///
/// let error = Optimizer::new([("w", &[0.0, f32::NAN])], &Options::adam()).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NonFinite);
/// assert_eq!(error.to_string(), "element 1 of the value of 'w' is nan");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A length, name, option or state is wrong.
    InvalidArgument,
    /// An input holds a NaN or an infinity.
    NonFinite,
    /// A result, the norm or a counter does not fit its type.
    Overflow,
    /// The library could not allocate.
    OutOfMemory,
    /// The CPU lacks the instruction set that `RIFT_ISA` names.
    BackendUnavailable,
    /// The librift that was loaded is not one that this crate can call.
    IncompatibleLibrary,
    /// A failure that this crate has no name for.
    Other,
}

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause in words, which is also what `Display` prints.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message }
    }

    pub(crate) fn invalid(message: String) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    fn latest(status: sys::rt_status) -> Self {
        let kind = match status {
            sys::RT_ERROR_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
            sys::RT_ERROR_NONFINITE => ErrorKind::NonFinite,
            sys::RT_ERROR_OVERFLOW => ErrorKind::Overflow,
            sys::RT_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            sys::RT_ERROR_BACKEND_UNAVAILABLE => ErrorKind::BackendUnavailable,
            _ => ErrorKind::Other,
        };
        // SAFETY: the message is valid until this thread next calls the library.
        Self::new(kind, unsafe { copy_text(sys::rt_last_error()) })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes a call, unless the library has another ABI, which could give it any meaning.
pub(crate) fn call(function: impl FnOnce() -> sys::rt_status) -> Result<()> {
    check_abi()?;
    match function() {
        sys::RT_OK => Ok(()),
        status => Err(Error::latest(status)),
    }
}

/// Makes a call that writes one result.
pub(crate) fn query<T: Default>(function: impl FnOnce(&mut T) -> sys::rt_status) -> Result<T> {
    let mut result = T::default();
    call(|| function(&mut result))?;
    Ok(result)
}

pub(crate) fn check_abi() -> Result<()> {
    // SAFETY: every ABI has this function, with this signature.
    let (found, needed) = (unsafe { sys::rt_abi_version() }, sys::RT_ABI_VERSION as u32);
    if found == needed {
        return Ok(());
    }
    let message = format!("librift has ABI version {found}, but this crate needs {needed}");
    Err(Error::new(ErrorKind::IncompatibleLibrary, message))
}

pub(crate) fn c_string(role: &str, text: &[u8]) -> Result<CString> {
    CString::new(text).map_err(|_| {
        let text = String::from_utf8_lossy(text);
        Error::invalid(format!("{role} {text:?} holds a NUL byte"))
    })
}

/// Lossy, since a message may cut a long name inside a character.
///
/// # Safety
///
/// `text` must point at a C string.
pub(crate) unsafe fn copy_text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
