//! The functions of [NCCL](https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api.html) that are used.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use gpu_core::{Error, ErrorKind, Result};

use crate::driver::sys::CUstream;
use crate::loader::{Found, Library, Wanted, functions};

pub(super) type Comm = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of 2.18. Later versions give the fields after these their defaults.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
}

impl Config {
    /// For a blocking communicator that shares its resources with those split from it.
    pub(super) fn new(least: Option<u32>, most: Option<u32>, network: Option<&CStr>) -> Self {
        const UNSET: c_int = c_int::MIN;
        let channels =
            |count: Option<u32>| count.map_or(UNSET, |it| it.try_into().unwrap_or(c_int::MAX));
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21800,
            blocking: 1,
            cga_cluster_size: UNSET,
            min_ctas: channels(least),
            max_ctas: channels(most),
            net_name: network.map_or(std::ptr::null(), CStr::as_ptr),
            split_share: 1,
        }
    }
}

functions!(Api -> c_int {
    fn ncclGetUniqueId(*mut UniqueId);
    fn ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config);
    fn ncclCommSplit(Comm, c_int, c_int, *mut Comm, *mut Config);
    fn ncclCommGetAsyncError(Comm, *mut c_int);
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
    version: c_int,
    pub found: Found,
}

/// The library, unless there is none or its release is refused.
pub(crate) fn get() -> Result<&'static Nccl> {
    loaded().and_then(|nccl| nccl.check_release().map(|()| nccl))
}

/// The library, whatever its release.
pub(super) fn loaded() -> Result<&'static Nccl> {
    static NCCL: OnceLock<Result<Nccl>> = OnceLock::new();
    NCCL.get_or_init(Nccl::load).as_ref().map_err(Clone::clone)
}

fn install() -> &'static str {
    if crate::driver::is_older_than_13() {
        "run `pip install nvidia-nccl-cu12 --upgrade`"
    } else {
        "run `pip install nvidia-nccl-cu13 --upgrade`"
    }
}

fn dotted(version: c_int) -> String {
    let (major, minor, patch) = (version / 10000, version / 100 % 100, version % 100);
    format!("{major}.{minor}.{patch}")
}

impl Nccl {
    fn load() -> Result<Self> {
        let library = Library::find(&Wanted {
            what: "NCCL, which runs collectives at full speed,",
            setting: "GPULANE_LIBNCCL",
            names: &["libnccl.so.2", "libnccl.so"],
            in_toolkits: true,
            install: install(),
        })?;
        let (api, mut version) = (Api::load(&library)?, 0);
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
        // SAFETY: `version` outlives the call, and the types are those of the functions in `nccl.h`.
        let last_error = unsafe {
            library.function::<GetVersion>("ncclGetVersion")?(&mut version);
            library.function("ncclGetLastError")?
        };
        Ok(Self {
            api,
            last_error,
            version,
            found: Found {
                path: library.path("ncclGetVersion"),
                version: dotted(version),
            },
        })
    }

    /// Refuses the releases that are known to give wrong results.
    ///
    /// Later ones have three more such faults, none of which gpulane can meet. It gives NCCL no
    /// communicator of one rank, whose average skips its tail before 2.29.7. It registers no memory for
    /// the symmetric kernels of 2.27 to 2.29, and does not use the non-blocking sends of 2.23 and before.
    pub(super) fn check_release(&self) -> Result<()> {
        self.require(21803, "can corrupt data in its tree algorithm")
    }

    /// Refuses those that give wrong results to several ranks in one group.
    pub(super) fn check_release_for_local_ranks(&self) -> Result<()> {
        self.require(22105, "can skip calls of several ranks in one process")
    }

    fn require(&self, fixed_in: c_int, fault: &str) -> Result<()> {
        if self.version >= fixed_in {
            return Ok(());
        }
        let (Found { path, version }, fixed_in) = (&self.found, dotted(fixed_in));
        let (path, install) = (path.display(), install());
        let message = format!("NCCL {version} ({path}) {fault}, which {fixed_in} fixed; {install}");
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    #[inline]
    pub(super) fn check(&self, status: c_int, function: &str) -> Result<()> {
        match status {
            0 => Ok(()),
            _ => Err(self.error(status, function)),
        }
    }

    #[cold]
    fn error(&self, status: c_int, function: &str) -> Error {
        // SAFETY: the argument is unused, and the result is a static buffer that ends in zero.
        let detail =
            unsafe { CStr::from_ptr((self.last_error)(std::ptr::null_mut())) }.to_string_lossy();
        let (kind, what) = match status {
            1 if detail.contains("out of memory") => (ErrorKind::OutOfMemory, "a CUDA error"),
            1 => (ErrorKind::Other, "a CUDA error"),
            2 => (ErrorKind::Other, "a system error"),
            4 | 5 => (ErrorKind::InvalidArgument, "invalid usage"),
            6 => (
                ErrorKind::PeerLost,
                "an error of a remote rank or of the network",
            ),
            7 => (
                ErrorKind::InvalidArgument,
                "that it is non-blocking, so nccl.conf must not set NCCL_COMM_BLOCKING=0",
            ),
            _ => (ErrorKind::Other, "an internal error"),
        };
        Error::new(
            kind,
            format_args!(
                "{function} reported {what}: {}; NCCL_DEBUG=WARN tells more",
                detail.trim()
            ),
        )
    }
}
