//! WGSL kernels on CUDA, through the C++ that `gpu-wgsl` writes.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::thread;

use gpu_core::backend::{Arg, Capability, Launch, Module, NativeSource};
use gpu_core::{Error, ErrorKind, Kernel, Result, WgslFeature};
use gpu_wgsl::cuda::{Mode, Source, Turns, Variant, parts};
use gpu_wgsl::{Layout, Program, on_compiler_stack};

use super::function::{Block, Function};
use super::modules::{self, Code, Lease};
use super::parameters::{Parameters, elements};
use crate::context::{Context, RawStream, foreign};
use crate::driver::call;
use crate::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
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
        .chain([Capability::Wgsl, Capability::IndirectLaunches])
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
    Ok(write(program, Build::FAST, false)?.to_string())
}

fn write(program: &Program, build: Build, is_indirect: bool) -> Result<Source> {
    let source = match is_indirect {
        true => Source::indirect(program, build),
        false => Source::new(program, build),
    };
    source.map_err(|cause| {
        Error::caused_by(
            ErrorKind::Unsupported,
            format_args!("kernel `{}` cannot run on CUDA", program.entry()),
            cause,
        )
    })
}

/// What a kernel is compiled to allow for. Nearly every launch needs none of it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Build {
    /// A binding is not aligned as WGSL aligns its type.
    misaligned: bool,
    /// A binding is a concurrent view.
    views: bool,
    /// An array is empty, as an absent buffer is.
    empty: bool,
}

impl Build {
    const FAST: Self = Self::aligned(false, false);
    const GENERAL: Self = Self {
        misaligned: true,
        views: true,
        empty: true,
    };
    const BETWEEN: [Self; 3] = [
        Self::aligned(true, false),
        Self::aligned(false, true),
        Self::aligned(true, true),
    ];

    const fn aligned(views: bool, empty: bool) -> Self {
        Self {
            misaligned: false,
            views,
            empty,
        }
    }
}

impl From<Build> for Mode {
    fn from(build: Build) -> Self {
        let mut mode = Mode::from(if build.misaligned {
            Variant::General
        } else {
            Variant::Fast
        });
        (mode.concurrent, mode.may_be_empty) = (build.views, build.empty);
        mode
    }
}

/// All that launches of `program` may need.
pub(crate) fn all_sources(program: &Program) -> Result<Vec<Source>> {
    let builds = [Build::FAST, Build::GENERAL]
        .into_iter()
        .chain(Build::BETWEEN);
    let forms = builds.flat_map(|build| [(build, false), (build, true)]);
    forms
        .map(|(build, is_indirect)| write(program, build, is_indirect))
        .collect()
}

#[derive(Debug)]
pub(super) struct Translated {
    program: Program,
    used: Box<[Used]>,
    fast: Loaded,
    general: Loaded,
    /// Few kernels need these, so the first launch that does makes one. If that fails, `general` serves.
    between: [OnceLock<Option<Loaded>>; Build::BETWEEN.len()],
}

/// One [`Build`] on one device.
#[derive(Debug)]
struct Loaded {
    function: Function,
    _lease: Lease,
    block: Block,
    /// If it is indirect: how its blocks take workgroups, and how many of them the device holds.
    indirect: Option<(Turns, u32)>,
}

impl Loaded {
    fn new(
        context: &'static Context,
        program: &Program,
        build: Build,
        is_indirect: bool,
    ) -> Result<Self> {
        let source = write(program, build, is_indirect)?;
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
        let load = || modules::function(context, &code, source.symbol(), &block, Vec::new);
        let (function, lease) = with_deep_stack(load)?;
        let resident = |turns| {
            let _entered = context.enter()?;
            let multiprocessors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            Ok::<_, Error>((
                turns,
                (function.resident_blocks(&block)? * multiprocessors).max(1),
            ))
        };
        let indirect = source.turns().map(resident).transpose()?;
        Ok(Self {
            function,
            _lease: lease,
            block,
            indirect,
        })
    }

    /// # Safety
    ///
    /// As for `Stream::submit` of `launch`. `parameters` are those of its bindings, and suit this build.
    #[inline(always)]
    unsafe fn launch(
        &self,
        stream: RawStream,
        launch: &Launch<'_>,
        parameters: &mut Parameters<'_>,
    ) -> Result<()> {
        let Some((turns, resident)) = self.indirect else {
            return parts(launch.groups).try_for_each(|part| {
                let blocks = part.blocks();
                parameters.push(&part);
                // SAFETY: these are the parameters that `gpu_wgsl::cuda` documents, and the driver only
                // reads through them.
                let launched = unsafe {
                    self.function
                        .launch(stream, blocks, &self.block, parameters.pointers())
                };
                parameters.pop();
                launched
            });
        };
        let [
            ..,
            Arg::Buffer(counts, _),
            Arg::Value(bound),
            Arg::Buffer(scratch, _),
        ] = launch.args
        else {
            return Err(foreign("an indirect grid"));
        };
        let axes = (counts.len / size_of::<u32>()) as u64;
        let (counts, tickets) = (Allocation::address(counts)?, Allocation::address(scratch)?);
        if turns == Turns::ByTicket {
            let (driver, _entered) = (stream.context.driver, stream.context.enter()?);
            // SAFETY: the scratch region has two words, and is the launch's own.
            unsafe { call!(driver, cuMemsetD32Async(tickets, 0, 2, stream.raw.0)) }?;
        }
        parameters.push_word(counts);
        parameters.push_word(axes);
        parameters.push(*bound);
        parameters.push_word(tickets);
        let blocks = [launch.groups[0].min(resident), 1, 1];
        // SAFETY: as above. The kernel reads `axes` counts, which the region has.
        unsafe {
            self.function
                .launch(stream, blocks, &self.block, parameters.pointers())
        }
    }
}

