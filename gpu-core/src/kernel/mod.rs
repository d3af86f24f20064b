//! Kernels: what they take, and how they get onto a device.

pub(crate) mod argument;
mod grid;
mod native;
mod signature;
pub(crate) mod simulation;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

pub use argument::{Argument, Arguments};
use gpu_wgsl::{BindingKind, Layout};
pub use grid::Grid;
use native::Requirement;
pub use native::{LaunchArgs, NativeKernel};
use signature::Expected;
pub use simulation::Simulation;

use crate::backend::{Access, Capability, KernelCode, Module, Parameter, ParameterKind};
use crate::error::error;
use crate::lock::lock;
use crate::table::{Table, Ticket};
use crate::{Device, Error, ErrorKind, Result};

/// A function that runs on a device. It belongs to no device, and is compiled for each on first use.
///
/// Write it in WGSL with [`Kernel::wgsl`], or declare CUDA code with [`NativeKernel`]. Clones share
/// the compiled code.
///
/// ```
/// # use gpu_core::{Grid, Kernel};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// const SCALE: &str = "
///     @group(0) @binding(0) var<uniform> a: f32;
///     @group(0) @binding(1) var<storage, read_write> x: array<f32>;
///     @compute @workgroup_size(64)
///     fn scale(@builtin(global_invocation_id) id: vec3u) {
///         if id.x < arrayLength(&x) { x[id.x] *= a; }
///     }";
///
/// let (scale, mut x) = (Kernel::wgsl(SCALE, "scale")?, stream.upload(&[1.0f32, 2.0])?);
/// stream.launch(&scale, Grid::threads(x.len()), (3.0f32, &mut x))?;
/// assert_eq!(stream.download(&x)?.wait()?, [3.0, 6.0]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Inner>);

struct Inner {
    code: Arc<KernelCode>,
    label: &'static str,
    /// One for each parameter.
    expected: Vec<Expected>,
    requirements: Vec<Requirement>,
    /// Whether arguments that pass the checks are enough to make a launch safe.
    checked: bool,
    loaded: Table<OnceLock<Loaded>>,
}

/// A kernel on one device.
pub(crate) struct Loaded {
    pub module: Arc<dyn Module>,
    /// The largest grid.
    pub groups: [u32; 3],
    /// Keeps this entry from being mistaken for a later device's.
    _device: Arc<Ticket>,
}

impl Kernel {
    /// The compute entry point `entry` of a WGSL source. It runs on every backend.
    ///
    /// A launch passes one argument for each binding of `@group(0)`, in order: a buffer or slice
    /// for a storage binding, and a value for a uniform.
    ///
    /// # Errors
    ///
    /// `Compile`, with the line and a caret.
    pub fn wgsl(source: &str, entry: &str) -> Result<Self> {
        Self::wgsl_with(source, entry, &[])
    }

    /// Like [`wgsl`](Self::wgsl), with values for the source's `override` constants.
    pub fn wgsl_with(source: &str, entry: &str, overrides: &[(&str, f64)]) -> Result<Self> {
        let program = gpu_wgsl::compile(source, entry, overrides).map_err(|cause| {
            Error::caused_by(
                ErrorKind::Compile,
                format_args!("kernel `{entry}` does not compile"),
                cause,
            )
        })?;
        let parameters = program.bindings().iter().map(|binding| {
            let layout = Layout::of(binding);
            Parameter {
                name: binding.name().to_owned(),
                kind: parameter_kind(binding.kind()),
                size: layout
                    .runtime_array()
                    .map_or(layout.size(), |array| array.stride()) as usize,
                with_length: false,
            }
        });
        let expected = program
            .bindings()
            .iter()
            .map(|binding| {
                Expected::new(
                    parameter_kind(binding.kind()),
                    None,
                    Some(Layout::of(binding)),
                )
            })
            .collect();
        let code = KernelCode {
            name: program.entry().into(),
            parameters: parameters.collect(),
            group_size: program.workgroup_size(),
            wgsl: Some(program),
            native: None,
        };
        Ok(Self::new(code, expected, Vec::new(), true))
    }

    fn new(
        code: KernelCode,
        expected: Vec<Expected>,
        requirements: Vec<Requirement>,
        checked: bool,
    ) -> Self {
        let label = intern(format!("kernel `{}`", code.name));
        Self(Arc::new(Inner {
            code: Arc::new(code),
            label,
            expected,
            requirements,
            checked,
            loaded: Table::default(),
        }))
    }

    /// The entry point's name.
    pub fn name(&self) -> &str {
        &self.code().name
    }

    /// The threads along each axis of a workgroup.
    #[inline]
    pub fn group_size(&self) -> [u32; 3] {
        self.code().group_size
    }

