//! The arguments of a kernel.

use crate::Layout;

/// How a kernel receives an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BindingKind {
    /// `var<storage, read>`: a buffer that is only read.
    Read,
    /// `var<storage, read_write>`: a buffer that may be written.
    ReadWrite,
    /// `var<uniform>`: a value, as bytes in WGSL's layout.
    Uniform,
}

/// One storage or uniform variable of `@group(0)`.
#[derive(Clone, Debug)]
pub struct Binding {
    pub(crate) name: String,
    pub(crate) number: u32,
    pub(crate) kind: BindingKind,
    pub(crate) layout: Layout,
    pub(crate) used: bool,
}

impl Binding {
    /// The variable's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number in `@binding(..)`. Numbers rise, and may have gaps.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its address space and access mode.
    pub fn kind(&self) -> BindingKind {
        self.kind
    }

    /// Whether the entry point refers to it. An unused binding still takes an argument, so that
    /// editing a kernel's body does not change its signature. The exception is in
    /// [`Program::bindings`](crate::Program::bindings).
    pub fn is_used(&self) -> bool {
        self.used
    }
}
