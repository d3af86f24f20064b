//! NVIDIA's shared libraries, as gpulane finds them.
//!
//! A library's setting (`GPULANE_LIBCUDA`, `GPULANE_LIBNVRTC`, `GPULANE_LIBCUBLASLT`, `GPULANE_LIBNCCL`,
//! `GPULANE_LIBCUPTI` or `GPULANE_LIBNVML`) names its file or its folder, and then nothing else is tried.
//! Otherwise the search goes through the loader's own path, the CUDA toolkit (`CUDA_HOME`, `CUDA_PATH`,
//! `/usr/local/cuda`), the active conda environment, and the `nvidia/*/lib` folders that pip installs.

use std::sync::OnceLock;

use gpu_core::{Error, ErrorKind, Result};

pub use crate::loader::Found;
use crate::loader::{Library, Wanted};

/// The driver. Its version is the newest CUDA that it supports.
pub fn driver() -> Result<Found> {
    let driver = crate::driver::get()?;
    Ok(Found {
        path: driver.path.clone(),
        version: format!("{}.{}", driver.version / 1000, driver.version % 1000 / 10),
    })
}

/// NVRTC, which compiles CUDA C++ and WGSL kernels.
pub fn nvrtc() -> Result<Found> {
    crate::compile::nvrtc::get().map(|nvrtc| nvrtc.found.clone())
}

/// NCCL, which runs collectives.
pub fn nccl() -> Result<Found> {
    crate::nccl::api::get().map(|nccl| nccl.found.clone())
}

/// NVML, which knows the paths between devices.
pub fn nvml() -> Result<Found> {
    crate::nvml::get().map(|nvml| nvml.found.clone())
}

/// CUPTI, which gives a profile its device times and counters.
pub fn cupti() -> Result<Found> {
    crate::cupti::api::get().map(|cupti| cupti.found.clone())
}

/// cuBLASLt, which multiplies matrices. It stays loaded, so opening [`Found::path`] costs little.
pub fn cublaslt() -> Result<Found> {
    static CUBLASLT: OnceLock<Result<Found>> = OnceLock::new();
    CUBLASLT.get_or_init(find_cublaslt).clone()
}

fn find_cublaslt() -> Result<Found> {
    const VERSION: &str = "cublasLtGetVersion";
    let old_driver = crate::driver::is_older_than_13();
    let names = if cfg!(windows) {
        ["cublasLt64_13.dll", "cublasLt64_12.dll"]
    } else {
        ["libcublasLt.so.13", "libcublasLt.so.12"]
    };
    let install = if old_driver {
        "run `pip install nvidia-cublas-cu12`"
    } else {
        "run `pip install nvidia-cublas`"
    };
    let library = Library::find(&Wanted {
        what: "cuBLASLt, which multiplies matrices,",
        setting: "GPULANE_LIBCUBLASLT",
        names: &names[usize::from(old_driver)..],
        in_toolkits: true,
        install,
    })?;
    // SAFETY: this is the function's type in `cublasLt.h`, and it has no precondition.
    let number = unsafe { library.function::<unsafe extern "C" fn() -> usize>(VERSION)?() };
    let (path, major) = (library.path(VERSION), number / 10_000);
    let version = format!("{major}.{}.{}", number / 100 % 100, number % 100);
    if major < 12 || (major > 12 && old_driver) {
        let why = if major < 12 {
            "is too old"
        } else {
            "needs a newer driver"
        };
        let message = format!("cuBLASLt {version} ({}) {why}; {install}", path.display());
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(Found { path, version })
}
