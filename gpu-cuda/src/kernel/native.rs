//! Loading and launching kernels.

use std::any::Any;
use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::{self, *};
use cudarc::driver::sys::{CUfunction, CUjit_option, CUmodule};
use gpu_core::backend::{Arg, KernelCode, Launch, Module, NativeCode, NativeSource, ParameterKind};
use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use crate::compile::compile;
use crate::context::{Context, Handle, foreign};
use crate::driver::{LaunchConfig, Status, call};
use crate::memory::Allocation;
use crate::stream::Stream;
use crate::wgsl::Translated;

/// All that decides what a loaded function is.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct FunctionKey {
    pub source: NativeSource,
    pub entry: Arc<str>,
    pub options: Vec<String>,
    /// The dynamic shared memory that its launches have.
    pub shared_bytes: u32,
}

impl FunctionKey {
    fn failed(&self, what: &str, cause: Error) -> Error {
        match cause.kind() {
            ErrorKind::Compile | ErrorKind::Other => Error::caused_by(
                ErrorKind::Compile,
                format_args!("kernel `{}` {what}", self.entry),
                cause,
            ),
            _ => cause,
        }
    }
}

/// A kernel in a context. It stays loaded for as long as the process lives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    raw: Handle<CUfunction>,
    shared_bytes: u32,
}