    /// The kernel as backends see it: its parameters and its source.
    #[inline]
    pub fn code(&self) -> &Arc<KernelCode> {
        &self.0.code
    }

    /// Compiles and loads the kernel for `device` now, so that the first launch need not.
    ///
    /// # Errors
    ///
    /// `Compile`, or `Unsupported` if the device lacks something that the kernel needs.
    pub fn load(&self, device: &Device) -> Result<()> {
        self.loaded(device).map(drop)
    }

    #[inline]
    pub(crate) fn label(&self) -> &'static str {
        self.0.label
    }

    #[inline]
    pub(crate) fn is_checked(&self) -> bool {
        self.0.checked
    }

    #[inline(always)]
    pub(crate) fn loaded(&self, device: &Device) -> Result<&Loaded> {
        let entry = self.0.loaded.get(device.opened().ticket.0);
        match entry.get() {
            Some(loaded) => Ok(loaded),
            None => self
                .load_on(device)
                .map(|loaded| entry.get_or_init(|| loaded)),
        }
    }

    #[cold]
    fn load_on(&self, device: &Device) -> Result<Loaded> {
        device.engine.lock().check_device(device.index)?;
        let (code, limits) = (self.code(), &device.info().limits);
        let native = code
            .native
            .as_ref()
            .filter(|_| device.supports(Capability::NativeKernels));
        let (shared_bytes, groups) = match (native, &code.wgsl) {
            (Some(native), _) => (native.shared_bytes, limits.native_groups),
            (None, Some(program)) if device.supports(Capability::Wgsl) => {
                if let Some(feature) = program
                    .features()
                    .iter()
                    .find(|&&feature| !device.supports(Capability::WgslFeature(feature)))
                {
                    return Err(error!(
                        Unsupported,
                        "{self} uses {feature}, which {device} lacks"
                    ));
                }
                (program.workgroup_memory(), [u32::MAX; 3])
            }
            (None, Some(_)) => {
                return Err(error!(
                    Unsupported,
                    "{device} cannot run WGSL, so not {self}"
                ));
            }
            (None, None) => {
                return Err(error!(
                    Unsupported,
                    "{device} cannot run native code; give {self} a WGSL `twin`"
                ));
            }
        };

        let of_kind = |value| {
            code.parameters
                .iter()
                .filter(move |parameter| (parameter.kind == ParameterKind::Value) == value)
        };
        let size = code.group_size.map(u64::from);
        let demands = [
            (
                "threads in a workgroup",
                size.iter()
                    .fold(1, |all: u64, &axis| all.saturating_mul(axis)),
                limits.group_threads.into(),
            ),
            ("threads along x", size[0], limits.group_size[0].into()),
            ("threads along y", size[1], limits.group_size[1].into()),
            ("threads along z", size[2], limits.group_size[2].into()),
            (
                "bytes of shared memory",
                shared_bytes.into(),
                limits.shared_bytes.into(),
            ),
            (
                "buffers",
                of_kind(false).count() as u64,
                limits.bindings.into(),
            ),
            (
                "bytes in one value",
                of_kind(true)
                    .map(|parameter| parameter.size as u64)
                    .max()
                    .unwrap_or(0),
                limits.value_bytes,
            ),
        ];
        if let Some((what, needed, limit)) = demands
            .into_iter()
            .find(|(_, needed, limit)| needed > limit)
        {
            return Err(error!(
                Unsupported,
                "{self} needs {needed} {what}, but the limit of {device} is {limit}"
            ));
        }
        // WGSL numbers the threads along an axis with a `u32`.
        let addressable = |axis: usize| ((1 << 32) / size[axis]).min(groups[axis].into()) as u32;
        let groups = if code.wgsl.is_some() {
            std::array::from_fn(addressable)
        } else {
            groups
        };
        // SAFETY: the code is this kernel's own.
        let module = device.reporting(unsafe { device.raw().load(&self.0.code) })?;
        crate::profile::loaded(&module, &self.0.code);
        Ok(Loaded {
            module,
            groups,
            _device: device.opened().ticket.clone(),
        })
    }
}

fn parameter_kind(binding: BindingKind) -> ParameterKind {
    match binding {
        BindingKind::Uniform => ParameterKind::Value,
        BindingKind::Read => ParameterKind::Buffer(Access::Read),
        _ => ParameterKind::Buffer(Access::Write),
    }
}

/// Keeps one copy of each label for good, so that the tracker stores them with no reference count.
fn intern(label: String) -> &'static str {
    static LABELS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut labels = lock(&LABELS);
    let label = labels
        .get(label.as_str())
        .copied()
        .unwrap_or_else(|| label.leak());
    labels.insert(label);
    label
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.name())
            .field("parameters", &self.code().parameters)
            .finish()
    }
}
