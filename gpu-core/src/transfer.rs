//! Copies that a host job makes while its stream stands at a gate.

use std::sync::Arc;

use crate::backend::{self, Op, Origin, Region, StreamDescriptor};
use crate::error::{Error, ErrorKind, Result};
use crate::sched::Runtime;
use crate::trace;

const NAME: &str = "through the host";

/// A backend stream with no queue. The gate's accesses cover what it copies.
pub(crate) struct SideStream<'a> {
    runtime: &'a Arc<Runtime>,
    device: usize,
    raw: Box<dyn backend::Stream>,
    origin: Origin,
}

impl<'a> SideStream<'a> {
    pub fn new(runtime: &'a Arc<Runtime>, device: usize, origin: Origin) -> Result<Self> {
        let raw = runtime.platform.devices[device]
            .raw
            .stream(&StreamDescriptor::new(NAME));
        Ok(Self {
            runtime,
            device,
            raw: runtime.reporting(device, raw)?,
            origin,
        })
    }

    /// Copies, and waits until that is complete.
    ///
    /// # Safety
    ///
    /// The regions make a valid [`Op::Copy`] for the device, and nothing else uses them meanwhile.
    pub unsafe fn copy(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        // SAFETY: this is what the caller promises.
        unsafe { self.copy_during([(from, to)].into_iter(), || Ok(())) }
    }

    /// Starts the copies, runs `meanwhile`, and waits for them.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each pair.
    pub unsafe fn copy_during<'r>(
        &self,
        mut pairs: impl ExactSizeIterator<Item = (Region<'r>, Region<'r>)>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if pairs.len() == 0 {
            return meanwhile();
        }
        let Self {
            runtime, device, ..
        } = *self;
        let site = trace::Site {
            platform: &runtime.platform,
            device,
            stream: NAME.into(),
            point: None,
        };
        // SAFETY: the caller vouches for the regions, and they are borrowed until the copies have
        // ended or the device is lost, whose pools then serve nobody.
        let submitted = pairs.try_for_each(|(from, to)| unsafe {
            trace::submit(&site, &*self.raw, &Op::Copy { from, to }, &self.origin)
        });
        let other = meanwhile();
        // Those before a refused one are still running.
        let ended = self.raw.record().and_then(|event| event.wait());
        let ended = ended.map_err(|cause| match cause.is_fatal() {
            true => cause,
            false => Error::caused_by(
                ErrorKind::DeviceLost,
                "cannot learn when a copy ends",
                cause,
            ),
        });
        runtime.reporting(device, ended)?;
        runtime.reporting(device, submitted).and(other)
    }
}
