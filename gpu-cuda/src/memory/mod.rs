//! Device and pinned allocations.

mod range;

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use gpu_core::backend::{HOST_ALIGNMENT, Memory, Region, Rows};
use gpu_core::{Error, Result};
pub(crate) use range::{AddressRange, share_with_peers};

use crate::context::{Context, Handle, foreign};
use crate::driver::call;
use crate::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUDA_MEMCPY2D, CUDA_MEMCPY3D_PEER,
    CUdeviceptr, CUmemorytype,
};

#[derive(Debug)]
pub(crate) struct Allocation {
    pub context: &'static Context,
    pub place: Place,
    tenure: Tenure,
}

/// Who frees an allocation.
#[derive(Debug)]
enum Tenure {
    Owned,
    /// Other code.
    Lent,
    /// The allocation or address range that it lies in.
    PartOf(#[expect(dead_code, reason = "held only to be dropped")] Arc<dyn Any + Send + Sync>),
}

/// An address in one kind of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    Device(CUdeviceptr),
    Host(Handle<*mut c_void>),
}

impl Allocation {
    pub fn on_device(context: &'static Context, bytes: usize) -> Result<Self> {
        let (_entered, mut address) = (context.enter()?, 0);
        // SAFETY: a context is current, and `address` outlives the call.
        unsafe { call!(context.driver, cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(Self {
            context,
            place: Place::Device(address),
            tenure: Tenure::Owned,
        })
    }

    pub fn pinned(context: &'static Context, bytes: usize) -> Result<Self> {
        let (_entered, mut address) = (context.enter()?, null_mut());
        // SAFETY: a context is current, and `address` outlives the call.
        unsafe {
            call!(
                context.driver,
                cuMemHostAlloc(
                    &mut address,
                    bytes,
                    CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
                )
            )
        }?;
        let allocation = Self {
            context,
            place: Place::Host(Handle(address)),
            tenure: Tenure::Owned,
        };
        if !address.addr().is_multiple_of(HOST_ALIGNMENT) {
            return Err(Error::other(
                "the CUDA driver gave pinned memory that is not aligned",
            ));
        }
        Ok(allocation)
    }

    pub fn lent(context: &'static Context, place: Place) -> Self {
        Self {
            context,
            place,
            tenure: Tenure::Lent,
        }
    }

    fn part_of(
        context: &'static Context,
        address: CUdeviceptr,
        whole: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            context,
            place: Place::Device(address),
            tenure: Tenure::PartOf(whole),
        }
    }

    /// Where `region` starts, and the context that owns it.
    #[inline]
    pub fn locate(region: &Region<'_>) -> Result<(Place, &'static Context)> {
        let allocation = region.downcast::<Self>().ok_or_else(|| foreign("memory"))?;
        let place = match allocation.place {
            Place::Device(address) => Place::Device(address + region.offset as u64),
            Place::Host(address) => Place::Host(Handle(address.0.wrapping_byte_add(region.offset))),
        };
        Ok((place, allocation.context))
    }

    /// The address by which a device reaches `region`.
    #[inline]
    pub fn address(region: &Region<'_>) -> Result<CUdeviceptr> {
        let base = region
            .memory
            .device_pointer()
            .ok_or_else(|| foreign("memory"))?;
        Ok(base + region.offset as u64)
    }
}

impl Place {
    /// Devices reach pinned memory by the host's own address.
    #[inline]
    fn address(self) -> CUdeviceptr {
        match self {
            Self::Device(address) => address,
            Self::Host(address) => address.0.expose_provenance() as u64,
        }
    }
}

impl Memory for Allocation {
    fn device_pointer(&self) -> Option<u64> {
        Some(self.place.address())
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        match self.place {
            Place::Device(_) => None,
            Place::Host(address) => NonNull::new(address.0.cast()),
        }
    }

    fn part(self: Arc<Self>, bytes: Range<usize>) -> Option<Arc<dyn Memory>> {
        let Place::Device(start) = self.place else {
            return None;
        };
        let address = start + bytes.start as u64;
        Some(Arc::new(Self::part_of(self.context, address, self)))
    }

    unsafe fn unregister(&self) {
        if let Place::Host(address) = self.place {
            // SAFETY: this address was registered, and no work uses it any more.
            self.context
                .release(|driver| unsafe { call!(driver, cuMemHostUnregister(address.0)) });
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !matches!(self.tenure, Tenure::Owned) {
            return;
        }
        // SAFETY: the address came from the matching call and is freed once. The driver waits for
        // work that still uses it.
        self.context.release(|driver| unsafe {
            match self.place {
                Place::Device(address) => call!(driver, cuMemFree_v2(address)),
                Place::Host(address) => call!(driver, cuMemFreeHost(address.0)),
            }
        });
    }
}

/// The driver's description of an `Op::CopyRows`.
pub(crate) fn describe_rows(
    from: &Region<'_>,
    to: &Region<'_>,
    rows: &Rows,
) -> Result<CUDA_MEMCPY2D> {
    let side = |region| {
        Allocation::locate(region).map(|(place, _)| match place {
            Place::Device(address) => (CUmemorytype::CU_MEMORYTYPE_DEVICE, null_mut(), address),
            Place::Host(address) => (CUmemorytype::CU_MEMORYTYPE_HOST, address.0, 0),
        })
    };
    let (from, to) = (side(from)?, side(to)?);
    Ok(CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: from.0,
        srcHost: from.1,
        srcDevice: from.2,
        srcArray: null_mut(),
        srcPitch: rows.source_pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: to.0,
        dstHost: to.1,
        dstDevice: to.2,
        dstArray: null_mut(),
        dstPitch: rows.destination_pitch,
        WidthInBytes: rows.width,
        Height: rows.count,
    })
}

/// The same rows, from device memory of one context to that of another.
pub(crate) fn between_peers(
    rows: &CUDA_MEMCPY2D,
    source: &Context,
    target: &Context,
) -> Result<CUDA_MEMCPY3D_PEER> {
    Ok(CUDA_MEMCPY3D_PEER {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: rows.srcMemoryType,
        srcHost: null_mut(),
        srcDevice: rows.srcDevice,
        srcArray: null_mut(),
        srcContext: source.raw()?,
        srcPitch: rows.srcPitch,
        srcHeight: rows.Height,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: rows.dstMemoryType,
        dstHost: null_mut(),
        dstDevice: rows.dstDevice,
        dstArray: null_mut(),
        dstContext: target.raw()?,
        dstPitch: rows.dstPitch,
        dstHeight: rows.Height,
        WidthInBytes: rows.WidthInBytes,
        Height: rows.Height,
        Depth: 1,
    })
}
