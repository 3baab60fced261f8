//! Making an optimizer.

use std::{iter, ptr};

use crate::error::{Result, c_string, call, query};
use crate::{Group, Optimizer, Options, Shaped, sys};

impl Optimizer {
    /// An optimizer for these named values, with fresh state. The values are checked, and
    /// their shapes and types noted, but they are not kept.
    ///
    /// # Errors
    ///
    /// Refuses an empty list; a name that is empty, repeated or holds a NUL; values that overlap or
    /// are not finite; and options that are out of range.
    pub fn new<'a>(
        values: impl IntoIterator<Item = (impl Into<String>, impl Into<Shaped<'a>>)>,
        options: &Options,
    ) -> Result<Self> {
        Self::with_groups([Group::new(values)], options)
    }

    /// The same for [`Group`]s with options of their own. A step takes the first group's
    /// parameters, then the second's, and so on.
    pub fn with_groups<'a>(
        groups: impl IntoIterator<Item = Group<'a>>,
        options: &Options,
    ) -> Result<Self> {
        options.initialized.clone()?;
        let list = ParameterList::new()?;
        let own = options.named.iter().map(|(name, &value)| (name.clone(), value));
        let mut given: Vec<_> = own.map(|option| (sys::RT_ALL_GROUPS as u64, option)).collect();
        let (mut group_count, mut names) = (0, Vec::new());
        for group in groups {
            for (name, value) in group.values {
                list.add(&name, &value, group_count)?;
                names.push(name);
            }
            given.extend(group.overrides.into_iter().map(|option| (group_count, option)));
            group_count += 1;
        }
        let texts = given.iter().map(|(_, (name, _))| c_string("the option", name.as_bytes()));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        let overrides: Vec<_> = iter::zip(given, &texts)
            .map(|((group, (_, value)), name)| sys::rt_override {
                group,
                option: name.as_ptr(),
                value,
            })
            .collect();
        let spill = options.state_spill.as_ref().map(|path| path.as_os_str().as_encoded_bytes());
        let spill = spill.map(|path| c_string("state_spill", path)).transpose()?;
        let raw = sys::rt_adam_options {
            group_count,
            overrides: overrides.as_ptr(),
            override_count: overrides.len() as u64,
            state_spill: spill.as_ref().map_or(ptr::null(), |path| path.as_ptr()),
            ..options.raw
        };
        // SAFETY: the values are borrowed for `'a`, and this call only reads them. What `raw`
        // points at is alive.
        let handle = query(|handle| unsafe { sys::rt_adam_create(list.0, &raw, handle) })?;
        let table = || vec![sys::rt_array::default(); names.len()].into_boxed_slice();
        Ok(Self {
            handle,
            values: table(),
            gradients: table(),
            absent: table(),
            names,
            products: None,
        })
    }
}

struct ParameterList(*mut sys::rt_parameter_list);

impl ParameterList {
    fn new() -> Result<Self> {
        // SAFETY: the call writes one pointer.
        query(|list| unsafe { sys::rt_parameter_list_create(list) }).map(Self)
    }

    fn add(&self, name: &str, value: &Shaped<'_>, group: u64) -> Result<()> {
        let name = c_string("the name", name.as_bytes())?;
        let parameter = sys::rt_parameter {
            struct_size: size_of::<sys::rt_parameter>() as u64,
            name: name.as_ptr(),
            value: value.elements.0,
            rank: value.shape.len() as u64,
            shape: value.shape.as_ptr(),
            group,
            ..Default::default()
        };
        // SAFETY: the list is alive. It copies the name and the shape, and does not read the value.
        call(|| unsafe { sys::rt_parameter_list_add(self.0, &parameter) })
    }
}

impl Drop for ParameterList {
    fn drop(&mut self) {
        // SAFETY: the list is ours alone, and is not used again.
        unsafe { sys::rt_parameter_list_release(self.0) };
    }
}
