//! The peer: NCCL's C API, called as its manual says.

use std::ffi::{c_int, c_void};

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use gpulane::Collective;

use crate::Outcome;

type Comm = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` of version 2.14, which has only the mode.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

const IN_PROGRESS: c_int = 7;
const FLOAT: c_int = 7;
const SUM: c_int = 0;

type AllReduce =
    unsafe extern "C" fn(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, Comm, CUstream) -> c_int;

/// It lives until the process ends.
pub struct Communicator {
    raw: Comm,
    all_reduce: AllReduce,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
}

impl Communicator {
    /// A communicator of the same ranks as `world`, on the current device.
    pub fn beside(world: &Collective, blocking: bool) -> Outcome<Self> {
        type NewId = unsafe extern "C" fn(*mut UniqueId) -> c_int;
        type Init = unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_int;
        let path = gpulane::cuda::libraries::nccl()?.path;
        // SAFETY: gpulane has loaded this file for good, and the types are those in `nccl.h`.
        let (new_id, init, mut this) = unsafe {
            let library = libloading::Library::new(path)?;
            let this = Self {
                raw: std::ptr::null_mut(),
                all_reduce: *library.get("ncclAllReduce")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
            };
            (
                *library.get::<NewId>("ncclGetUniqueId")?,
                *library.get::<Init>("ncclCommInitRankConfig")?,
                this,
            )
        };

        let mut id = UniqueId([0; 128]);
        if world.rank() == 0 {
            // SAFETY: `id` outlives the call.
            this.finish(unsafe { new_id(&mut id) })?;
        }
        let stream = world.device().stream("id")?;
        let mut carried = stream.upload(&id.0)?;
        world.broadcast(&stream, &mut carried, 0)?;
        id.0.copy_from_slice(&stream.download(&carried)?.wait()?);

        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21400,
            blocking: blocking.into(),
        };
        let (size, rank) = (world.size().try_into()?, world.rank().try_into()?);
        // SAFETY: both pointers outlive the call, and `config` is a valid one of its stated version.
        let status = unsafe { init(&mut this.raw, size, id, rank, &mut config) };
        this.finish(status).map(|()| this)
    }

    /// Sums `len` floats in place. The call is on `stream` when this returns, as it must be before
    /// anything else is queued there or on the communicator.
    ///
    /// # Safety
    ///
    /// `buffer` has `len` floats that nothing unordered uses, and all ranks make the same call.
    #[inline]
    pub unsafe fn all_reduce(&self, stream: CUstream, buffer: CUdeviceptr, len: usize) -> Outcome {
        // SAFETY: the communicator is alive, and the caller promises the rest.
        self.finish(unsafe { (self.all_reduce)(buffer, buffer, len, FLOAT, SUM, self.raw, stream) })
    }

    #[inline]
    fn finish(&self, mut status: c_int) -> Outcome {
        while status == IN_PROGRESS {
            // SAFETY: only a live communicator is in progress, and `status` outlives the call.
            let asked = unsafe { (self.async_error)(self.raw, &mut status) };
            status = if asked == 0 { status } else { asked };
        }
        match status {
            0 => Ok(()),
            _ => Err(format!("raw NCCL returned {status}").into()),
        }
    }
}
