//! An optimizer's options and counters.

use crate::error::{Error, Result, call, query};
use crate::setting::{self, Setting};
use crate::{Optimizer, sys};

const ALL_GROUPS: i64 = sys::RT_ALL_GROUPS as i64;

type Getter<T> = unsafe extern "C" fn(*mut sys::rt_adam, *mut T) -> sys::rt_status;

impl Optimizer {
    /// The optimizer's own value of a [`setting`]. One of another rule is an error.
    pub fn get<T>(&self, setting: Setting<T>) -> Result<T> {
        self.read(ALL_GROUPS, setting)
    }

    /// Changes a [`setting`] for every group that has no value of its own.
    ///
    /// # Errors
    ///
    /// Refuses a value that is out of range, and one that needs state that the optimizer was made
    /// without, such as a first momentum.
    pub fn set<T>(&mut self, setting: Setting<T>, value: T) -> Result<()> {
        self.write(ALL_GROUPS, setting, value)
    }

    /// The value of a [`setting`] that a group steps with. Groups count from 0.
    pub fn get_in_group<T>(&self, group: usize, setting: Setting<T>) -> Result<T> {
        self.read(group_number(group)?, setting)
    }

    /// Gives a group its own value of a [`setting`].
    pub fn set_in_group<T>(&mut self, group: usize, setting: Setting<T>, value: T) -> Result<()> {
        self.write(group_number(group)?, setting, value)
    }

    /// The rate, before any group's scale.
    pub fn learning_rate(&self) -> f64 {
        self.get(setting::LEARNING_RATE).expect("every rule has a learning rate")
    }

    /// Changes the rate, which must be finite and at least 0. Groups keep their ratios.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.set(setting::LEARNING_RATE, rate)
    }

    /// How many parameters a step takes.
    pub fn parameter_count(&self) -> usize {
        self.values.len()
    }

    /// The successful steps so far.
    pub fn step_count(&self) -> u64 {
        self.property(sys::rt_adam_step_count) as u64
    }

    /// The steps that [`OnNonFinite::Skip`](crate::OnNonFinite::Skip) passed over.
    pub fn skipped_step_count(&self) -> u64 {
        self.property(sys::rt_adam_skipped_step_count) as u64
    }

    /// The steps that could not be proved safe, and took the slower path in `f64`. Ordinary
    /// training has none.
    pub fn slow_step_count(&self) -> u64 {
        self.property(sys::rt_adam_slow_step_count) as u64
    }

    /// The pages of all parameters; 0 for contiguous state.
    pub fn state_page_count(&self) -> u64 {
        self.property(sys::rt_adam_state_page_count)
    }

    /// The bytes of the state, without padding.
    pub fn state_payload_bytes(&self) -> u64 {
        self.property(sys::rt_adam_state_payload_bytes)
    }

    fn property<T: Default>(&self, getter: Getter<T>) -> T {
        // SAFETY: the handle is alive, and a getter writes one `T`.
        query(|value| unsafe { getter(self.handle, value) }).expect("only a null pointer fails")
    }

    fn read<T>(&self, group: i64, setting: Setting<T>) -> Result<T> {
        let name = setting.name.as_ptr();
        // SAFETY: the handle is alive, and the name is a C string.
        query(|value| unsafe { sys::rt_adam_get_option(self.handle, group, name, value) })
            .map(setting.decode)
    }

    fn write<T>(&mut self, group: i64, setting: Setting<T>, value: T) -> Result<()> {
        let (name, value) = (setting.name.as_ptr(), (setting.encode)(value));
        // SAFETY: the handle is alive, and the name is a C string.
        call(|| unsafe { sys::rt_adam_set_option(self.handle, group, name, value) })
    }
}

/// A cast would turn `usize::MAX` into `ALL_GROUPS`.
fn group_number(group: usize) -> Result<i64> {
    i64::try_from(group).map_err(|_| Error::invalid(format!("there is no group {group}")))
}
