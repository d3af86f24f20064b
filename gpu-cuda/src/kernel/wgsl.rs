//! WGSL kernels on CUDA, through the C++ that `gpu-wgsl` writes.

use std::ffi::c_void;
use std::thread;

use gpu_core::backend::{Arg, Capability, Launch, Module, NativeSource};
use gpu_core::{Error, ErrorKind, Kernel, Result, WgslFeature};
use gpu_wgsl::cuda::{Source, Variant, parts};
use gpu_wgsl::{Layout, Program, on_compiler_stack};
use smallvec::SmallVec;

use super::function::{Block, Function};
use super::modules::{self, Code};
use crate::context::{Context, RawStream, foreign};
use crate::memory::Allocation;

/// What a device of this architecture can run of WGSL.
pub(crate) fn capabilities(architecture: u32) -> Vec<Capability> {
    // The writer relies on Volta's barriers and votes, which are defined in divergent code.
    if architecture < 70 {
        return Vec::new();
    }
    let features = WgslFeature::ALL.iter().copied();
    features
        .map(Capability::WgslFeature)
        .chain([Capability::Wgsl])
        .collect()
}

/// The CUDA C++ that a WGSL kernel becomes, for bindings that are aligned and not empty.
///
/// This needs neither a GPU nor NVRTC.
///
/// # Errors
///
/// `InvalidArgument` if the kernel has no WGSL, or `Unsupported` if its uniforms are too large.
pub fn translate(kernel: &Kernel) -> Result<String> {
    let program = kernel.code().wgsl.as_ref();
    let program = program.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidArgument,
            format_args!("{kernel} has no WGSL source"),
        )
    })?;
    Ok(write(program, Variant::Fast)?.to_string())
}

fn write(program: &Program, variant: Variant) -> Result<Source> {
    Source::new(program, variant).map_err(|cause| {
        Error::caused_by(
            ErrorKind::Unsupported,
            format_args!("kernel `{}` cannot run on CUDA", program.entry()),
            cause,
        )
    })
}

#[derive(Debug)]
pub(super) struct Translated {
    program: Program,
    fast: (Function, Block),
    general: (Function, Block),
}

impl Module for Translated {}

impl Translated {
    /// Loads both variants, so that no launch ever has to compile. They compile side by side.
    pub fn load(context: &'static Context, program: &Program) -> Result<Self> {
        let load = |variant| {
            let source = write(program, variant)?;
            let code = Code {
                source: NativeSource::Cuda(source.to_string().into()),
                headers: Vec::new(),
                options: Vec::new(),
                architecture: format!("sm_{}", context.architecture()?),
            };
            let block = Block {
                threads: [source.threads(), 1, 1],
                shared_bytes: source.dynamic_shared_bytes(),
                attributes: Vec::new(),
            };
            let function = modules::function(context, &code, source.symbol(), &block, Vec::new)?;
            Ok::<_, Error>((function, block))
        };
        // NVRTC recurses over the source, and the caller's stack may be small.
        let load = |variant| {
            on_compiler_stack(|| load(variant))
                .map_err(|cause| Error::caused_by(ErrorKind::Compile, "NVRTC did not run", cause))?
        };
        thread::scope(|scope| {
            let other = thread::Builder::new().spawn_scoped(scope, || load(Variant::General));
            let fast = load(Variant::Fast)?;
            let general = other.ok().and_then(|other| other.join().ok());
            let general = general.unwrap_or_else(|| load(Variant::General))?;
            Ok(Self {
                program: program.clone(),
                fast,
                general,
            })
        })
    }

    /// # Safety
    ///
    /// As for `Stream::submit`.
    #[inline(never)]
    pub unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> Result<()> {
        // An address and a length for each argument. It does not grow once it is pointed into.
        let mut extents = SmallVec::<[(u64, u32); 8]>::from_elem((0, 0), launch.args.len());
        let mut parameters = SmallVec::<[*mut c_void; 17]>::new();
        let mut variant = Variant::Fast;
        let arguments = launch
            .args
            .iter()
            .zip(self.program.bindings())
            .zip(&mut extents);
        for ((arg, binding), (address, length)) in
            arguments.filter(|((_, binding), _)| binding.is_used())
        {
            match arg {
                Arg::Value(bytes) => parameters.push(bytes.as_ptr().cast_mut().cast()),
                Arg::Buffer(region, _) => {
                    let layout = Layout::of(binding);
                    let unfit = || {
                        Error::new(
                            ErrorKind::InvalidArgument,
                            format_args!(
                                "the buffer for `{}` does not fit `{layout}`",
                                binding.name()
                            ),
                        )
                    };
                    *address = Allocation::address(region)?;
                    *length = layout.array_length(region.len as u64).ok_or_else(unfit)?;
                    variant =
                        variant.min(Variant::of(layout, *address, *length).ok_or_else(unfit)?);
                    parameters.extend([(&raw mut *address).cast(), (&raw mut *length).cast()]);
                }
                _ => return Err(foreign("an argument")),
            }
        }
        let (function, block) = if variant == Variant::Fast {
            &self.fast
        } else {
            &self.general
        };
        for mut part in parts(launch.groups) {
            let blocks = part.blocks();
            parameters.push((&raw mut part).cast());
            // SAFETY: these are the parameters that `gpu_wgsl::cuda` documents, and the driver only
            // reads through them. The lengths and the variant come from the regions, and the caller
            // promises that values have their full size and that no written region overlaps
            // another. So the kernel stays inside the regions.
            unsafe { function.launch(stream, blocks, block, &mut parameters) }?;
            parameters.pop();
        }
        Ok(())
    }
}
