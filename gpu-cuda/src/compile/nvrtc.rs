//! [NVRTC](https://docs.nvidia.com/cuda/nvrtc/), NVIDIA's compiler as a library.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use gpu_core::{Error, ErrorKind, Result};

use super::{Architecture, Compiled};
use crate::driver;
use crate::libraries::{self, Found, Library, Wanted, functions};

type Program = *mut c_void;

functions!(Api -> c_int {
    fn nvrtcVersion(*mut c_int, *mut c_int);
    fn nvrtcGetNumSupportedArchs(*mut c_int);
    fn nvrtcGetSupportedArchs(*mut c_int);
    fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    fn nvrtcDestroyProgram(*mut Program);
    fn nvrtcAddNameExpression(Program, *const c_char);
    fn nvrtcCompileProgram(Program, c_int, *const *const c_char);
    fn nvrtcGetLoweredName(Program, *const c_char, *mut *const c_char);
    fn nvrtcGetProgramLogSize(Program, *mut usize);
    fn nvrtcGetProgramLog(Program, *mut c_char);
    fn nvrtcGetCUBINSize(Program, *mut usize);
    fn nvrtcGetCUBIN(Program, *mut c_char);
    fn nvrtcGetPTXSize(Program, *mut usize);
    fn nvrtcGetPTX(Program, *mut c_char);
});

pub(crate) struct Nvrtc {
    api: Api,
    pub found: Found,
    /// The compute capabilities that it compiles for.
    architectures: Vec<c_int>,
    /// Where the toolkit's headers are, such as `cuda_fp16.h`.
    includes: Vec<PathBuf>,
}

pub(crate) fn get() -> Result<&'static Nvrtc> {
    static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
    NVRTC
        .get_or_init(Nvrtc::load)
        .as_ref()
        .map_err(Clone::clone)
}

fn check(status: c_int, function: &str) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(Error::new(
            ErrorKind::Compile,
            format_args!("{function} returned NVRTC's error {status}"),
        ))
    }
}

impl Nvrtc {
    fn load() -> Result<Self> {
        // A driver loads what its own major version, or an older one, has compiled.
        let old_driver = driver::get().is_ok_and(|driver| driver.version < 13000);
        let names = if cfg!(windows) {
            ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
        } else {
            ["libnvrtc.so.13", "libnvrtc.so.12"]
        };
        let library = Library::find(&Wanted {
            what: "NVRTC, which compiles kernels,",
            setting: "GPULANE_LIBNVRTC",
            names: &names[usize::from(old_driver)..],
            in_toolkits: true,
            install: if old_driver {
                "run `pip install nvidia-cuda-nvrtc-cu12`"
            } else {
                "run `pip install nvidia-cuda-nvrtc`"
            },
        })?;
        let api = Api::load(&library)?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the outputs outlive the calls.
        unsafe {
            check((api.nvrtcVersion)(&mut major, &mut minor), "nvrtcVersion")?;
            check(
                (api.nvrtcGetNumSupportedArchs)(&mut count),
                "nvrtcGetNumSupportedArchs",
            )?;
        }
        let mut architectures = vec![0; count.max(0) as usize];
        // SAFETY: there is room for as many as NVRTC has said.
        unsafe {
            check(
                (api.nvrtcGetSupportedArchs)(architectures.as_mut_ptr()),
                "nvrtcGetSupportedArchs",
            )
        }?;

        let path = library.path("nvrtcVersion");
        let folder = path.parent().unwrap_or(Path::new(""));
        // NVRTC opens this by name alone, which fails off the loader's path unless it is loaded already.
        let builtins = if cfg!(windows) {
            format!("nvrtc-builtins64_{major}{minor}.dll")
        } else {
            format!("libnvrtc-builtins.so.{major}.{minor}")
        };
        let _ = libraries::open(&folder.join(builtins));
        let includes = [
            "../include",
            "../include/cccl",
            "../../cuda_runtime/include",
        ]
        .map(|relative| folder.join(relative));
        let includes = includes.into_iter().filter(|folder| {
            folder.join("cuda_fp16.h").exists() || folder.join("cuda/std").exists()
        });
        Ok(Self {
            api,
            architectures,
            includes: includes.collect(),
            found: Found {
                path,
                version: format!("{major}.{minor}"),
            },
        })
    }

