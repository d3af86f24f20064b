//! The part of [cuBLASLt](https://docs.nvidia.com/cuda/cublas/#using-the-cublaslt-api) that a product
//! needs. It is the same in CUDA 12 and 13.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use bytemuck::Pod;
use gpu_core::{Error, ErrorKind, Result};

/// A handle or a descriptor.
pub type Raw = *mut c_void;
type Status = c_int;
type Set = unsafe extern "C" fn(Raw, c_int, *const c_void, usize) -> Status;
type Destroy = unsafe extern "C" fn(Raw) -> Status;

/// `cublasLtMatmulHeuristicResult_t`
#[derive(Default)]
#[repr(C)]
pub struct Heuristic {
    pub algorithm: [u64; 8],
    workspace_bytes: usize,
    rest: [c_int; 6],
}

macro_rules! api {
    ($($name:ident: $type:ty,)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: $type,)*
            _library: libloading::Library,
        }

        impl Api {
            fn load() -> Option<Self> {
                let found = gpu_cuda::libraries::cublaslt().ok()?;
                // SAFETY: gpulane has loaded this file already, and each type is that of the function
                // in `cublasLt.h`.
                unsafe {
                    let library = libloading::Library::new(found.path).ok()?;
                    Some(Self { $($name: *library.get(stringify!($name)).ok()?,)* _library: library })
                }
            }
        }
    };
}

api! {
    cublasLtCreate: unsafe extern "C" fn(*mut Raw) -> Status,
    cublasLtGetStatusName: unsafe extern "C" fn(Status) -> *const c_char,
    cublasLtMatmulDescCreate: unsafe extern "C" fn(*mut Raw, c_int, c_int) -> Status,
    cublasLtMatmulDescSetAttribute: Set,
    cublasLtMatmulDescDestroy: Destroy,
    cublasLtMatrixLayoutCreate: unsafe extern "C" fn(*mut Raw, c_int, u64, u64, i64) -> Status,
    cublasLtMatrixLayoutSetAttribute: Set,
    cublasLtMatrixLayoutDestroy: Destroy,
    cublasLtMatmulPreferenceCreate: unsafe extern "C" fn(*mut Raw) -> Status,
    cublasLtMatmulPreferenceSetAttribute: Set,
    cublasLtMatmulPreferenceDestroy: Destroy,
    cublasLtMatmulAlgoGetHeuristic:
        unsafe extern "C" fn(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut Heuristic, *mut c_int) -> Status,
    cublasLtMatmul: unsafe extern "C" fn(
        Raw, Raw, *const c_void, Raw, Raw, Raw, Raw, *const c_void, Raw, Raw, Raw, Raw,
        *const [u64; 8], Raw, usize, Raw,
    ) -> Status,
}

/// The library, if it is installed.
pub fn get() -> Option<&'static Api> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    API.get_or_init(Api::load).as_ref()
}

/// An object of the library's, which is destroyed when this is dropped.
pub struct Descriptor<'a> {
    pub raw: Raw,
    api: &'a Api,
    set: Set,
    destroy: Destroy,
}

impl Api {
    pub fn check(&self, status: Status, doing: &str) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            3 => ErrorKind::OutOfMemory,
            15 => ErrorKind::Unsupported,
            _ => ErrorKind::Other,
        };
        // SAFETY: it gives a static string for any number.
        let name =
            unsafe { CStr::from_ptr((self.cublasLtGetStatusName)(status)) }.to_string_lossy();
        Err(Error::new(
            kind,
            format_args!("cuBLASLt gave {name} when {doing}"),
        ))
    }

    fn describe(
        &self,
        set: Set,
        destroy: Destroy,
        create: impl FnOnce(&mut Raw) -> Status,
    ) -> Result<Descriptor<'_>> {
        let mut raw = null_mut();
        self.check(create(&mut raw), "describing a product")?;
        Ok(Descriptor {
            raw,
            api: self,
            set,
            destroy,
        })
    }

    pub fn operation(&self, compute: c_int, scale: c_int) -> Result<Descriptor<'_>> {
        // SAFETY: it checks the numbers, and writes only `raw`.
        let create =
            |raw: &mut Raw| unsafe { (self.cublasLtMatmulDescCreate)(raw, compute, scale) };
        self.describe(
            self.cublasLtMatmulDescSetAttribute,
            self.cublasLtMatmulDescDestroy,
            create,
        )
    }

    /// A column-major matrix.
    pub fn layout(
        &self,
        element: c_int,
        rows: u64,
        columns: u64,
        pitch: i64,
    ) -> Result<Descriptor<'_>> {
        // SAFETY: as above.
        let create = |raw: &mut Raw| unsafe {
            (self.cublasLtMatrixLayoutCreate)(raw, element, rows, columns, pitch)
        };
        self.describe(
            self.cublasLtMatrixLayoutSetAttribute,
            self.cublasLtMatrixLayoutDestroy,
            create,
        )
    }

    pub fn preference(&self) -> Result<Descriptor<'_>> {
        // SAFETY: as above.
        let create = |raw: &mut Raw| unsafe { (self.cublasLtMatmulPreferenceCreate)(raw) };
        self.describe(
            self.cublasLtMatmulPreferenceSetAttribute,
            self.cublasLtMatmulPreferenceDestroy,
            create,
        )
    }
}

impl Descriptor<'_> {
    pub fn with<T: Pod>(self, attribute: c_int, value: T) -> Result<Self> {
        // SAFETY: the descriptor is alive. It copies the value, and refuses one of the wrong size.
        let status = unsafe {
            (self.set)(
                self.raw,
                attribute,
                (&raw const value).cast(),
                size_of::<T>(),
            )
        };
        self.api
            .check(status, "describing a product")
            .map(|()| self)
    }
}

impl Drop for Descriptor<'_> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and queued work does not need it.
        unsafe { (self.destroy)(self.raw) };
    }
}
