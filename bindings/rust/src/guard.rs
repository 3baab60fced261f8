//! The guard against spikes, and what an optimizer can say about bad gradients.

use std::ptr;

use crate::error::{Error, Result, c_string, call, copy_text};
use crate::{Optimizer, sys};

/// What an optimizer remembers of spikes and skipped steps.
///
/// Without a maximum norm, a step whose norm is over [`spike_factor`](crate::Options::spike_factor)
/// times the reference is scaled down to the reference. The guard first sees 20 norms above 0.
///
/// ```
/// use rift::{Optimizer, Options, Parameter};
///
/// let mut w = [0.0_f32];
/// let mut optimizer = Optimizer::new([("w", &w)], &Options::sgd().learning_rate(1.0))?;
/// for _ in 0..20 {
///     optimizer.step([Parameter::new(&mut w, &mut [1.0_f32])])?;
/// }
/// let stats = optimizer.step([Parameter::new(&mut w, &mut [1024.0_f32])])?;
/// assert_eq!((stats.is_spike, w, optimizer.guard().spike_count), (true, [-21.0], 1));
/// # Ok::<(), rift::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Guard {
    /// The largest recent norm. It fades by 0.999 with each step, and doubles after a spike.
    pub reference: f64,
    /// The steps with a norm above 0 since the reference started afresh.
    pub measured_steps: u64,
    /// The spikes so far.
    pub spike_count: u64,
    /// The steps that were skipped since one was last taken.
    pub consecutive_skips: u64,
}

const GUARD_SIZE: u64 = size_of::<sys::rt_guard>() as u64;

impl Optimizer {
    /// The guard as it stands. Save it with the [`state`](Self::state).
    pub fn guard(&self) -> Guard {
        let mut raw = sys::rt_guard { struct_size: GUARD_SIZE, ..Default::default() };
        // SAFETY: the handle is alive, and the size is the struct's.
        call(|| unsafe { sys::rt_adam_get_guard(self.handle, &mut raw) })
            .expect("only a null pointer fails");
        Guard {
            reference: raw.reference,
            measured_steps: raw.measured_steps as u64,
            spike_count: raw.spike_count as u64,
            consecutive_skips: raw.consecutive_skips as u64,
        }
    }

    /// Restores a guard. Call it after [`load_state`](Self::load_state), which starts the reference
    /// afresh.
    ///
    /// # Errors
    ///
    /// Refuses a reference that is negative or not finite, or 0 although steps were measured.
    pub fn set_guard(&mut self, guard: Guard) -> Result<()> {
        let signed = |count: u64| {
            let too_large = |_| Error::invalid(format!("the guard's count {count} is too large"));
            i64::try_from(count).map_err(too_large)
        };
        let raw = sys::rt_guard {
            struct_size: GUARD_SIZE,
            reference: guard.reference,
            measured_steps: signed(guard.measured_steps)?,
            spike_count: signed(guard.spike_count)?,
            consecutive_skips: signed(guard.consecutive_skips)?,
        };
        // SAFETY: the handle is alive, and the size is the struct's.
        call(|| unsafe { sys::rt_adam_set_guard(self.handle, &raw) })
    }

    /// Each parameter's name and the L2 norm of its gradient before clipping, as the latest step
    /// found it, whether that was taken, was skipped or failed. It is 0 for an absent gradient, not
    /// finite for a bad one, and NaN with [`Validation::None`](crate::Validation::None).
    pub fn gradient_norms(&self) -> Vec<(&str, f64)> {
        let mut norms = vec![0.0; self.names.len()];
        let (room, count) = (norms.as_mut_ptr(), norms.len() as u64);
        // SAFETY: the handle is alive, and there is room for `count` norms. No gradient is read.
        call(|| unsafe { sys::rt_adam_gradient_norms(self.handle, room, count) })
            .expect("there is one norm per parameter");
        self.names.iter().map(String::as_str).zip(norms).collect()
    }

    /// Why the latest skipped step was skipped, if any was.
    pub fn explain_skip(&self) -> Option<String> {
        let mut text = ptr::null();
        // SAFETY: the handle is alive, and the text is copied before the next call.
        let text = unsafe {
            call(|| sys::rt_adam_explain_skip(self.handle, &mut text))
                .expect("only a null pointer fails");
            copy_text(text)
        };
        (!text.is_empty()).then_some(text)
    }
}

/// Says how many of these named norms are not finite, and where the good ones end and the bad ones
/// begin. List them in the order of the forward pass.
///
/// ```
/// let text = rift::explain_gradient_norms([("a", f64::NAN), ("b", f64::NAN), ("c", 0.5)])?;
/// assert!(text.ends_with("the good ones end at 'c' and the bad ones begin at 'b'"));
/// # Ok::<(), rift::Error>(())
/// ```
pub fn explain_gradient_norms<'a>(
    norms: impl IntoIterator<Item = (&'a str, f64)>,
) -> Result<String> {
    let (names, norms): (Vec<_>, Vec<_>) = norms.into_iter().unzip();
    let names = names.iter().map(|name| c_string("the name", name.as_bytes()));
    let names = names.collect::<Result<Vec<_>>>()?;
    let texts: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let (count, mut text) = (norms.len() as u64, ptr::null());
    // SAFETY: both tables have `count` entries, and the text is copied before the next call.
    unsafe {
        call(|| sys::rt_explain_gradient_norms(texts.as_ptr(), norms.as_ptr(), count, &mut text))?;
        Ok(copy_text(text))
    }
}
