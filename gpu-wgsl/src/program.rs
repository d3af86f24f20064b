//! A checked kernel.

use std::fmt;
use std::sync::Arc;

use crate::front::{self, Checked};
use crate::{Binding, Capability, Error};

/// One compute entry point of a WGSL source, validated and with its overrides fixed.
///
/// Clones share everything.
#[derive(Clone)]
pub struct Program(pub(crate) Arc<Checked>);

impl Program {
    /// Checks `source` and selects the compute entry point named `entry`.
    pub fn new(source: &str, entry: &str) -> Result<Self, Error> {
        Self::with_overrides(source, entry, &[])
    }

    /// Like [`new`](Self::new), with values for `override` constants, by name or by `@id`.
    ///
    /// A value must fit its constant's type: a whole number for an integer, 0 or 1 for a `bool`.
    pub fn with_overrides(
        source: &str,
        entry: &str,
        overrides: &[(&str, f64)],
    ) -> Result<Self, Error> {
        front::check(source, entry, overrides).map(|checked| Self(Arc::new(checked)))
    }

    /// The entry point's name.
    pub fn entry(&self) -> &str {
        &self.0.entry().name
    }

    /// The source as naga takes it, with the same line numbers: no byte-order mark, only `\n` for
    /// line ends, and no `enable subgroups;`, which naga neither needs nor knows. Conversions that
    /// naga would miscompile are spelt out.
    pub fn source(&self) -> &str {
        &self.0.portable().source
    }

    /// The given override values, keyed as WebGPU keys them: by `@id` if there is one, else by name.
    pub fn overrides(&self) -> &[(String, f64)] {
        &self.0.overrides
    }

    /// Invocations in a workgroup, along x, y and z.
    pub fn workgroup_size(&self) -> [u32; 3] {
        self.0.entry().workgroup_size
    }

    /// Bytes of `workgroup` variables, each rounded up to 16 as WebGPU counts them.
    pub fn workgroup_memory(&self) -> u32 {
        self.0.workgroup_memory
    }

    /// What the entry point needs from a device.
    pub fn capabilities(&self) -> &[Capability] {
        &self.0.capabilities
    }

    /// The storage and uniform variables of `@group(0)` by rising `@binding`: a launch's arguments.
    ///
    /// If two of the source's variables share a number, these are only those that this entry point uses.
    pub fn bindings(&self) -> &[Binding] {
        &self.0.bindings
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program")
            .field("entry", &self.entry())
            .field("workgroup_size", &self.workgroup_size())
            .field("bindings", &self.bindings())
            .finish_non_exhaustive()
    }
}