/// NVRTC recurses over the source, and the caller's stack may be small.
pub(crate) fn with_deep_stack<T: Send>(compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_compiler_stack(compile)
        .map_err(|cause| Error::caused_by(ErrorKind::Compile, "NVRTC did not run", cause))?
}

/// A binding that the kernel uses, with what each launch needs of its layout.
#[derive(Debug)]
struct Used {
    /// Its place among the arguments.
    at: usize,
    /// The bytes before its runtime-sized array, and those of an element.
    fixed: usize,
    stride: Option<NonZeroUsize>,
}

impl Used {
    fn all(program: &Program) -> Box<[Self]> {
        let used = (0..).zip(program.bindings()).filter(|(_, it)| it.is_used());
        let describe = |(at, layout): (usize, &Layout)| Self {
            at,
            fixed: layout.size() as usize,
            stride: (layout.runtime_array()).and_then(|it| NonZeroUsize::new(it.stride() as usize)),
        };
        used.map(|(at, it)| describe((at, Layout::of(it))))
            .collect()
    }
}

impl Module for Translated {}

impl Translated {
    /// Loads two builds, so that no launch can fail for want of one. They compile side by side.
    pub fn load(context: &'static Context, program: &Program, is_indirect: bool) -> Result<Self> {
        let load = |build| Loaded::new(context, program, build, is_indirect);
        thread::scope(|scope| {
            let other = thread::Builder::new().spawn_scoped(scope, || load(Build::GENERAL));
            let fast = load(Build::FAST)?;
            let general = other.ok().and_then(|other| other.join().ok());
            Ok(Self {
                program: program.clone(),
                used: Used::all(program),
                fast,
                general: general.unwrap_or_else(|| load(Build::GENERAL))?,
                between: Default::default(),
            })
        })
    }

    #[cold]
    fn allowing(&self, build: Build) -> &Loaded {
        let (context, is_indirect) = (self.fast.function.context, self.fast.indirect.is_some());
        let load = || Loaded::new(context, &self.program, build, is_indirect).ok();
        let slot = Build::BETWEEN
            .iter()
            .zip(&self.between)
            .find(|(it, _)| **it == build);
        slot.and_then(|(_, slot)| slot.get_or_init(load).as_ref())
            .unwrap_or(&self.general)
    }

    /// # Safety
    ///
    /// As for `Stream::submit`.
    #[inline(never)]
    pub unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> Result<()> {
        Parameters::with(2 * self.used.len() + 4, |mut parameters| {
            // Nearly every launch has aligned buffers with elements, which suit any type's fast build.
            let mut is_usual = true;
            for used in &self.used {
                match launch.args.get(used.at) {
                    Some(Arg::Value(bytes)) => parameters.push(*bytes),
                    Some(Arg::Buffer(region, _)) => {
                        let (address, rest) = (
                            Allocation::address(region)?,
                            region.len.checked_sub(used.fixed),
                        );
                        let length =
                            rest.map(|rest| used.stride.map_or(0, |stride| elements(rest, stride)));
                        let length = length.and_then(|length| u32::try_from(length).ok());
                        let length = length.ok_or_else(|| self.unfit(used))?;
                        is_usual &=
                            address.is_multiple_of(16) && length > 0 && region.view.is_none();
                        parameters.push_word(address);
                        parameters.push_word(length.into());
                    }
                    _ => return Err(foreign("an argument")),
                }
            }
            let loaded = match is_usual {
                true => &self.fast,
                false => self.suiting(launch.args)?,
            };
            // SAFETY: the lengths and the build come from the regions, and the caller promises that values
            // have their full size and that no written region overlaps another. So the kernel stays inside
            // the regions.
            unsafe { loaded.launch(stream, launch, &mut parameters) }
        })
    }

    /// The fastest build that allows for all of `args`.
    #[inline(never)]
    fn suiting(&self, args: &[Arg<'_>]) -> Result<&Loaded> {
        let mut build = Build::FAST;
        for used in &self.used {
            let Arg::Buffer(region, _) = &args[used.at] else {
                continue;
            };
            let layout = Layout::of(&self.program.bindings()[used.at]);
            let variant = Variant::of(layout, Allocation::address(region)?, 1);
            build.misaligned |= variant.ok_or_else(|| self.unfit(used))? != Variant::Fast;
            build.views |= region.view.is_some();
            build.empty |= layout.runtime_array().is_some()
                && layout.array_length(region.len as u64) == Some(0);
        }
        Ok(match build {
            Build::FAST => &self.fast,
            _ => self.allowing(build),
        })
    }

    #[cold]
    fn unfit(&self, used: &Used) -> Error {
        let binding = &self.program.bindings()[used.at];
        let (name, layout) = (binding.name(), Layout::of(binding));
        Error::new(
            ErrorKind::InvalidArgument,
            format_args!("the buffer for `{name}` does not fit `{layout}`"),
        )
    }
}
