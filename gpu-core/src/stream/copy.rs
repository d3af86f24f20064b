//! Copies between buffers and pinned memory.

use bytemuck::Pod;

use crate::access::{BufferAccess, Fences};
use crate::backend::{Access, Op, Origin, Region, Rows};
use crate::error::error;
use crate::id::Timepoint;
use crate::memory::allocation::Allocation;
use crate::memory::memcpy;
use crate::memory::slice::View;
use crate::transfer::SideStream;
use crate::{AsSlice, AsSliceMut, Result, Stream};

/// The fences around a copy of so many bytes. A long one takes far longer than an event does.
pub(super) fn fences_for(bytes: usize) -> Fences {
    if bytes >= 512 << 10 {
        Fences::Around
    } else {
        Fences::None
    }
}

/// How much of a copy through the host one device sends while the other takes in as much.
const BRIDGE_BATCH: usize = 8 << 20;

impl Stream {
    /// Copies `from` to `to`. Each is a [`Buffer`](crate::Buffer), a [`Pinned`](crate::Pinned) or a
    /// slice of one, and they have the same length.
    ///
    /// This is the one call that crosses devices: if one buffer is on this stream's device, the
    /// other may be on any device of the backend. [`Device::route_to`](crate::Device::route_to) says
    /// which way it then goes.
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

    #[inline]
    pub(super) fn copy_bytes(&self, from: View<'_>, to: View<'_>, origin: Origin) -> Result<()> {
        let route = self.route(from, to)?;
        if from.len == 0 {
            return self.skip();
        }
        let accesses = [from.access(Access::Read), to.overwrite()];
        let rows = Rows::contiguous(from.len);
        match route {
            Route::Host => self.copy_on_host(from, to, rows, &accesses, origin),
            Route::Bridge => self.copy_through_host(from, to, rows, &accesses, origin),
            Route::Local | Route::Peer => {
                // SAFETY: the regions have equal, non-zero lengths, and this device reaches both.
                // `to` was borrowed mutably, so they do not overlap.
                unsafe { self.submit_copy("copy", origin, &accesses, from, to) }.map(drop)
            }
        }
    }

    /// How this stream can copy `from` to `to`, if it can.
    #[inline]
    pub(super) fn route(&self, from: View<'_>, to: View<'_>) -> Result<Route> {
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
            Ok(Route::Host)
        } else if remote == 0 {
            Ok(Route::Local)
        } else if buffers().all(|view| device.copies_directly(&view.allocation.device)) {
            Ok(Route::Peer)
        } else {
            Ok(Route::Bridge)
        }
    }

    /// # Safety
    ///
    /// `from` and `to` make a valid [`Op::Copy`] for this stream, and `uses` covers them.
    pub(crate) unsafe fn submit_copy(
        &self,
        what: &'static str,
        origin: Origin,
        accesses: &[BufferAccess<'_>],
        from: View<'_>,
        to: View<'_>,
    ) -> Result<Timepoint> {
        let submission = self
            .submission(what, &origin, accesses)
            .with_fences(fences_for(from.len));
        // SAFETY: this is what the caller promises.
        unsafe {
            self.submit(
                &submission,
                &[Op::Copy {
                    from: from.region(),
                    to: to.region(),
                }],
            )
        }
    }

    #[inline(never)]
    pub(super) fn copy_on_host(
        &self,
        from: View<'_>,
        to: View<'_>,
        rows: Rows,
        accesses: &[BufferAccess<'_>],
        origin: Origin,
    ) -> Result<()> {
        let (from, to) = (from.share(), to.share());
        self.on_host_repeatably("copy", origin, accesses, move |_| {
            for row in 0..rows.count {
                let from = from.view().part(row * rows.source_pitch, rows.width);
                let to = to.view().part(row * rows.destination_pitch, rows.width);
                // SAFETY: the gate's accesses keep all other work and guards off these bytes until it
                // ends, and a source never overlaps a destination that was borrowed mutably.
                let (from, to) = unsafe { (from.host()?, to.host_mut()?) };
                memcpy::copy(from, to);
            }
            Ok(())
        })
    }

    #[inline(never)]
    pub(super) fn copy_through_host(
        &self,
        from: View<'_>,
        to: View<'_>,
        rows: Rows,
        accesses: &[BufferAccess<'_>],
        origin: Origin,
    ) -> Result<()> {
        let bytes = rows.count * rows.width;
        let batch_bytes = bytes.min(BRIDGE_BATCH);
        let halves = if bytes > batch_bytes { 2 } else { 1 };
        // It belongs to the device that writes it, so that losing that one keeps it from reuse.
        let bridge = Allocation::staging(&from.allocation.device, halves * batch_bytes, &origin)?;
        let (from, to) = (from.share(), to.share());
        self.on_host_repeatably("copy", origin, accesses, move |gate| {
            let (from, to, bridge) = (from.view(), to.view(), bridge.view());
            let (down, up) = (
                SideStream::new(&gate.runtime, from.allocation.device.index, origin)?,
                SideStream::new(&gate.runtime, to.allocation.device.index, origin)?,
            );
            // Long rows cross in pieces, and short ones many at a time.
            let piece = rows.width.min(batch_bytes);
            let mut pieces = (0..rows.count)
                .flat_map(|row| (0..rows.width).step_by(piece).map(move |at| (row, at)));
            let mut landed: Vec<[Region<'_>; 3]> = Vec::new();
            for half in (0..halves).cycle() {
                let batch: Vec<_> = (0..batch_bytes / piece)
                    .zip(&mut pieces)
                    .map(|(slot, (row, at))| {
                        let len = piece.min(rows.width - at);
                        [
                            from.part(row * rows.source_pitch + at, len).region(),
                            bridge.part(half * batch_bytes + slot * piece, len).region(),
                            to.part(row * rows.destination_pitch + at, len).region(),
                        ]
                    })
                    .collect();
                // SAFETY: each copy is between a stream's own device and pinned memory. The gate's
                // uses cover the rows, the bridge is this job's alone, and two batches lie in
                // different halves of it.
                unsafe {
                    up.copy_during(landed.iter().map(|&[_, slot, to]| (slot, to)), || {
                        down.copy_during(batch.iter().map(|&[from, slot, _]| (from, slot)), || {
                            Ok(())
                        })
                    })?;
                }
                if batch.is_empty() {
                    break;
                }
                landed = batch;
            }
            Ok(())
        })
    }
}

/// Who moves the bytes of a copy.
pub(super) enum Route {
    /// The host, since both ends are pinned memory.
    Host,
    /// The stream's device, within its own memory or to or from pinned memory.
    Local,
    /// The stream's device, to or from another.
    Peer,
    /// Both devices, through pinned memory.
    Bridge,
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
