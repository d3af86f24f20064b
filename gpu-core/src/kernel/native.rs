//! Kernels in a vendor's own language.

use std::any::TypeId;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::argument::{Data, Passed, Type};
use super::signature::Expected;
use super::{Kernel, Simulation, parameter_kind};
use crate::backend::{Access, KernelCode, NativeCode, NativeSource, Parameter, ParameterKind};
use crate::error::error;
use crate::{Result, Scalar};

/// The declaration of a kernel in CUDA C++, PTX or a cubin.
///
/// List the parameters in the order of the code's own. A buffer reaches the code as a pointer.
///
/// ```
/// use gpu_core::NativeKernel;
///
/// const SCALE: &str = r#"
///     extern "C" __global__ void scale(float a, float* x, size_t n) {
///         size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
///         if (i < n) x[i] *= a;
///     }"#;
/// let declaration = NativeKernel::cuda(SCALE, "scale")
///     .value::<f32>("a")
///     .writes::<f32>("x")
///     .with_length()
///     .group_size([256, 1, 1])
///     .simulate(|launch| {
///         let a: f32 = launch.value("a")?;
///         launch.update::<f32>("x")?.iter_mut().for_each(|x| *x *= a);
///         Ok(())
///     });
/// // SAFETY: the parameters are the code's, and it touches only x[0..n].
/// let scale = unsafe { declaration.declare() }?;
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[must_use = "a declaration does nothing until `declare` is called"]
pub struct NativeKernel {
    entry: Arc<str>,
    native: NativeCode,
    parameters: Vec<(Parameter, Type)>,
    group_size: [u32; 3],
    requirements: Vec<Requirement>,
    twin: Option<Kernel>,
    misplaced_length: bool,
}

pub(super) struct Requirement {
    text: String,
    holds: Box<Predicate>,
}

