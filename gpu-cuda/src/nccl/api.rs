//! The functions of [NCCL](https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api.html) that are used.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use gpu_core::{Error, ErrorKind, Result};

use crate::loader::{Found, Library, Wanted, functions};

pub(super) type Comm = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of 2.18. Later versions give the fields after these their defaults.
#[repr(C)]
pub(crate) struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
    pub split_share: c_int,
}

/// The version whose [`Config`] this is, and the oldest that is accepted.
pub(super) const OLDEST: c_int = 21800;

pub(super) const IN_PROGRESS: c_int = 7;

functions!(Api -> c_int {
    fn ncclGetVersion(*mut c_int);
    fn ncclGetUniqueId(*mut UniqueId);
    fn ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config);
    fn ncclCommGetAsyncError(Comm, *mut c_int);
    fn ncclCommFinalize(Comm);
    fn ncclCommDestroy(Comm);
    fn ncclCommAbort(Comm);
    fn ncclGroupStart();
    fn ncclGroupEnd();
    fn ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream);
    fn ncclReduce(*const c_void, *mut c_void, usize, c_int, c_int, c_int, Comm, CUstream);
    fn ncclBroadcast(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream);
    fn ncclAllGather(*const c_void, *mut c_void, usize, c_int, Comm, CUstream);
    fn ncclReduceScatter(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream);
    fn ncclSend(*const c_void, usize, c_int, c_int, Comm, CUstream);
    fn ncclRecv(*mut c_void, usize, c_int, c_int, Comm, CUstream);
});

pub(crate) struct Nccl {
    pub(super) api: Api,
    last_error: unsafe extern "C" fn(Comm) -> *const c_char,
    pub found: Found,
}

pub(crate) fn get() -> Result<&'static Nccl> {
    static NCCL: OnceLock<Result<Nccl>> = OnceLock::new();
    NCCL.get_or_init(Nccl::load).as_ref().map_err(Clone::clone)
}

impl Nccl {
    fn load() -> Result<Self> {
        let old_driver = crate::driver::is_older_than_13();
        let library = Library::find(&Wanted {
            what: "NCCL, which runs collectives,",
            setting: "GPULANE_LIBNCCL",
            names: &["libnccl.so.2", "libnccl.so"],
            in_toolkits: true,
            install: if old_driver {
                "run `pip install nvidia-nccl-cu12`"
            } else {
                "run `pip install nvidia-nccl-cu13`"
            },
        })?;
        let api = Api::load(&library)?;
        let mut version = 0;
        // SAFETY: `version` outlives the call, and the type is that of the function in `nccl.h`.
        let last_error = unsafe {
            (api.ncclGetVersion)(&mut version);
            library.function("ncclGetLastError")?
        };
        if version < OLDEST {
            return Err(library.lacks("the settings of version 2.18"));
        }
        let version = format!(
            "{}.{}.{}",
            version / 10000,
            version / 100 % 100,
            version % 100
        );
        Ok(Self {
            api,
            last_error,
            found: Found {
                path: library.path("ncclGetVersion"),
                version,
            },
        })
    }

    /// A call that is still in progress has not failed.
    #[inline]
    pub(super) fn check(&self, status: c_int, function: &str) -> Result<()> {
        match status {
            0 | IN_PROGRESS => Ok(()),
            _ => Err(self.error(status, function)),
        }
    }

    #[cold]
    fn error(&self, status: c_int, function: &str) -> Error {
        let (kind, what) = match status {
            1 => (ErrorKind::Other, "a CUDA error"),
            2 => (ErrorKind::Other, "a system error"),
            4 | 5 => (ErrorKind::InvalidArgument, "invalid usage"),
            6 => (
                ErrorKind::PeerLost,
                "an error of a remote rank or of the network",
            ),
            _ => (ErrorKind::Other, "an internal error"),
        };
        // SAFETY: the argument is unused, and the result is a static buffer that ends in zero.
        let detail =
            unsafe { CStr::from_ptr((self.last_error)(std::ptr::null_mut())) }.to_string_lossy();
        Error::new(
            kind,
            format_args!(
                "{function} reported {what}: {}; NCCL_DEBUG=WARN tells more",
                detail.trim()
            ),
        )
    }
}
