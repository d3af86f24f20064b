use std::any::Any;
use std::borrow::Cow;
use std::fmt::{self, Debug};
use std::sync::Arc;

use super::Access;
use crate::{Result, Simulation};

/// A kernel that is ready to launch on one device.
///
/// It may be dropped while its launches still run, and may outlive its device's other objects.
pub trait Module: Any + Debug + Send + Sync {}

/// All that is known of a kernel. It has native code, a WGSL program, or both.
#[derive(Debug)]
#[non_exhaustive]
pub struct KernelCode {
    /// The entry point's name.
    pub name: Arc<str>,
    /// What a launch passes, in order.
    pub parameters: Vec<Parameter>,
    /// The threads along each axis of a workgroup.
    pub group_size: [u32; 3],
    /// The WGSL program, or a native kernel's twin. Its bindings are the parameters.
    pub wgsl: Option<gpu_wgsl::Program>,
    /// The native code. A device that can run it prefers it to the twin.
    pub native: Option<NativeCode>,
}

/// One parameter of a kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name, for reports.
    pub name: String,
    /// Whether it is a value or a buffer.
    pub kind: ParameterKind,
    /// The bytes of the value, or of one element of the buffer.
    pub size: usize,
    /// Whether native code takes the buffer's element count, as a `size_t`, after its pointer.
    pub with_length: bool,
}

/// Whether a [`Parameter`] is a value or a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParameterKind {
    /// Passed by value.
    Value,
    /// Device memory.
    Buffer(Access),
}

/// The native half of a kernel.
#[derive(Clone)]
#[non_exhaustive]
pub struct NativeCode {
    /// The code.
    pub source: NativeSource,
    /// Flags for the compiler, if the code needs compiling.
    pub options: Vec<String>,
    /// The dynamic shared memory of a workgroup, in bytes.
    pub shared_bytes: u32,
    /// What the kernel does, in Rust, for simulators.
    pub simulate: Option<Simulate>,
}

/// A whole launch of a native kernel, done on the host.
pub type Simulate = Arc<dyn Fn(&Simulation<'_>) -> Result<()> + Send + Sync>;

impl Debug for NativeCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NativeCode")
            .field("shared_bytes", &self.shared_bytes)
            .finish_non_exhaustive()
    }
}

/// Native code, in one of the forms that a vendor's tools take.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NativeSource {
    /// CUDA C++.
    Cuda(Cow<'static, str>),
    /// PTX text.
    Ptx(Cow<'static, str>),
    /// A cubin or a fatbin.
    Cubin(Cow<'static, [u8]>),
}