type Predicate = dyn Fn(&LaunchArgs<'_>) -> Result<bool> + Send + Sync;

impl NativeKernel {
    /// The `__global__` function `entry` of CUDA C++ source, which is compiled on first use and
    /// cached on disk. `entry` may name an instance of a template, such as `scale<float>`.
    pub fn cuda(source: impl Into<Cow<'static, str>>, entry: &str) -> Self {
        Self::new(NativeSource::Cuda(source.into()), entry)
    }

    /// The entry `entry` of PTX text.
    pub fn ptx(source: impl Into<Cow<'static, str>>, entry: &str) -> Self {
        Self::new(NativeSource::Ptx(source.into()), entry)
    }

    /// The entry `entry` of a cubin or a fatbin.
    pub fn cubin(image: impl Into<Cow<'static, [u8]>>, entry: &str) -> Self {
        Self::new(NativeSource::Cubin(image.into()), entry)
    }

    fn new(source: NativeSource, entry: &str) -> Self {
        Self {
            entry: entry.into(),
            native: NativeCode {
                source,
                options: Vec::new(),
                shared_bytes: 0,
                simulate: None,
            },
            parameters: Vec::new(),
            group_size: [256, 1, 1],
            requirements: Vec::new(),
            twin: None,
            misplaced_length: false,
        }
    }

    fn parameter(mut self, name: &str, kind: ParameterKind, ty: Type) -> Self {
        self.parameters.push((
            Parameter {
                name: name.to_owned(),
                kind,
                size: ty.size,
                with_length: false,
            },
            ty,
        ));
        self
    }

    /// Adds a parameter that is passed by value.
    pub fn value<T: Scalar>(self, name: &str) -> Self {
        self.parameter(name, ParameterKind::Value, Type::value::<T>())
    }

    /// Adds a buffer that the kernel only reads.
    pub fn reads<T: Pod>(self, name: &str) -> Self {
        self.parameter(
            name,
            ParameterKind::Buffer(Access::Read),
            Type::element::<T>(),
        )
    }

    /// Adds a buffer that the kernel may write, and read.
    pub fn writes<T: Pod>(self, name: &str) -> Self {
        self.parameter(
            name,
            ParameterKind::Buffer(Access::Write),
            Type::element::<T>(),
        )
    }

    /// Says that the code takes the last buffer's element count next, as a `size_t`. Launches fill
    /// it in, so it cannot be wrong.
    pub fn with_length(mut self) -> Self {
        match self.parameters.last_mut() {
            Some((parameter, _))
                if parameter.kind != ParameterKind::Value && !parameter.with_length =>
            {
                parameter.with_length = true
            }
            _ => self.misplaced_length = true,
        }
        self
    }

    /// Sets the threads along each axis of a block. The default is 256 along x.
    pub fn group_size(self, group_size: [u32; 3]) -> Self {
        Self { group_size, ..self }
    }

    /// Sets the dynamic shared memory of a block, in bytes.
    pub fn shared_memory(mut self, bytes: u32) -> Self {
        self.native.shared_bytes = bytes;
        self
    }

    /// Adds a flag for NVRTC, such as `-DTILE=16` or `--use_fast_math`.
    pub fn option(mut self, flag: impl Into<String>) -> Self {
        self.native.options.push(flag.into());
        self
    }

    /// Refuses each launch for which `holds` is false, with `text` as the reason.
    pub fn requires(
        mut self,
        text: &str,
        holds: impl Fn(&LaunchArgs<'_>) -> Result<bool> + Send + Sync + 'static,
    ) -> Self {
        self.requirements.push(Requirement {
            text: text.to_owned(),
            holds: Box::new(holds),
        });
        self
    }

    /// Gives the simulator a closure that does the work of one whole launch.
    pub fn simulate(
        mut self,
        launch: impl Fn(&Simulation<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.native.simulate = Some(Arc::new(launch));
        self
    }

    /// Gives devices that cannot run the native code a WGSL kernel to run in its place. It has the
    /// same parameters, lengths aside, and the same workgroup size.
    pub fn twin(self, twin: &Kernel) -> Self {
        Self {
            twin: Some(twin.clone()),
            ..self
        }
    }

    /// Makes a kernel that safe code can launch.
    ///
    /// # Safety
    ///
    /// - The code is well formed, and its parameters are the declared ones.
    /// - In every launch that passes the signature and each [`requires`](Self::requires), over any
    ///   grid and any contents, it touches only its buffers, and writes only those from
    ///   [`writes`](Self::writes).
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the declaration contradicts itself or its twin. The code itself is
    /// compiled by the first launch or by [`Kernel::load`].
    pub unsafe fn declare(self) -> Result<Kernel> {
        self.build(true)
    }

    /// Makes a kernel whose bounds depend on its data, for
    /// [`launch_unchecked`](crate::Stream::launch_unchecked) alone.
    ///
    /// # Safety
    ///
    /// The code is well formed, and its parameters are the declared ones.
    pub unsafe fn declare_unchecked(self) -> Result<Kernel> {
        self.build(false)
    }

    fn build(self, checked: bool) -> Result<Kernel> {
        let twin = self.twin.as_ref().and_then(|twin| twin.code().wgsl.clone());
        let layout = |at: usize| {
            twin.as_ref()
                .and_then(|twin| twin.bindings().get(at))
                .map(gpu_wgsl::Layout::of)
        };
        let expected: Vec<_> = self
            .parameters
            .iter()
            .enumerate()
            .map(|(at, (parameter, ty))| Expected::new(parameter.kind, Some(*ty), layout(at)))
            .collect();
        if let Some(why) = self.contradiction(&expected) {
            return Err(error!(
                InvalidArgument,
                "cannot declare kernel `{}`: {why}", self.entry
            ));
        }
        let code = KernelCode {
            name: self.entry,
            parameters: self
                .parameters
                .into_iter()
                .map(|(parameter, _)| parameter)
                .collect(),
            group_size: self.group_size,
            wgsl: twin,
            native: Some(self.native),
        };
        Ok(Kernel::new(code, expected, self.requirements, checked))
    }

    fn contradiction(&self, expected: &[Expected]) -> Option<String> {
        if self.misplaced_length {
            return Some("`with_length` must come once, right after `reads` or `writes`".into());
        }
        if self.group_size.contains(&0) {
            return Some(format!(
                "its group size {:?} has no threads",
                self.group_size
            ));
        }
        for (at, (Parameter { name, size, .. }, _)) in self.parameters.iter().enumerate() {
            if *size == 0 {
                return Some(format!("the type of `{name}` has no size"));
            }
            if self.parameters[..at]
                .iter()
                .any(|(other, _)| other.name == *name)
            {
                return Some(format!("two parameters are named `{name}`"));
            }
        }
        let Some(twin) = &self.twin.as_ref()?.code().wgsl else {
            return Some("its twin is not a WGSL kernel".into());
        };
        if twin.workgroup_size() != self.group_size {
            return Some(format!(
                "its group size is {:?}, but its twin's is {:?}",
                self.group_size,
                twin.workgroup_size()
            ));
        }
        if twin.bindings().len() != self.parameters.len() {
            return Some(format!(
                "it has {} parameters, but its twin has {} bindings",
                self.parameters.len(),
                twin.bindings().len()
            ));
        }
        self.parameters
            .iter()
            .zip(twin.bindings())
            .zip(expected)
            .find_map(|(((parameter, _), binding), expected)| {
                let why = if parameter_kind(binding.kind()) == parameter.kind {
                    expected.twin_mismatch()?
                } else {
                    "they are not both values, both read or both written".into()
                };
                Some(format!(
                    "`{}` does not match the twin's `{}`: {why}",
                    parameter.name,
                    binding.name()
                ))
            })
    }
}

impl fmt::Debug for NativeKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NativeKernel")
            .field("entry", &self.entry)
            .finish_non_exhaustive()
    }
}

/// A launch, as the predicate of [`NativeKernel::requires`] sees it.
pub struct LaunchArgs<'a> {
    code: &'a KernelCode,
    groups: [u32; 3],
    passed: &'a [Passed<'a>],
}

