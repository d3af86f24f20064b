//! Host memory, device memory and streams that other code owns.

use std::ffi::{c_uint, c_void};
use std::ptr::{NonNull, null_mut};

use gpu_core::backend::Access;
use gpu_core::{Error, ErrorKind, Result};

use crate::context::{Context, Handle};
use crate::driver::call;
use crate::driver::sys::CUpointer_attribute::*;
use crate::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY,
    CUmemorytype,
};
use crate::memory::{Allocation, Place};
use crate::stream::Stream;

/// `CU_STREAM_LEGACY`, which means the same however its user was compiled.
const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

impl Allocation {
    /// # Safety
    ///
    /// As for `Device::register`, or with `Access::Read` for `Device::register_read_only`.
    pub unsafe fn register(
        context: &'static Context,
        bytes: NonNull<[u8]>,
        access: Access,
    ) -> Result<Self> {
        let (_entered, start) = (context.enter()?, bytes.as_ptr().cast());
        let mut flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        if access == Access::Read {
            flags |= CU_MEMHOSTREGISTER_READ_ONLY;
        }
        // SAFETY: a context is current, and the bytes outlive their registration.
        let locked = unsafe {
            call!(
                context.driver,
                cuMemHostRegister_v2(start, bytes.len(), flags)
            )
        };
        locked.map_err(|cause| match cause.kind() {
            // Such as pages of a file, or pages that are registered already.
            ErrorKind::Other => Error::caused_by(
                ErrorKind::Unsupported,
                "CUDA cannot lock this memory",
                cause,
            ),
            _ => cause,
        })?;
        Ok(Self::lent(context, Place::Host(Handle(start))))
    }

    pub fn adopt(context: &'static Context, address: u64, bytes: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // A framework may map several allocations in a row, so only the two ends can be checked.
        for end in [address, address.wrapping_add(bytes as u64 - 1)] {
            let mut attributes = [
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            ];
            let (mut memory_type, mut ordinal): (c_uint, i32) = (0, -1);
            let mut outputs = [(&raw mut memory_type).cast(), (&raw mut ordinal).cast()];
            // SAFETY: the call takes any address, and each output has its attribute's type.
            unsafe {
                call!(
                    context.driver,
                    cuPointerGetAttributes(2, attributes.as_mut_ptr(), outputs.as_mut_ptr(), end)
                )
            }?;
            if memory_type != CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint {
                return Err(Error::new(
                    ErrorKind::InvalidArgument,
                    format_args!(
                        "the {bytes} bytes at {address:#x} are not device memory; check the length, or `register` host memory"
                    ),
                ));
            }
            if ordinal != context.device {
                return Err(Error::new(
                    ErrorKind::WrongDevice,
                    format_args!(
                        "the memory at {address:#x} is on cuda:{ordinal}; adopt it on a stream of that device"
                    ),
                ));
            }
        }
        Ok(Self::lent(context, Place::Device(address)))
    }
}

impl Stream {
    /// # Safety
    ///
    /// As for `Device::adopt_stream`.
    pub unsafe fn adopt(context: &'static Context, handle: *mut c_void) -> Result<Self> {
        // Any thread may queue a stream's work, so no thread's own default stream would do. But each of
        // those takes turns with the legacy one.
        let raw = match handle.addr() {
            0 | PER_THREAD => std::ptr::without_provenance_mut(LEGACY),
            _ => handle.cast(),
        };
        let (_entered, mut its) = (context.enter()?, null_mut());
        // SAFETY: the stream is alive, and `its` outlives the call.
        unsafe { call!(context.driver, cuStreamGetCtx(raw, &mut its)) }?;
        if its != context.raw()? {
            return Err(Error::new(
                ErrorKind::WrongDevice,
                format_args!(
                    "the stream {handle:p} is not of the primary context of cuda:{}; adopt it on its own device",
                    context.device
                ),
            ));
        }
        Ok(Self {
            context,
            raw: Handle(raw),
            adopted: true,
        })
    }
}
