//! Parameters that share options.

use crate::Shaped;
use crate::setting::Setting;

/// Named values, with the options in which they differ from the optimizer.
///
/// ```
/// use rift::{Group, Optimizer, Options, setting};
///
/// let (weights, biases) = (vec![0.5_f32; 6], vec![0.0_f32; 2]);
/// let groups = [
///     Group::new([("weights", &weights)]),
///     Group::new([("biases", &biases)])
///         .with(setting::WEIGHT_DECAY, 0.0)
///         .with(setting::LEARNING_RATE_SCALE, 2.0),
/// ];
/// let mut optimizer = Optimizer::with_groups(groups, &Options::adamw())?;
/// optimizer.set_learning_rate(0.25)?;
/// assert_eq!(optimizer.get_in_group(1, setting::LEARNING_RATE)?, 0.5);
/// # Ok::<(), rift::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Group<'a> {
    pub(crate) values: Vec<(String, Shaped<'a>)>,
    pub(crate) overrides: Vec<(String, f64)>,
}

impl<'a> Group<'a> {
    /// A group that follows the optimizer's options.
    pub fn new(
        values: impl IntoIterator<Item = (impl Into<String>, impl Into<Shaped<'a>>)>,
    ) -> Self {
        let values = values.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self { values: values.collect(), overrides: Vec::new() }
    }

    /// Gives the group its own value of an option.
    pub fn with<T>(self, setting: Setting<T>, value: T) -> Self {
        self.with_named(setting.name(), (setting.encode)(value))
    }

    /// The same by the option's name, as for [`Options::with_named`](crate::Options::with_named).
    pub fn with_named(mut self, name: impl Into<String>, value: f64) -> Self {
        self.overrides.push((name.into(), value));
        self
    }
}
