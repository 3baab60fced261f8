//! What runs: the release, the instruction set and the threads.

use crate::error::{Error, Result, call, check_abi, copy_text, query};
use crate::sys;

/// The release of the librift that was loaded, such as `"0.1.0"`.
pub fn version() -> Result<String> {
    check_abi()?;
    // SAFETY: the text is static.
    Ok(unsafe { copy_text(sys::rt_version()) })
}

/// The kernels in use, such as `"avx2"`. The environment variable `RIFT_ISA` forces a set.
pub fn instruction_set() -> Result<String> {
    // SAFETY: the call writes one pointer, to static text.
    unsafe { query(|name| sys::rt_instruction_set(name)).map(|name| copy_text(name)) }
}

/// The most threads that a call uses.
pub fn thread_count() -> Result<usize> {
    // SAFETY: the call writes one integer.
    query(|count| unsafe { sys::rt_thread_count(count) }).map(|count| count as usize)
}

/// Limits the threads of every call in the process. 0, the default, follows OpenMP. Results never
/// depend on it.
pub fn set_thread_count(count: usize) -> Result<()> {
    let count = i32::try_from(count)
        .map_err(|_| Error::invalid(format!("the thread count is {count}, which is too many")))?;
    // SAFETY: any thread may call this, at any time.
    call(|| unsafe { sys::rt_set_thread_count(count) })
}