    pub(super) fn compile(
        &self,
        source: &str,
        entry: &str,
        options: &[&str],
        architecture: Architecture<'_>,
    ) -> Result<Compiled> {
        let own_target = options
            .iter()
            .any(|option| option.starts_with("-arch") || option.starts_with("--gpu-architecture"));
        let target = (!own_target)
            .then(|| architecture.target(&self.architectures, &self.found.version))
            .transpose()?
            .map(|target| format!("--gpu-architecture={target}"));
        let includes = self
            .includes
            .iter()
            .map(|folder| format!("-I{}", folder.display()));

        let failed = |why: &str| {
            Error::new(
                ErrorKind::Compile,
                format_args!("kernel `{entry}` does not compile:\n{}", why.trim_end()),
            )
        };
        let text = |text: &str| {
            CString::new(text).map_err(|_| failed("its source, name or options hold a zero byte"))
        };
        let flags = options
            .iter()
            .map(|&option| option.to_owned())
            .chain(target)
            .chain(includes)
            .map(|flag| text(&flag))
            .collect::<Result<Vec<_>>>()?;
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();
        let (source, name) = (text(source)?, text(entry)?);

        let api = &self.api;
        let mut program = Owned(api, null_mut());
        // SAFETY: the strings end in zero and outlive the calls, `flags` has as many as is said, and
        // the lowered name is copied while its program lives.
        unsafe {
            check(
                (api.nvrtcCreateProgram)(
                    &mut program.1,
                    source.as_ptr(),
                    c"kernel.cu".as_ptr(),
                    0,
                    null(),
                    null(),
                ),
                "nvrtcCreateProgram",
            )?;
            check(
                (api.nvrtcAddNameExpression)(program.1, name.as_ptr()),
                "nvrtcAddNameExpression",
            )?;
            let status = (api.nvrtcCompileProgram)(program.1, flags.len() as c_int, flags.as_ptr());
            if status != 0 {
                let log = program.output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
                let log = String::from_utf8_lossy(&log).replace('\0', "");
                return Err(failed(&if log.trim().is_empty() {
                    format!("NVRTC's error {status}")
                } else {
                    log
                }));
            }
            let mut symbol = null();
            check(
                (api.nvrtcGetLoweredName)(program.1, name.as_ptr(), &mut symbol),
                "nvrtcGetLoweredName",
            )?;
            let symbol = CStr::from_ptr(symbol).to_string_lossy().into_owned();
            let mut image = program.output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?;
            if image.is_empty() {
                image = program.output(api.nvrtcGetPTXSize, api.nvrtcGetPTX)?;
            }
            Ok(Compiled {
                image,
                symbol,
                cached: false,
            })
        }
    }
}

struct Owned<'a>(&'a Api, Program);

impl Owned<'_> {
    /// # Safety
    ///
    /// `size` gives the room that `get` needs.
    unsafe fn output(
        &self,
        size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
        get: unsafe extern "C" fn(Program, *mut c_char) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is alive, and `len` outlives the call.
        unsafe { check(size(self.1, &mut len), "reading an output's size") }?;
        let mut bytes = vec![0u8; len];
        if len > 0 {
            // SAFETY: the caller promises that this is the room needed.
            unsafe { check(get(self.1, bytes.as_mut_ptr().cast()), "reading an output") }?;
        }
        Ok(bytes)
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        if !self.1.is_null() {
            // SAFETY: the program is alive, and is destroyed once.
            unsafe { (self.0.nvrtcDestroyProgram)(&mut self.1) };
        }
    }
}
