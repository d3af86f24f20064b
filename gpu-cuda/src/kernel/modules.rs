//! The modules that are loaded, and the functions in them.
//!
//! A module has its own copy of each `__device__` variable, so all kernels of a source that use one
//! must come from one module. NVRTC leaves out an instance of a template unless it is asked for by
//! name, so that module is compiled with every kernel that has been declared so far.
//!
//! Unloading waits for the device, so a dropped kernel's module stays until memory is wanted or many have
//! gathered.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Mutex};

use gpu_core::backend::{Header, KernelCode, NativeSource};
use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use super::function::{Block, Function};
use crate::compile::{Unit, VariableUsers, shipped};
use crate::context::{Context, Handle};
use crate::driver::sys::{CUjit_option, CUmodule};
use crate::driver::{FunctionAttribute, Status, call};

/// All that decides what is in a module.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Code {
    pub source: NativeSource,
    pub headers: Vec<Header>,
    pub options: Vec<String>,
    pub architecture: String,
}

/// What has been loaded of one [`Code`] on one device.
#[derive(Default)]
struct Loaded {
    modules: Vec<Module>,
    functions: HashMap<String, Function>,
}

/// Keeps the modules of one [`Code`] loaded.
#[derive(Default)]
pub(super) struct Lease(Arc<Mutex<Loaded>>);

/// All that is loaded, by the device's ordinal and the code.
#[derive(Default)]
struct Registry {
    loaded: HashMap<(usize, Code), Lease>,
    /// How many entries the last unloading left.
    kept: usize,
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

/// How many more entries than twice those last kept may gather.
const SLACK: usize = 64;

struct Module {
    raw: Handle<CUmodule>,
    /// The mangled name of each kernel that was asked for by name.
    symbols: HashMap<String, String>,
    /// Whether it has the variables that the source's kernels use. At most one has.
    has_variables: bool,
}

/// Compiles and loads the function `entry` if that has not been done, and lets it run in such blocks.
/// `siblings` gives the names of the other kernels that are declared with this code.
pub(super) fn function(
    context: &'static Context,
    code: &Code,
    entry: &str,
    block: &Block,
    siblings: impl FnOnce() -> Vec<Arc<str>>,
) -> Result<(Function, Lease)> {
    let mut registry = lock(&REGISTRY);
    let is_crowded = registry.loaded.len() > 2 * registry.kept + SLACK;
    let lease = Lease(
        registry
            .loaded
            .entry((context.ordinal, code.clone()))
            .or_default()
            .0
            .clone(),
    );
    drop(registry);
    if is_crowded {
        unload_dropped(context);
    }
    // It is held while NVRTC runs, so that threads which race get one module.
    let (mut loaded, _entered) = (lock(&lease.0), context.enter()?);
    let function = match loaded.functions.get(entry) {
        Some(function) => *function,
        None => loaded.load(context, code, entry, siblings)?,
    };
    loaded.functions.insert(entry.to_owned(), function);
    function.admit(entry, block)?;
    drop(loaded);
    context.reserve_local_memory(function.attribute(FunctionAttribute::LocalBytes)? as usize)?;
    Ok((function, lease))
}

/// Unloads the code on one device that no kernel needs any more, and says whether there was any.
pub(crate) fn unload_dropped(context: &Context) -> bool {
    // A kernel that has not been loaded yet expects the values that its siblings have left.
    let declared = KernelCode::declared();
    let sources: HashSet<_> = (declared.iter().filter_map(|code| code.native.as_ref()))
        .map(|native| (&native.source, &native.headers, &native.options))
        .collect();
    let mut registry = lock(&REGISTRY);
    let dropped = Vec::from_iter(registry.loaded.extract_if(|(ordinal, code), lease| {
        *ordinal == context.ordinal
            && Arc::strong_count(&lease.0) == 1
            && !sources.contains(&(&code.source, &code.headers, &code.options))
    }));
    registry.kept = registry.loaded.len();
    drop(registry);
    let modules =
        (dropped.iter()).flat_map(|(_, lease)| std::mem::take(&mut lock(&lease.0).modules));
    let unload = |module: Module| {
        // SAFETY: nothing can launch its functions any more, and the driver waits for those that are queued.
        context.release(|driver| unsafe { call!(driver, cuModuleUnload(module.raw.0)) })
    };
    modules.map(unload).count() > 0
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Lease")
    }
}

