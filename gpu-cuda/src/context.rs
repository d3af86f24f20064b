//! A device's primary context, and what lives as long as it does.

use std::collections::BTreeSet;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use gpu_core::Result;
use gpu_core::internal::lock;

use crate::driver::sys::CUlimit::CU_LIMIT_STACK_SIZE;
use crate::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUevent, CUstream};
use crate::driver::{self, Driver, Status, call};

/// An opaque handle of one of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle<P>(pub P);

// SAFETY: the pointer is only ever passed back to its library, whose calls work from any thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// Like [`call`], through [`Context::call_on_handle`].
macro_rules! call_on_handle {
    ($context:expr, $function:ident($($arg:expr),* $(,)?)) => {{
        let context: &$crate::context::Context = $context;
        let status = context.call_on_handle(|| (context.driver.api.$function)($($arg),*));
        status.and_then(|status| context.driver.check(status, stringify!($function)))
    }};
}
pub(crate) use call_on_handle;

/// One device. Its context is retained on first use and never released, as other libraries share it.
pub(crate) struct Context {
    pub driver: &'static Driver,
    pub device: CUdevice,
    /// Its place among the devices.
    pub ordinal: usize,
    /// Whether it reaches pageable memory, as on Grace Hopper. A copy may then read that when it runs.
    pub reads_pageable_memory: bool,
    raw: OnceLock<Handle<CUcontext>>,
    must_be_current: AtomicBool,
    /// Events that are free to be recorded again: plain ones, and timed ones.
    pub spare_events: [Mutex<Vec<Handle<CUevent>>>; 2],
    /// The devices to which direct access has been enabled, or found impossible.
    peers: Mutex<BTreeSet<CUdevice>>,
}

/// A live stream and its context, for as long as a call queues work on it.
#[derive(Clone, Copy)]
pub(crate) struct RawStream {
    pub context: &'static Context,
    pub raw: Handle<CUstream>,
}

/// Keeps a context current on this thread, and puts back the one before it when dropped.
#[must_use]
pub(crate) struct Entered {
    pushed: Option<&'static Driver>,
    _not_send: std::marker::PhantomData<*const ()>,
}

