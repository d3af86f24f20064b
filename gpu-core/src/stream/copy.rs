//! Copies between buffers and pinned memory.

use bytemuck::Pod;

use crate::backend::{Access, Capability, Op, Origin, Region, StreamDescriptor};
use crate::error::error;
use crate::memory::allocation::Allocation;
use crate::memory::memcpy;
use crate::memory::slice::View;
use crate::order::{Point, Request, Use};
use crate::{AsSlice, AsSliceMut, Device, Result, Stream};

/// A copy of this many bytes takes far longer than an event does.
const LONG_COPY: usize = 512 << 10;

/// The pinned memory through which one copy crosses between devices that cannot reach each other.
const BRIDGE_BYTES: usize = 16 << 20;

impl Stream {
    /// Copies `from` to `to`. Each is a [`Buffer`](crate::Buffer), a [`Pinned`](crate::Pinned) or a
    /// slice of one, and they have the same length.
    ///
    /// This is the one call that crosses devices: if one buffer is on this stream's device, the
    /// other may be on any device of the backend.
    #[track_caller]
    pub fn copy<T: Pod>(
        &self,
        from: impl AsSlice<Element = T>,
        mut to: impl AsSliceMut<Element = T>,
    ) -> Result<()> {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        check_lengths("copy", from.len(), to.len())?;
        self.copy_bytes(from.view, to.view, Origin::caller())
    }

    fn copy_bytes(&self, from: View<'_>, to: View<'_>, origin: Origin) -> Result<()> {
        let device = self.device();
        device.check_family(&from.allocation.device, "the source")?;
        device.check_family(&to.allocation.device, "the destination")?;
        let buffers = || {
            [from, to]
                .into_iter()
                .filter(|view| !view.allocation.is_pinned())
        };
        let remote = buffers()
            .filter(|view| view.allocation.device != *device)
            .count();
        if remote == buffers().count() {
            buffers().try_for_each(|view| self.check_local(&view, "copy"))?;
        }
        if from.len == 0 {
            return self.skip();
        }

        let uses = [from.using(Access::Read), to.using(Access::Write)];
        if buffers().count() == 0 {
            let (from, to) = (from.share(), to.share());
            self.on_host_repeatably("copy", origin, &uses, move |_| {
                // SAFETY: the gate's uses keep all other work and guards off these bytes until it
                // ends, and a source never overlaps a destination that was borrowed mutably.
                let (from, to) = unsafe { (from.view().host()?, to.view().host_mut()?) };
                memcpy::copy(from, to);
                Ok(())
            })
        } else if remote > 0 && !device.supports(Capability::PeerCopies) {
            self.copy_through_host(from, to, &uses, origin)
        } else {
            // SAFETY: the checks above leave two regions of equal, non-zero length, which this
            // device can reach. `to` was borrowed mutably, so they do not overlap.
            unsafe { self.submit_copy("copy", origin, &uses, from, to) }.map(drop)
        }
    }

    /// # Safety
    ///
    /// `from` and `to` make a valid [`Op::Copy`] for this stream, and `uses` covers them.
    pub(crate) unsafe fn submit_copy(
        &self,
        what: &'static str,
        origin: Origin,
        uses: &[Use],
        from: View<'_>,
        to: View<'_>,
    ) -> Result<Point> {
        let request = Request {
            long: from.len >= LONG_COPY,
            ..self.request(what, origin, uses)
        };
        // SAFETY: this is what the caller promises.
        unsafe {
            self.submit(
                &request,
                &[Op::Copy {
                    from: from.region(),
                    to: to.region(),
                }],
            )
        }
    }

    fn copy_through_host(
        &self,
        from: View<'_>,
        to: View<'_>,
        uses: &[Use],
        origin: Origin,
    ) -> Result<()> {
        let bridge = Allocation::staging(self.device(), from.len.min(BRIDGE_BYTES), origin)?;
        let (from, to) = (from.share(), to.share());
        self.on_host_repeatably("copy", origin, uses, move |_| {
            let (from, to, bridge) = (from.view(), to.view(), bridge.view());
            let (down, up) = (
                SideStream::new(&from.allocation.device, origin)?,
                SideStream::new(&to.allocation.device, origin)?,
            );
            for at in (0..from.len).step_by(bridge.len) {
                let len = bridge.len.min(from.len - at);
                let bridge = bridge.part(0, len).region();
                // SAFETY: each copy is between a stream's own device and pinned memory. The gate's
                // uses cover `from` and `to`, and the bridge is this job's alone.
                unsafe {
                    down.copy(from.part(at, len).region(), bridge)?;
                    up.copy(bridge, to.part(at, len).region())?;
                }
            }
            Ok(())
        })
    }
}

/// A backend stream outside the tracker, on which a host job copies while its lane stands still.
pub(crate) struct SideStream<'a> {
    device: &'a Device,
    raw: Box<dyn crate::backend::Stream>,
    origin: Origin,
}

impl<'a> SideStream<'a> {
    pub fn new(device: &'a Device, origin: Origin) -> Result<Self> {
        let raw = device.reporting(
            device
                .raw()
                .stream(&StreamDescriptor::new("through the host")),
        )?;
        Ok(Self {
            device,
            raw,
            origin,
        })
    }

    /// Copies, and waits until that is complete.
    ///
    /// # Safety
    ///
    /// The regions make a valid [`Op::Copy`] for the device, and nothing else uses them meanwhile.
    pub unsafe fn copy(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the regions, and they are borrowed until the copy has ended.
        let submitted = unsafe {
            crate::profile::submit_aside(
                self.device,
                &*self.raw,
                &Op::Copy { from, to },
                &self.origin,
            )
        };
        self.device
            .reporting(submitted.and_then(|()| self.raw.record()?.wait()))
    }
}

pub(super) fn check_lengths(what: &str, from: usize, to: usize) -> Result<()> {
    if from == to {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "cannot {what} {from} elements into {to}; slice the longer side so that the lengths match"
    ))
}