impl Loaded {
    fn load(
        &mut self,
        context: &'static Context,
        code: &Code,
        entry: &str,
        siblings: impl FnOnce() -> Vec<Arc<str>>,
    ) -> Result<Function> {
        if let Some(function) = self.find(context, entry, entry)? {
            return Ok(function);
        }
        let missing = || {
            let message = format!(
                "kernel `{entry}` is not in its module; give the mangled name, or declare it `extern \"C\"`"
            );
            Error::new(ErrorKind::Compile, message)
        };
        let module = match &code.source {
            NativeSource::Cuda(source) => {
                let options: Vec<_> = code.options.iter().map(String::as_str).collect();
                let unit = Unit {
                    source,
                    headers: &code.headers,
                    options: &options,
                    architecture: &code.architecture,
                };
                let image = shipped::image(&unit, &[entry])?;
                if let Some(function) = self.find(context, entry, &image.symbols[0])? {
                    return Ok(function);
                }
                let is_placed = self.modules.iter().any(|module| module.has_variables);
                if is_placed && image.variable_users == VariableUsers::Entry {
                    return Err(declared_too_late(entry));
                }
                let has_variables = !is_placed && image.variable_users != VariableUsers::None;
                let siblings = if has_variables {
                    siblings()
                } else {
                    Vec::new()
                };
                let (entries, image) = match siblings.iter().any(|name| **name != *entry) {
                    true => unit.with_siblings(entry, &siblings, shipped::image)?,
                    false => (vec![entry], image),
                };
                let names = entries.iter().map(ToString::to_string);
                Module {
                    raw: load_image(context, entry, &image.bytes)?,
                    symbols: names.zip(image.symbols).collect(),
                    has_variables,
                }
            }
            _ if !self.modules.is_empty() => return Err(missing()),
            NativeSource::Ptx(text) => {
                let text = text.trim_start_matches('\u{feff}');
                Module::whole(load_image(context, entry, text.as_bytes())?)
            }
            NativeSource::Cubin(image) => Module::whole(load_image(context, entry, image)?),
            _ => {
                let message = format!("kernel `{entry}` is not in a form that CUDA loads");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };
        self.modules.push(module);
        self.find(context, entry, entry)?.ok_or_else(missing)
    }

    /// Looks in the oldest module first, since a later one may have a copy of each plain kernel, with
    /// variables of its own. A module that was compiled with `entry` knows its symbol best.
    fn find(
        &self,
        context: &'static Context,
        entry: &str,
        symbol: &str,
    ) -> Result<Option<Function>> {
        for module in &self.modules {
            let symbol = module.symbols.get(entry).map_or(symbol, String::as_str);
            let (symbol, mut raw) = (CString::new(symbol).unwrap_or_default(), null_mut());
            let get = context.driver.api.cuModuleGetFunction;
            // SAFETY: the module is loaded in the current context, and both pointers outlive the call.
            let status = unsafe { get(&mut raw, module.raw.0, symbol.as_ptr()) };
            if status != Status::NOT_FOUND {
                let found = context.driver.check(status, "cuModuleGetFunction");
                found.map_err(|cause| failed(entry, "does not load", cause))?;
                let raw = Handle(raw);
                return Ok(Some(Function { context, raw }));
            }
        }
        Ok(None)
    }
}

impl Module {
    /// One that has all the kernels of its code.
    fn whole(raw: Handle<CUmodule>) -> Self {
        Self {
            raw,
            symbols: HashMap::new(),
            has_variables: true,
        }
    }
}

fn declared_too_late(entry: &str) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format_args!(
            "kernel `{entry}` cannot share the `__device__` variables of its source, which was loaded before it was declared\n\
             help: declare it before the first launch of that source's kernels, or instantiate it in the source"
        ),
    )
}

fn failed(entry: &str, what: &str, cause: Error) -> Error {
    match cause.kind() {
        ErrorKind::Compile | ErrorKind::Other => Error::caused_by(
            ErrorKind::Compile,
            format_args!("kernel `{entry}` {what}"),
            cause,
        ),
        _ => cause,
    }
}

fn load_image(context: &Context, entry: &str, image: &[u8]) -> Result<Handle<CUmodule>> {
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
            context.driver,
            cuModuleLoadDataEx(
                &mut module,
                aligned.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr()
            )
        )
    };
    loaded.map(|()| Handle(module)).map_err(|cause| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        let what = format!("does not load\n{}", log.to_string_lossy());
        failed(entry, what.trim_end(), cause)
    })
}
