//! The loaded CUDA driver, and its errors as ours.

mod api;
pub(crate) mod sys;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::OnceLock;

pub(crate) use api::{FunctionAttribute, LaunchAttribute, LaunchConfig};
use gpu_core::internal::Forks;
use gpu_core::{Error, ErrorKind, Result};

use crate::loader::{Library, Wanted};

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    pub const INVALID_CONTEXT: Self = Self(201);
    pub const NOT_FOUND: Self = Self(500);
    pub const NOT_READY: Self = Self(600);
    pub const STREAM_CAPTURE_INVALIDATED: Self = Self(901);

    fn kind(self) -> ErrorKind {
        match self.0 {
            2 => ErrorKind::OutOfMemory,
            // A stub library, a busy or missing device, or a driver that does not match the kernel's.
            34 | 46 | 100 | 101 | 802..=804 => ErrorKind::Unavailable,
            // A bad image or PTX, or a missing entry.
            200 | 209 | 218 | 221 | 222 | 300 | 500 => ErrorKind::Compile,
            701 | 801 => ErrorKind::Unsupported,
            // These and the next stick to the context until the process ends.
            700 | 702 | 710 | 714..=719 | 721 => ErrorKind::KernelFault,
            4 | 214 | 220 | 226 | 709 | 810 | 911 | 999 => ErrorKind::DeviceLost,
            _ => ErrorKind::Other,
        }
    }
}

pub(crate) struct Driver {
    pub api: api::Api,
    pub optional: api::Optional,
    pub library: Library,
    pub path: PathBuf,
    /// 1000 × major + 10 × minor.
    pub version: i32,
}

/// Calls a function of the driver, and gives a `Result` that names it.
macro_rules! call {
    ($driver:expr, $function:ident($($arg:expr),* $(,)?)) => {
        $driver.check(($driver.api.$function)($($arg),*), stringify!($function))
    };
}
pub(crate) use call;

/// The driver, loaded and initialised.
pub(crate) fn get() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    check_not_forked()?;
    DRIVER
        .get_or_init(Driver::load)
        .as_ref()
        .map_err(Clone::clone)
}

/// Whether there is a driver, and it cannot run the libraries and the code of CUDA 13.
pub(crate) fn is_older_than_13() -> bool {
    get().is_ok_and(|driver| driver.version < 13_000)
}

impl Driver {
    fn load() -> Result<Self> {
        let library = Library::find(&Wanted {
            what: "the CUDA driver",
            setting: "GPULANE_LIBCUDA",
            // Plain `libcuda.so` is often the toolkit's stub, so it comes last.
            names: if cfg!(windows) {
                &["nvcuda.dll"]
            } else {
                &["libcuda.so.1", "libcuda.so"]
            },
            in_toolkits: false,
            install: "install an NVIDIA driver for CUDA 12 or later (in a container, pass `--gpus all`)",
        })?;
        let (api, optional) = api::load(&library)?;
        let mut driver = Self {
            api,
            optional,
            path: library.path("cuInit"),
            library,
            version: 0,
        };
        let mut version = 0;
        // SAFETY: neither call has a precondition, and `version` outlives its call.
        let started = unsafe {
            call!(driver, cuInit(0)).and_then(|()| call!(driver, cuDriverGetVersion(&mut version)))
        };
        started.map_err(|cause| {
            let message = format!(
                "the CUDA driver ({}) cannot start: {cause}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
                driver.path.display()
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;
        driver.version = version;
        FORKS.watch();
        Ok(driver)
    }

    #[inline(always)]
    pub fn check(&self, status: Status, function: &'static str) -> Result<()> {
        if status == Status::SUCCESS {
            Ok(())
        } else {
            Err(self.error(status, function))
        }
    }

    #[cold]
    fn error(&self, status: Status, function: &str) -> Error {
        let describe = |describe: unsafe extern "C" fn(Status, *mut *const c_char) -> Status| {
            let mut text = std::ptr::null();
            // SAFETY: the driver refuses a value that it does not know. On success `text` is a static string.
            unsafe {
                (describe(status, &mut text) == Status::SUCCESS && !text.is_null())
                    .then(|| CStr::from_ptr(text).to_string_lossy())
            }
        };
        let name = describe(self.api.cuGetErrorName)
            .unwrap_or_else(|| format!("error {}", status.0).into());
        let text = describe(self.api.cuGetErrorString).unwrap_or("unknown error".into());
        let help = match status.kind() {
            ErrorKind::KernelFault => {
                "\nhelp: an earlier kernel faulted, and CUDA cannot recover in this process; \
                 find it on the simulator or under `compute-sanitizer`"
            }
            _ => "",
        };
        Error::new(
            status.kind(),
            format_args!("{function} returned {name} ({text}){help}"),
        )
    }
}

static FORKS: Forks = Forks::new("CUDA");

#[inline]
pub(crate) fn check_not_forked() -> Result<()> {
    FORKS.check()
}
