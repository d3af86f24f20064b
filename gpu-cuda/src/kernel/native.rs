//! Kernels in CUDA C++, PTX or a cubin.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use gpu_core::backend::{Arg, KernelCode, Launch, Module, NativeCode, ParameterKind};
use gpu_core::{Error, ErrorKind, Result};

use super::function::{Block, Function};
use super::modules::{self, Code, Lease};
use super::parameters::{Parameters, elements};
use crate::compile::Architecture;
use crate::context::{Context, RawStream, foreign};
use crate::driver::sys::CUdevice_attribute::*;
use crate::driver::{FunctionAttribute, LaunchAttribute};
use crate::memory::Allocation;

/// The first compute capability with clusters and dependent launches.
const HOPPER: u32 = 90;

/// The most blocks in a cluster that every device with clusters takes.
const PORTABLE_CLUSTER: u32 = 8;

#[derive(Debug)]
pub(super) struct Native {
    function: Function,
    _lease: Lease,
    block: Block,
    /// For each argument whose length the code takes too, the size of an element.
    counted: Box<[Option<NonZeroUsize>]>,
    /// The arguments that are a null pointer when they are empty.
    optional: Box<[usize]>,
    cluster_size: Option<[u32; 3]>,
    resident: u32,
}

impl Module for Native {
    fn resident_groups(&self) -> Option<u32> {
        Some(self.resident)
    }

    fn cluster_size(&self) -> Option<[u32; 3]> {
        self.cluster_size
    }
}

fn refusal(kind: ErrorKind, code: &KernelCode, why: impl std::fmt::Display) -> Error {
    Error::new(kind, format_args!("kernel `{}` {why}", code.name))
}

/// What NVRTC is to compile the kernel for.
fn architecture(context: &Context, code: &KernelCode, native: &NativeCode) -> Result<String> {
    let own = context.architecture()?;
    match &native.architecture {
        None => Ok(format!("sm_{own}")),
        Some(name) if Architecture::parse(name)?.runs_on(own) => Ok(name.clone()),
        Some(name) => {
            let why = format!("is for {name}, but cuda:{} is sm_{own}", context.ordinal);
            Err(refusal(ErrorKind::Unsupported, code, why))
        }
    }
}

fn block(context: &Context, code: &KernelCode, native: &NativeCode) -> Result<Block> {
    let (driver, mut attributes) = (context.driver, Vec::new());
    let takes_attributes = driver.optional.cuLaunchKernelEx.is_some();
    let is_hopper = takes_attributes && context.architecture()? >= HOPPER;
    let lacks = |what| {
        let why = format!("{what}, which cuda:{} or its driver lacks", context.ordinal);
        Err(refusal(ErrorKind::Unsupported, code, why))
    };
    if native.cooperative {
        if !takes_attributes || context.attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? == 0 {
            return lacks("needs cooperative launches");
        }
        attributes.push(LaunchAttribute::COOPERATIVE);
    }
    if native.cluster_size.is_some() && !is_hopper {
        return lacks("needs the clusters of compute capability 9.0");
    }
    attributes.extend(native.cluster_size.map(LaunchAttribute::cluster));
    // It only saves time, and graphs take it since CUDA 12.3.
    if native.dependent && is_hopper && driver.version >= 12_030 {
        attributes.push(LaunchAttribute::DEPENDENT);
    }
    Ok(Block {
        threads: code.group_size,
        shared_bytes: native.shared_bytes,
        attributes,
    })
}

fn check_parameters(function: Function, code: &KernelCode, native: &NativeCode) -> Result<()> {
    const WORD: usize = size_of::<u64>();
    let sizes = code.parameters.iter().flat_map(|parameter| {
        let is_value = parameter.kind == ParameterKind::Value;
        let size = if is_value { parameter.size } else { WORD };
        [Some(size), parameter.with_length.then_some(WORD)]
    });
    let scratch = native.scratch.iter().map(|_| WORD);
    let declared: Vec<_> = sizes.flatten().chain(scratch).collect();
    match function.parameter_sizes() {
        Some(actual) if actual != declared => Err(refusal(
            ErrorKind::InvalidArgument,
            code,
            format_args!(
                "is declared with parameters of {declared:?} bytes, but its code has {actual:?}\n\
                 help: list them in the code's order; a buffer is a pointer, and `with_length` a `size_t`"
            ),
        )),
        _ => Ok(()),
    }
}