impl LaunchArgs<'_> {
    /// The blocks along each axis.
    pub fn groups(&self) -> [u32; 3] {
        self.groups
    }

    /// The number of elements in the buffer `name`.
    pub fn len(&self, name: &str) -> Result<usize> {
        let passed = &self.passed[self.code.position(name)?];
        match passed.data {
            Data::Buffer(view, _) => Ok(view.len / passed.ty.size),
            Data::Value(_) => Err(error!(
                InvalidArgument,
                "`{name}` of kernel `{}` is a value, not a buffer", self.code.name
            )),
        }
    }

    /// The value `name`.
    pub fn value<T: Scalar>(&self, name: &str) -> Result<T> {
        let passed = &self.passed[self.code.position(name)?];
        match passed.data {
            Data::Value(bytes) if passed.ty.id == TypeId::of::<T>() => {
                Ok(bytemuck::pod_read_unaligned(bytes))
            }
            _ => Err(error!(
                InvalidArgument,
                "`{name}` of kernel `{}` is not a value of type `{}`",
                self.code.name,
                std::any::type_name::<T>()
            )),
        }
    }
}

impl fmt::Debug for LaunchArgs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LaunchArgs")
            .field("kernel", &self.code.name)
            .field("groups", &self.groups)
            .finish_non_exhaustive()
    }
}

impl KernelCode {
    pub(super) fn position(&self, name: &str) -> Result<usize> {
        let position = self
            .parameters
            .iter()
            .position(|parameter| parameter.name == name);
        position.ok_or_else(|| {
            error!(
                InvalidArgument,
                "kernel `{}` declares no parameter `{name}`", self.name
            )
        })
    }
}

impl Kernel {
    #[inline(always)]
    pub(crate) fn has_requirements(&self) -> bool {
        !self.0.requirements.is_empty()
    }

    pub(crate) fn check_requirements(&self, groups: [u32; 3], passed: &[Passed<'_>]) -> Result<()> {
        for Requirement { text, holds } in &self.0.requirements {
            if !holds(&LaunchArgs {
                code: self.code(),
                groups,
                passed,
            })? {
                return Err(error!(
                    InvalidArgument,
                    "{self} requires that {text}, and this launch does not meet that"
                ));
            }
        }
        Ok(())
    }
}