impl Context {
    /// The contexts of all devices, which exist once for the process.
    pub fn all() -> Result<&'static [Self]> {
        static ALL: OnceLock<Result<Vec<Context>>> = OnceLock::new();
        let driver = driver::get()?;
        let list = || {
            let mut count = 0;
            // SAFETY: the driver is initialised, and `count` outlives the call.
            unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
            (0..count)
                .map(|ordinal| Self::new(driver, ordinal))
                .collect()
        };
        ALL.get_or_init(list).as_deref().map_err(Clone::clone)
    }

    fn new(driver: &'static Driver, ordinal: i32) -> Result<Self> {
        let mut device = 0;
        // SAFETY: the driver is initialised, and `device` outlives the call.
        unsafe { call!(driver, cuDeviceGet(&mut device, ordinal)) }?;
        let context = Self {
            driver,
            device,
            ordinal: ordinal as usize,
            reads_pageable_memory: false,
            raw: OnceLock::new(),
            must_be_current: AtomicBool::new(false),
            spare_events: Default::default(),
            peers: Mutex::default(),
        };
        let access =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)?;
        Ok(Self {
            reads_pageable_memory: access != 0,
            ..context
        })
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the device is valid, and `value` outlives the call.
        unsafe {
            call!(
                self.driver,
                cuDeviceGetAttribute(&mut value, attribute, self.device)
            )
        }?;
        Ok(value.max(0).cast_unsigned())
    }

    /// The compute capability as NVRTC spells it: 90 for 9.0.
    pub fn architecture(&self) -> Result<u32> {
        let major =
            self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major
            + self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    #[inline(always)]
    pub fn raw(&self) -> Result<CUcontext> {
        driver::check_not_forked()?;
        self.raw
            .get()
            .map_or_else(|| self.retain(), |raw| Ok(raw.0))
    }

    #[cold]
    fn retain(&self) -> Result<CUcontext> {
        let mut raw = null_mut();
        // SAFETY: the device is valid, and `raw` outlives the call. Threads that race here get the
        // same context.
        unsafe { call!(self.driver, cuDevicePrimaryCtxRetain(&mut raw, self.device)) }?;
        let raw = self.raw.get_or_init(|| Handle(raw)).0;
        crate::memory::share_with_peers();
        Ok(raw)
    }

    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let (raw, mut current) = (self.raw()?, null_mut());
        // SAFETY: `current` outlives the call.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut current)) }?;
        if current != raw {
            return self.enter_anew();
        }
        Ok(Entered {
            pushed: None,
            _not_send: std::marker::PhantomData,
        })
    }

    /// Like [`enter`](Self::enter), around code that may replace the current context.
    #[inline]
    pub fn enter_anew(&self) -> Result<Entered> {
        // SAFETY: the context is retained for good.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw()?)) }?;
        Ok(Entered {
            pushed: Some(self.driver),
            _not_send: std::marker::PhantomData,
        })
    }

    /// Makes a call that names a stream or an event of this context, and needs no other.
    ///
    /// Recent drivers take the context from the handle, which saves a thread that has none from
    /// pushing and popping it. One that needs it current says `INVALID_CONTEXT`, has done nothing,
    /// and is not asked so again.
    #[inline(always)]
    pub fn call_on_handle(&self, call: impl Fn() -> Status) -> Result<Status> {
        let (raw, mut current) = (self.raw()?, null_mut());
        // SAFETY: `current` outlives the call.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut current)) }?;
        if current == raw || (current.is_null() && !self.must_be_current.load(Ordering::Relaxed)) {
            let status = call();
            if status != Status::INVALID_CONTEXT || current == raw {
                return Ok(status);
            }
            self.must_be_current.store(true, Ordering::Relaxed);
        }
        self.enter_anew().map(|_entered| call())
    }

    /// Runs a call that frees something. Errors are of no use: the driver may have shut down.
    pub fn release(&self, free: impl FnOnce(&Driver) -> Result<()>) {
        let _ = self.enter().and_then(|_entered| free(self.driver));
    }

    pub fn free_memory(&self) -> Result<u64> {
        let (_entered, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: a context is current, and both outputs outlive the call.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    /// Has the driver find `bytes` of local memory for every thread that the device can run. It would
    /// do so at a kernel's first launch, where a lack of room fails the stream.
    pub fn reserve_local_memory(&self, bytes: usize) -> Result<()> {
        static TURN: Mutex<()> = Mutex::new(());
        if bytes == 0 {
            return Ok(());
        }
        let (_entered, _turn, mut had) = (self.enter()?, lock(&TURN), 0);
        // SAFETY: a context is current, and `had` outlives the call.
        unsafe {
            call!(self.driver, cuCtxGetLimit(&mut had, CU_LIMIT_STACK_SIZE))?;
            match bytes > had {
                true => call!(self.driver, cuCtxSetLimit(CU_LIMIT_STACK_SIZE, bytes)),
                false => Ok(()),
            }
        }
    }

    pub fn can_access(&self, peer: &Context) -> bool {
        let mut possible = 0;
        // SAFETY: both devices are valid, and `possible` outlives the call.
        unsafe {
            call!(
                self.driver,
                cuDeviceCanAccessPeer(&mut possible, self.device, peer.device)
            )
        }
        .is_ok()
            && possible != 0
    }

    /// Lets copies go straight to `peer` if the hardware can. Otherwise the driver stages them.
    pub fn connect_to(&self, peer: &Context) -> Result<()> {
        if lock(&self.peers).insert(peer.device) && self.can_access(peer) {
            let (_entered, peer) = (self.enter()?, peer.raw()?);
            // SAFETY: both contexts are retained. It fails if another library has enabled access
            // already or there are too many peers, and copies work either way.
            let _ = unsafe { call!(self.driver, cuCtxEnablePeerAccess(peer, 0)) };
        }
        Ok(())
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(driver) = self.pushed {
            // SAFETY: this thread pushed a context in `enter`, and the old one need not be kept.
            let _ = unsafe { (driver.api.cuCtxPopCurrent_v2)(&mut null_mut()) };
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context(device {})", self.device)
    }
}

/// The error for an object of another backend, which the core never passes.
#[cold]
pub(crate) fn foreign(what: &str) -> gpu_core::Error {
    gpu_core::Error::new(
        gpu_core::ErrorKind::WrongDevice,
        format_args!("the CUDA backend was given {what} that is not its own"),
    )
}
