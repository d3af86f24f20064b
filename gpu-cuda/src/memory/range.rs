//! [Virtual memory](https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__VA.html): addresses that
//! are reserved once, and get their pages on demand.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use gpu_core::backend::{self, Memory};
use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use super::Allocation;
use crate::context::Context;
use crate::driver::sys::CUdevice_attribute::*;
use crate::driver::sys::{CUdevice, CUdeviceptr};
use crate::driver::{Driver, Status};
use crate::loader::functions;

/// A request of this many bytes is compared with the free memory first. Finding out page by page
/// would take all of the card from other processes for a moment.
const CHECKED_BYTES: usize = 1 << 30;

// The bindings' versions of these three differ from one CUDA to the next, though the layouts do not.

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: c_uint,
    device: CUdevice,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct PageProperties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
    windows_security: *mut c_void,
    /// The second says whether a network card can reach the page.
    flags: [u8; 8],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Grant {
    location: Location,
    flags: c_uint,
}

const ON_DEVICE: c_uint = 1;
const PINNED: c_uint = 1;
const READ_WRITE: c_uint = 3;
const MINIMUM: c_uint = 0;

functions!(Api -> Status {
    fn cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    fn cuMemGetAllocationGranularity(*mut usize, *const PageProperties, c_uint);
    fn cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    fn cuMemAddressFree(CUdeviceptr, usize);
    fn cuMemCreate(*mut u64, usize, *const PageProperties, u64);
    fn cuMemRelease(u64);
    fn cuMemMap(CUdeviceptr, usize, usize, u64, u64);
    fn cuMemUnmap(CUdeviceptr, usize);
    fn cuMemSetAccess(CUdeviceptr, usize, *const Grant, usize);
});

/// Like `call`, for a function of [`Api`].
macro_rules! call {
    ($range:expr, $function:ident($($arg:expr),* $(,)?)) => {
        $range.context.driver.check(($range.api.$function)($($arg),*), stringify!($function))
    };
}

fn api(driver: &Driver) -> Option<&'static Api> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    API.get_or_init(|| Api::load(&driver.library).ok()).as_ref()
}

/// Every range, so that a device that comes into use can be given access to them.
static RANGES: Mutex<Vec<Weak<AddressRange>>> = Mutex::new(Vec::new());

pub(crate) struct AddressRange {
    context: &'static Context,
    api: &'static Api,
    start: CUdeviceptr,
    len: usize,
    granularity: usize,
    allows_rdma: bool,
    mapped: Mutex<Mapped>,
}

#[derive(Default)]
struct Mapped {
    /// The length of each page, by its offset.
    pages: BTreeMap<usize, usize>,
    /// The other devices that have been given access to them.
    peers: BTreeSet<CUdevice>,
}

impl AddressRange {
    /// `None` if the driver or the device has no virtual memory, or the setting turns it off.
    pub fn reserve(context: &'static Context, bytes: usize) -> Result<Option<Arc<Self>>> {
        let has = |attribute| context.attribute(attribute).is_ok_and(|value| value != 0);
        let choices = [("1", true), ("on", true), ("0", false), ("off", false)];
        let is_wanted = backend::choice("GPULANE_VIRTUAL_MEMORY", &choices)? != Some(false)
            && has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
        let Some(api) = api(context.driver).filter(|_| is_wanted) else {
            return Ok(None);
        };
        let _entered = context.enter()?;
        let mut range = Self {
            context,
            api,
            start: 0,
            len: 0,
            granularity: 0,
            allows_rdma: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            mapped: Mutex::default(),
        };
        let page = range.properties();
        // SAFETY: a context is current, and the properties and both outputs outlive the calls.
        unsafe {
            call!(
                range,
                cuMemGetAllocationGranularity(&mut range.granularity, &page, MINIMUM)
            )?;
            let len = bytes.max(1).next_multiple_of(range.granularity.max(1));
            call!(range, cuMemAddressReserve(&mut range.start, len, 0, 0, 0))?;
            range.len = len;
        }
        let (range, mut all) = (Arc::new(range), lock(&RANGES));
        if all.len() == all.capacity() {
            all.retain(|range| range.strong_count() > 0);
        }
        all.push(Arc::downgrade(&range));
        Ok(Some(range))
    }

    fn properties(&self) -> PageProperties {
        PageProperties {
            kind: PINNED,
            handle_types: 0,
            location: Location {
                kind: ON_DEVICE,
                device: self.context.device,
            },
            windows_security: std::ptr::null_mut(),
            flags: [0, self.allows_rdma.into(), 0, 0, 0, 0, 0, 0],
        }
    }