impl Function {
    /// Compiles and loads the function if that has not been done, and checks that it can run in
    /// blocks of `group_size`.
    pub fn get(context: &Context, key: &FunctionKey, group_size: [u32; 3]) -> Result<Self> {
        let _entered = context.enter()?;
        let known = lock(&context.functions).get(key).copied();
        let function = known.map_or_else(|| Self::load(context, key), Ok)?;
        if known.is_none() {
            lock(&context.functions).insert(key.clone(), function);
        }
        // Asking also ends lazy loading here, where it cannot get stuck behind a running kernel.
        let (most, threads) = (
            function.attribute(context, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            group_size.iter().product::<u32>(),
        );
        if threads > most {
            let message = format!(
                "kernel `{}` has blocks of {threads} threads, but its registers or launch bounds set a limit of {most}",
                key.entry
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(function)
    }

    fn load(context: &Context, key: &FunctionKey) -> Result<Self> {
        let (driver, entry) = (context.driver, &*key.entry);
        let compiled;
        let (image, symbol): (&[u8], &str) = match &key.source {
            NativeSource::Cuda(source) => {
                let options: Vec<_> = key.options.iter().map(String::as_str).collect();
                let architecture = format!("sm_{}", context.architecture()?);
                compiled = compile(source, entry, &options, &architecture)?;
                (&compiled.image, &compiled.symbol)
            }
            NativeSource::Ptx(text) => (text.trim_start_matches('\u{feff}').as_bytes(), entry),
            NativeSource::Cubin(image) => (image, entry),
            _ => {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    format_args!("kernel `{entry}` is not in a form that CUDA loads"),
                ));
            }
        };
        // The driver wants ELF headers aligned, and text ended by a zero.
        let mut aligned = vec![0u64; image.len() / 8 + 8];
        for (word, bytes) in aligned.iter_mut().zip(image.chunks(8)) {
            *word = u64::from_ne_bytes(std::array::from_fn(|at| {
                bytes.get(at).copied().unwrap_or(0)
            }));
        }

        let mut log = vec![0u8; 16 << 10];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [
            log.as_mut_ptr().cast::<c_void>(),
            std::ptr::without_provenance_mut(log.len() - 1),
        ];
        let mut module = null_mut();
        // SAFETY: the image is NVRTC's, or one that the kernel's author vouched for. There are two
        // options with two values, and the log has the room that they state.
        let loaded = unsafe {
            call!(
                driver,
                cuModuleLoadDataEx(
                    &mut module,
                    aligned.as_ptr().cast(),
                    2,
                    options.as_mut_ptr(),
                    values.as_mut_ptr()
                )
            )
        };
        loaded.map_err(|cause| {
            let log = CStr::from_bytes_until_nul(&log)
                .unwrap_or_default()
                .to_string_lossy();
            key.failed(format!("does not load\n{log}").trim_end(), cause)
        })?;
        // SAFETY: the module has just been loaded.
        unsafe { Self::find(context, key, module, symbol) }.inspect_err(|_| {
            // SAFETY: nobody has a function of it. Each further launch would load another.
            let _ = unsafe { call!(driver, cuModuleUnload(module)) };
        })
    }

    /// # Safety
    ///
    /// `module` is loaded in `context`, which is current, and nobody else has it.
    unsafe fn find(
        context: &Context,
        key: &FunctionKey,
        module: CUmodule,
        symbol: &str,
    ) -> Result<Self> {
        let (driver, entry, mut raw) = (context.driver, &*key.entry, null_mut());
        let symbol = CString::new(symbol).unwrap_or_default();
        // SAFETY: the module is loaded, and both pointers outlive the call.
        unsafe {
            call!(
                driver,
                cuModuleGetFunction(&mut raw, module, symbol.as_ptr())
            )
        }
        .map_err(|cause| {
            key.failed(
                "is not in its module; give the mangled name, or declare it `extern \"C\"`",
                cause,
            )
        })?;

        let function = Self {
            raw: Handle(raw),
            shared_bytes: key.shared_bytes,
        };
        if key.shared_bytes
            > function.attribute(context, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?
        {
            // SAFETY: the function is loaded, and nobody else has it yet.
            unsafe { call!(driver, cuFuncSetAttribute(raw, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, key.shared_bytes.cast_signed())) }
                .map_err(|cause| {
                    let message = format!("kernel `{entry}` needs more static and dynamic shared memory than a block can have");
                    Error::caused_by(ErrorKind::Unsupported, message, cause)
                })?;
        }
        Ok(function)
    }

    fn attribute(self, context: &Context, attribute: CUfunction_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the function is loaded, and `value` outlives the call.
        unsafe {
            call!(
                context.driver,
                cuFuncGetAttribute(&mut value, attribute, self.raw.0)
            )
        }?;
        Ok(value.max(0).cast_unsigned())
    }

    /// The size of each parameter, if the driver is new enough to tell.
    fn parameter_sizes(self, context: &Context) -> Result<Option<Vec<usize>>> {
        let Some(info) = context.driver.optional.cuFuncGetParamInfo else {
            return Ok(None);
        };
        let _entered = context.enter()?;
        let size = |index| {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the function is loaded, both outputs outlive the call, and an index past the
            // last is refused.
            (unsafe { info(self.raw.0, index, &mut offset, &mut size) } == Status::SUCCESS)
                .then_some(size)
        };
        Ok(Some((0..).map_while(size).collect()))
    }

    /// # Safety
    ///
    /// The function's context is the stream's, `parameters` point to a value for each
    /// of its parameters, and with those it touches only memory that it may.
    #[inline(always)]
    pub unsafe fn launch(
        self,
        stream: &Stream,
        blocks: [u32; 3],
        threads: [u32; 3],
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let (context, stream) = (stream.context, stream.raw.0);
        let (function, shared_bytes, parameters) =
            (self.raw.0, self.shared_bytes, parameters.as_mut_ptr());
        let config = LaunchConfig {
            blocks,
            threads,
            shared_bytes,
            stream,
            attributes: null_mut(),
            attribute_count: 0,
        };
        let ([gx, gy, gz], [bx, by, bz]) = (blocks, threads);
        // SAFETY: this is what the caller promises. The driver copies the values before it returns.
        let launch = || unsafe {
            match context.driver.optional.cuLaunchKernelEx {
                Some(launch) => launch(&config, function, parameters, null_mut()),
                None => (context.driver.api.cuLaunchKernel)(
                    function,
                    gx,
                    gy,
                    gz,
                    bx,
                    by,
                    bz,
                    shared_bytes,
                    stream,
                    parameters,
                    null_mut(),
                ),
            }
        };
        context
            .driver
            .check(context.call_on_handle(launch)?, "cuLaunchKernel")
    }
}

#[derive(Debug)]
struct Native {
    function: Function,
    group_size: [u32; 3],
    /// For each parameter whose length the code takes too, the size of an element.
    counted: Box<[Option<NonZeroUsize>]>,
}

impl Module for Native {}

pub(crate) fn load(context: &'static Context, code: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
    match (&code.native, &code.wgsl) {
        (Some(native), _) => Ok(Arc::new(Native::load(context, code, native)?)),
        (None, Some(program)) => Ok(Arc::new(Translated::load(context, program)?)),
        (None, None) => Err(Error::new(
            ErrorKind::Unsupported,
            format_args!("kernel `{}` has no code", code.name),
        )),
    }
}

/// # Safety
///
/// As for `Stream::submit`.
#[inline]
pub(crate) unsafe fn launch(stream: &Stream, launch: &Launch<'_>) -> Result<()> {
    let module = &**launch.module as &dyn Any;
    // SAFETY: this is what the caller promises.
    unsafe {
        match module.downcast_ref::<Native>() {
            Some(native) => native.launch(stream, launch),
            None => module
                .downcast_ref::<Translated>()
                .ok_or_else(|| foreign("a kernel"))?
                .launch(stream, launch),
        }
    }
}

impl Native {
    fn load(context: &Context, code: &Arc<KernelCode>, native: &NativeCode) -> Result<Self> {
        let NativeCode {
            source,
            options,
            shared_bytes,
            ..
        } = native.clone();
        let key = FunctionKey {
            source,
            entry: code.name.clone(),
            options,
            shared_bytes,
        };
        let function = Function::get(context, &key, code.group_size)?;

        let sizes = code.parameters.iter().flat_map(|parameter| {
            let size = if parameter.kind == ParameterKind::Value {
                parameter.size
            } else {
                size_of::<u64>()
            };
            [
                Some(size),
                parameter.with_length.then_some(size_of::<u64>()),
            ]
        });
        let declared: Vec<_> = sizes.flatten().collect();
        if let Some(actual) = function
            .parameter_sizes(context)?
            .filter(|actual| *actual != declared)
        {
            let message = format!(
                "kernel `{}` is declared with parameters of {declared:?} bytes, but its code has {actual:?}\n\
                 help: list them in the code's order; a buffer is a pointer, and `with_length` a `size_t`",
                code.name
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let counted = code
            .parameters
            .iter()
            .map(|parameter| NonZeroUsize::new(parameter.size).filter(|_| parameter.with_length));
        Ok(Self {
            function,
            group_size: code.group_size,
            counted: counted.collect(),
        })
    }

    /// # Safety
    ///
    /// As for `Stream::submit`.
    #[inline]
    unsafe fn launch(&self, stream: &Stream, launch: &Launch<'_>) -> Result<()> {
        const USUAL: usize = 16;
        // SAFETY: this is what the caller promises.
        unsafe {
            if launch.args.len() <= USUAL {
                self.launch_in(
                    stream,
                    launch,
                    &mut [[MaybeUninit::uninit(); 2]; USUAL],
                    &mut [[MaybeUninit::uninit(); 2]; USUAL],
                )
            } else {
                self.launch_many(stream, launch)
            }
        }
    }

    /// # Safety
    ///
    /// As for `Stream::submit`.
    #[cold]
    unsafe fn launch_many(&self, stream: &Stream, launch: &Launch<'_>) -> Result<()> {
        let count = launch.args.len();
        let (mut words, mut pointers) = (
            vec![[MaybeUninit::uninit(); 2]; count],
            vec![[MaybeUninit::uninit(); 2]; count],
        );
        // SAFETY: this is what the caller promises.
        unsafe { self.launch_in(stream, launch, &mut words, &mut pointers) }
    }

    /// # Safety
    ///
    /// As for `Stream::submit`, and both lists have an entry for each argument.
    #[inline(always)]
    unsafe fn launch_in(
        &self,
        stream: &Stream,
        launch: &Launch<'_>,
        words: &mut [[MaybeUninit<u64>; 2]],
        pointers: &mut [[MaybeUninit<*mut c_void>; 2]],
    ) -> Result<()> {
        let (pointers, mut count) = (pointers.as_flattened_mut(), 0);
        let mut pass = |pointer: *mut c_void| {
            pointers[count].write(pointer);
            count += 1;
        };
        for ((arg, counted), [address, length]) in launch.args.iter().zip(&self.counted).zip(words)
        {
            match arg {
                Arg::Value(bytes) => pass(bytes.as_ptr().cast_mut().cast()),
                Arg::Buffer(region, _) => {
                    pass(std::ptr::from_mut(address.write(Allocation::address(region)?)).cast());
                    if let Some(size) = *counted {
                        let elements = if size.is_power_of_two() {
                            region.len >> size.trailing_zeros()
                        } else {
                            region.len / size
                        };
                        pass(std::ptr::from_mut(length.write(elements as u64)).cast());
                    }
                }
                _ => return Err(foreign("an argument")),
            }
        }
        // SAFETY: the first `count` pointers have been written, one for each declared parameter,
        // which the kernel's author vouched are the code's. The driver only reads through them.
        unsafe {
            let parameters = std::slice::from_raw_parts_mut(pointers.as_mut_ptr().cast(), count);
            self.function
                .launch(stream, launch.groups, self.group_size, parameters)
        }
    }
}