/// The size that the declaration or the code's `__cluster_dims__` gives.
fn cluster_size(
    function: Function,
    code: &KernelCode,
    native: &NativeCode,
) -> Result<Option<[u32; 3]>> {
    use FunctionAttribute::*;
    if function.context.architecture()? < HOPPER {
        return Ok(None);
    }
    let [x, y, z] = [ClusterWidth, ClusterHeight, ClusterDepth].map(|it| function.attribute(it));
    let compiled = Some([x?, y?, z?]).filter(|size| !size.contains(&0));
    let why = match (native.cluster_size, compiled) {
        (Some(declared), Some(compiled)) if declared != compiled => {
            format!("is declared with clusters of {declared:?}, but its code has {compiled:?}")
        }
        (None, None) if function.attribute(NeedsClusterSize)? != 0 => {
            "runs only in clusters; give it a `cluster_size`".into()
        }
        (declared, compiled) => return Ok(declared.or(compiled)),
    };
    Err(refusal(ErrorKind::InvalidArgument, code, why))
}

/// How many blocks the device holds at once, in clusters of `size`.
fn resident_in_clusters(
    function: Function,
    code: &KernelCode,
    block: &Block,
    size: [u32; 3],
) -> Result<u32> {
    let blocks = size.into_iter().fold(1, u32::saturating_mul);
    if blocks > PORTABLE_CLUSTER {
        function.set(FunctionAttribute::AllowsLargeClusters, 1)?;
    }
    let cause = match function.resident_clusters(block, size) {
        Ok(0) => String::new(),
        Ok(clusters) => return Ok(clusters * blocks),
        Err(cause) if cause.kind() == ErrorKind::Other => format!(": {cause}"),
        Err(cause) => return Err(cause),
    };
    let why = format!("has clusters of {size:?} blocks, and the device has no room for one{cause}");
    Err(refusal(ErrorKind::Unsupported, code, why))
}

impl Native {
    pub fn load(context: &'static Context, code: &KernelCode, native: &NativeCode) -> Result<Self> {
        let (block, _entered) = (block(context, code, native)?, context.enter()?);
        let module = Code {
            source: native.source.clone(),
            headers: native.headers.clone(),
            options: native.options.clone(),
            architecture: architecture(context, code, native)?,
        };
        // In one order, so that the cache on disk knows them again.
        let siblings = || {
            let names = code.siblings().into_iter().map(|code| code.name.clone());
            Vec::from_iter(BTreeSet::from_iter(names))
        };
        let (function, lease) = modules::function(context, &module, &code.name, &block, siblings)?;
        check_parameters(function, code, native)?;

        let cluster_size = cluster_size(function, code, native)?;
        let resident = match cluster_size {
            Some(size) => resident_in_clusters(function, code, &block, size)?,
            None => {
                let multiprocessors =
                    context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
                function.resident_blocks(&block)? * multiprocessors
            }
        };
        let counted = (code.parameters.iter())
            .map(|parameter| NonZeroUsize::new(parameter.size).filter(|_| parameter.with_length))
            .chain(native.scratch.iter().map(|_| None));
        Ok(Self {
            function,
            _lease: lease,
            block,
            counted: counted.collect(),
            optional: (0..code.parameters.len())
                .filter(|&at| code.parameters[at].optional)
                .collect(),
            cluster_size,
            resident,
        })
    }

    /// # Safety
    ///
    /// As for `Stream::submit`.
    #[inline]
    pub unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> Result<()> {
        Parameters::with(2 * launch.args.len(), |mut parameters| {
            for (at, (arg, counted)) in launch.args.iter().zip(&self.counted).enumerate() {
                match arg {
                    Arg::Value(bytes) => parameters.push(*bytes),
                    Arg::Buffer(region, _) => {
                        parameters.push_word(match region.len {
                            0 if self.optional.contains(&at) => 0,
                            _ => Allocation::address(region)?,
                        });
                        if let Some(size) = *counted {
                            parameters.push_word(elements(region.len, size) as u64);
                        }
                    }
                    _ => return Err(foreign("an argument")),
                }
            }
            // SAFETY: there is a pointer for each declared parameter, which the kernel's author vouched
            // are the code's. The driver only reads through them.
            unsafe {
                (self.function).launch(stream, launch.groups, &self.block, parameters.pointers())
            }
        })
    }
}
