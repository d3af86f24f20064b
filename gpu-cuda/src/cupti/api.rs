//! The functions of [CUPTI](https://docs.nvidia.com/cupti/) that tracing uses.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use gpu_core::{Error, ErrorKind, Result};

use super::layout::CallbackData;
use crate::driver::sys::CUcontext;
use crate::loader::{Found, Library, Wanted, functions};

pub(super) type Subscriber = *mut c_void;
type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const CallbackData);
type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(CUcontext, u32, *mut u8, usize, usize);

functions!(Api -> c_int {
    fn cuptiGetVersion(*mut u32);
    fn cuptiGetResultString(c_int, *mut *const c_char);
    fn cuptiGetTimestamp(*mut u64);
    fn cuptiGetDeviceId(CUcontext, *mut u32);
    fn cuptiSubscribe(*mut Subscriber, Callback, *mut c_void);
    fn cuptiUnsubscribe(Subscriber);
    fn cuptiGetCallbackName(u32, u32, *mut *const c_char);
    fn cuptiEnableCallback(u32, Subscriber, u32, u32);
    fn cuptiActivityRegisterCallbacks(Request, Complete);
    fn cuptiActivityEnable(u32);
    fn cuptiActivityDisable(u32);
    fn cuptiActivityGetNextRecord(*mut u8, usize, *mut *mut u32);
    fn cuptiActivityFlushAll(u32);
});

/// Calls a function of a table, and makes an error of its status.
macro_rules! cupti_call {
    ($cupti:expr, $table:expr, $function:ident($($arg:expr),* $(,)?)) => {
        $cupti.check(($table.$function)($($arg),*), stringify!($function))
    };
}
pub(super) use cupti_call;

/// The versions whose records are known: those of CUDA 12 and 13.
const KNOWN: std::ops::Range<u32> = 18..140_000;

pub(crate) struct Cupti {
    pub(super) api: Api,
    pub(super) library: Library,
    pub found: Found,
}

pub(crate) fn get() -> Result<&'static Cupti> {
    static CUPTI: OnceLock<Result<Cupti>> = OnceLock::new();
    CUPTI.get_or_init(load).as_ref().map_err(Clone::clone)
}

fn load() -> Result<Cupti> {
    // CUPTI 13 needs a driver for CUDA 13.
    let old_driver = crate::driver::is_older_than_13();
    // On Windows it is named for its own release, and 2025.3 is the first for CUDA 13.
    let names: &[_] = match (cfg!(windows), old_driver) {
        (false, false) => &["libcupti.so.13", "libcupti.so.12"],
        (false, true) => &["libcupti.so.12"],
        (true, false) => &["cupti64_*.dll"],
        (true, true) => &[
            "cupti64_2025.2*.dll",
            "cupti64_2025.1*.dll",
            "cupti64_2024*.dll",
            "cupti64_2023*.dll",
            "cupti64_2022.4*.dll",
        ],
    };
    let library = Library::find(&Wanted {
        what: "CUPTI, which traces the GPU,",
        setting: "GPULANE_LIBCUPTI",
        names,
        in_toolkits: true,
        install: if old_driver {
            "run `pip install nvidia-cuda-cupti-cu12`"
        } else {
            "run `pip install nvidia-cuda-cupti`"
        },
    })?;
    let (api, mut version) = (Api::load(&library)?, 0);
    // SAFETY: `version` outlives the call, and stays unknown if that fails.
    unsafe { (api.cuptiGetVersion)(&mut version) };
    let path = library.path("cuptiGetVersion");
    if !KNOWN.contains(&version) {
        return Err(Error::new(
            ErrorKind::Unavailable,
            format_args!(
                "CUPTI ({}) has version {version}; set GPULANE_LIBCUPTI to that of CUDA 12 or 13",
                path.display()
            ),
        ));
    }
    let version = match version {
        130_000.. => format!("{}.{}", version / 10_000, version / 100 % 100),
        _ => format!("12 (API {version})"),
    };
    Ok(Cupti {
        api,
        library,
        found: Found { path, version },
    })
}

impl Cupti {
    pub(super) fn check(&self, status: c_int, function: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: `name` outlives the call, and is then null or a static string.
        let name = unsafe {
            (self.api.cuptiGetResultString)(status, &mut name);
            text(name).to_string_lossy()
        };
        Err(Error::new(
            ErrorKind::Unavailable,
            format_args!("{function} gave {name} ({status}){}", advice(status)),
        ))
    }
}

fn advice(status: c_int) -> &'static str {
    match status {
        26 => ": another program, such as DCGM or Nsight Compute, is using the GPU's counters",
        35 | 40 => {
            ": the driver keeps the GPU's counters for administrators. Run as root, in a container \
             with `--cap-add SYS_ADMIN`, or put `options nvidia \
             NVreg_RestrictProfilingToAdminUsers=0` in a file in /etc/modprobe.d and reboot"
        }
        39 => ": another tool in this process, such as Nsight or PyTorch's profiler, has CUPTI",
        _ => "",
    }
}

/// # Safety
///
/// `pointer` is null, or a C string that lives for `'a`.
pub(super) unsafe fn text<'a>(pointer: *const c_char) -> &'a CStr {
    if pointer.is_null() {
        return c"";
    }
    // SAFETY: this is what the caller promises.
    unsafe { CStr::from_ptr(pointer) }
}
