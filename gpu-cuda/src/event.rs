//! Events. The driver's are recycled, since making one costs about as much as recording it.

use std::any::Any;
use std::ptr::null_mut;
use std::time::Duration;

use gpu_core::internal::lock;
use gpu_core::{Result, backend};

use crate::context::{Context, Handle, call_on_handle, foreign};
use crate::driver::sys::{CUevent, CUevent_flags, CUstream};
use crate::driver::{Status, call};

/// How many unused events of each kind a device keeps.
const SPARES: usize = 1024;

#[derive(Debug)]
pub(crate) struct Event {
    context: &'static Context,
    pub raw: Handle<CUevent>,
    timed: bool,
}

impl Event {
    /// # Safety
    ///
    /// `stream` is a live stream of `context`.
    pub unsafe fn record(context: &'static Context, stream: CUstream, timed: bool) -> Result<Self> {
        let spare = lock(&context.spare_events[usize::from(timed)]).pop();
        let mut raw = spare.map_or(null_mut(), |spare| spare.0);
        if raw.is_null() {
            let _entered = context.enter()?;
            let flags = if timed {
                CUevent_flags::CU_EVENT_DEFAULT
            } else {
                CUevent_flags::CU_EVENT_DISABLE_TIMING
            };
            // SAFETY: a context is current, and `raw` outlives the call.
            unsafe { call!(context.driver, cuEventCreate(&mut raw, flags as u32)) }?;
        }
        let event = Self {
            context,
            raw: Handle(raw),
            timed,
        };
        // SAFETY: both are of this context. A wait that was queued on a spare event keeps
        // the meaning that the event had then.
        unsafe { call_on_handle!(context, cuEventRecord(raw, stream)) }?;
        Ok(event)
    }

    pub fn of(event: &dyn backend::Event) -> Result<&Self> {
        (event as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| foreign("an event"))
    }
}

impl backend::Event for Event {
    fn is_done(&self) -> Result<bool> {
        let driver = self.context.driver;
        // SAFETY: the event is alive.
        let query = || unsafe { (driver.api.cuEventQuery)(self.raw.0) };
        match self.context.call_on_handle(query)? {
            Status::NOT_READY => Ok(false),
            status => driver.check(status, "cuEventQuery").map(|()| true),
        }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call_on_handle!(self.context, cuEventSynchronize(self.raw.0)) }
    }

    fn spins(&self) -> bool {
        true
    }

    fn since(&self, start: &dyn backend::Event) -> Result<Duration> {
        let (_entered, driver) = (self.context.enter()?, self.context.driver);
        let elapsed = driver
            .optional
            .cuEventElapsedTime
            .ok_or_else(|| driver.library.lacks("cuEventElapsedTime"))?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and `milliseconds` outlives the call.
        let status = unsafe { elapsed(&mut milliseconds, Self::of(start)?.raw.0, self.raw.0) };
        driver.check(status, "cuEventElapsedTime")?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let mut spares = lock(&self.context.spare_events[usize::from(self.timed)]);
        if spares.len() < SPARES {
            return spares.push(self.raw);
        }
        drop(spares);
        // SAFETY: the event is destroyed once. The driver keeps it for as long as queued work needs it.
        self.context
            .release(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.raw.0)) });
    }
}