    fn grant(&self, device: CUdevice, bytes: Range<usize>) -> Result<()> {
        let grant = Grant {
            location: Location {
                kind: ON_DEVICE,
                device,
            },
            flags: READ_WRITE,
        };
        let start = self.start + bytes.start as u64;
        // SAFETY: the driver refuses addresses that are not mapped, and `grant` outlives the call.
        unsafe { call!(self, cuMemSetAccess(start, bytes.len(), &grant, 1)) }
    }

    /// Gives access to all pages to each peer that this process has begun to use, through any library.
    /// `cuCtxEnablePeerAccess` covers no mapped memory, and NCCL and peer copies reach it directly.
    fn admit_new_peers(&self, mapped: &mut Mapped) {
        let is_active = |peer: &Context| {
            let (mut flags, mut active) = (0, 0);
            // SAFETY: the device is valid, and both outputs outlive the call.
            let asked = unsafe {
                call!(
                    self,
                    cuDevicePrimaryCtxGetState(peer.device, &mut flags, &mut active)
                )
            };
            asked.is_ok() && active != 0
        };
        for peer in Context::all().unwrap_or_default() {
            let is_new = peer.device != self.context.device && !mapped.peers.contains(&peer.device);
            // If it fails, as with too many peers, the driver stages copies through the host.
            if is_new
                && is_active(peer)
                && peer.can_access(self.context)
                && (mapped.pages.iter())
                    .all(|(&at, len)| self.grant(peer.device, at..at + len).is_ok())
            {
                mapped.peers.insert(peer.device);
            }
        }
    }

    fn map_page(&self, mapped: &mut Mapped, at: usize, len: usize) -> Result<()> {
        let mut page = 0;
        // SAFETY: a context is current. The addresses are this range's own, and the driver refuses them
        // if they are mapped. The mapping keeps the page after its handle is released.
        unsafe {
            call!(self, cuMemCreate(&mut page, len, &self.properties(), 0))?;
            let outcome = call!(self, cuMemMap(self.start + at as u64, len, 0, page, 0));
            let _ = call!(self, cuMemRelease(page));
            outcome?;
        }
        mapped.pages.insert(at, len);
        Ok(())
    }

    /// # Safety
    ///
    /// No work uses the pages that start in `bytes`.
    unsafe fn unmap_pages(&self, mapped: &mut Mapped, bytes: Range<usize>) {
        while let Some((&at, &len)) = mapped.pages.range(bytes.clone()).next() {
            mapped.pages.remove(&at);
            // SAFETY: that is one whole mapping, which the caller says is idle.
            (self.context)
                .release(|_| unsafe { call!(self, cuMemUnmap(self.start + at as u64, len)) });
        }
    }
}

/// Gives the devices that are in use access to each other's ranges.
pub(crate) fn share_with_peers() {
    let ranges = Vec::from_iter(lock(&RANGES).iter().filter_map(Weak::upgrade));
    for range in ranges {
        if let Ok(_entered) = range.context.enter() {
            range.admit_new_peers(&mut lock(&range.mapped));
        }
    }
}

impl backend::AddressRange for AddressRange {
    fn granularity(&self) -> usize {
        self.granularity
    }

    fn map(&self, bytes: Range<usize>, page: usize) -> Result<()> {
        assert!(bytes.end <= self.len);
        if bytes.len() >= CHECKED_BYTES && self.context.free_memory()? < bytes.len() as u64 {
            let message = "the device has less than that free";
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let _entered = self.context.enter()?;
        let mapped = &mut *lock(&self.mapped);
        self.admit_new_peers(mapped);
        let mut starts = bytes.clone().step_by(page);
        let outcome = starts.try_for_each(|at| self.map_page(mapped, at, page));
        let outcome = outcome.and_then(|()| {
            let mut devices = [&self.context.device].into_iter().chain(&mapped.peers);
            devices.try_for_each(|&device| self.grant(device, bytes.clone()))
        });
        // SAFETY: nothing has been given these pages.
        outcome.inspect_err(|_| unsafe { self.unmap_pages(mapped, bytes) })
    }

    unsafe fn unmap(&self, bytes: Range<usize>) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.unmap_pages(&mut lock(&self.mapped), bytes) }
    }

    fn part(self: Arc<Self>, bytes: Range<usize>) -> Result<Arc<dyn Memory>> {
        assert!(bytes.end <= self.len);
        let address = self.start + bytes.start as u64;
        Ok(Arc::new(Allocation::part_of(self.context, address, self)))
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: a range is dropped when no work uses it, and its addresses are freed once.
            unsafe {
                self.unmap_pages(&mut lock(&self.mapped), 0..self.len);
                (self.context).release(|_| call!(self, cuMemAddressFree(self.start, self.len)));
            }
        }
    }
}

impl std::fmt::Debug for AddressRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "AddressRange({} bytes at {:#x})", self.len, self.start)
    }
}
