//! Streams and device memory that other code has made.

use std::ffi::c_void;

use bytemuck::Pod;

use crate::access::Submission;
use crate::backend::{Access, Capability, Origin, Priority, StreamDescriptor};
use crate::error::error;
use crate::memory::allocation::{Allocation, extent};
use crate::pool::Space;
use crate::sched::ForeignOwner;
use crate::{Buffer, Device, Refused, Result, Stream, Waits, submit};

impl Device {
    /// A [`Stream`] whose work goes on a stream of other code. On CUDA `handle` is a `CUstream` of
    /// the device's primary context, and null is the legacy default stream. That also stands in for the
    /// per-thread one, since CUDA orders the two.
    ///
    /// Its events and [`sync`](Stream::sync) also cover what the other code has queued there. To
    /// queue such work after gpulane's, or on gpulane's buffers, use [`Stream::external`].
    ///
    /// `owner` is dropped when the `Stream` and its work are gone, possibly on a thread of the
    /// library. gpulane never destroys the stream itself.
    ///
    /// # Errors
    ///
    /// `Unsupported` without [`Capability::Adoption`], and `WrongDevice` for another device's stream.
    ///
    /// # Safety
    ///
    /// - The stream stays alive, and out of the driver's own graph capture, until `owner` is dropped.
    /// - What other code queues on it needs nothing that gpulane queues later in order to finish.
    pub unsafe fn adopt_stream<O: Send + 'static>(
        &self,
        name: &str,
        handle: *mut c_void,
        owner: O,
    ) -> Result<Stream, Refused<O>> {
        let (owner, stream) = Refused::unless(owner, |_| {
            self.check_adoption("streams")?;
            // SAFETY: the caller keeps the stream alive until `owner` is dropped, after its last call.
            let raw = unsafe {
                self.raw()
                    .adopt_stream(handle, &StreamDescriptor::new(name))
            };
            let raw = self.reporting(raw)?.into();
            Stream::on(self, raw, name.into(), Priority::Normal)
        })?;
        stream.queue().set_owner(ForeignOwner::new(owner));
        Ok(stream)
    }

    pub(crate) fn check_adoption(&self, what: &str) -> Result<()> {
        self.check()?;
        if self.supports(Capability::Adoption) {
            return Ok(());
        }
        Err(error!(
            Unsupported,
            "{self} cannot share {what} with other libraries by handle or address; use `external`, or copy through the host"
        ))
    }
}

impl Stream {
    /// A [`Buffer`] over `len` elements of device memory that other code has allocated.
    ///
    /// The contents count as written at this point of the stream, so other streams are ordered after
    /// it as usual. `owner` is dropped when the buffer and the work that uses it are gone, possibly on
    /// a thread of the library. If the device is lost first, it is leaked.
    ///
    /// # Errors
    ///
    /// `Unsupported` without [`Capability::Adoption`]. `InvalidArgument` if `pointer` is not aligned
    /// for `T` or is not device memory, and `WrongDevice` if it is another device's.
    ///
    /// # Safety
    ///
    /// - The memory stays allocated until `owner` is dropped.
    /// - Earlier work on it is complete, or is ordered before this point of the stream.
    /// - Whatever else touches it is ordered with the buffer's conflicting work, as by
    ///   [`external`](Self::external).
    #[track_caller]
    pub unsafe fn adopt<T: Pod, O: Send + 'static>(
        &self,
        pointer: *mut T,
        len: usize,
        owner: O,
    ) -> Result<Buffer<T>, Refused<O>> {
        // SAFETY: this is what the caller promises, and the owner is kept from here on.
        match unsafe { self.adopt_unowned(pointer, len) } {
            Ok(buffer) if len == 0 => Ok(buffer),
            Ok(buffer) => {
                buffer
                    .view()
                    .allocation
                    .replace_owner(ForeignOwner::new(owner));
                Ok(buffer)
            }
            Err(error) => Err(Refused::new(error, owner)),
        }
    }

    /// # Safety
    ///
    /// As for [`adopt`](Self::adopt), with the caller keeping the memory.
    #[track_caller]
    unsafe fn adopt_unowned<T: Pod>(&self, pointer: *mut T, len: usize) -> Result<Buffer<T>> {
        let (device, origin, address) = (self.device(), Origin::caller(), pointer.addr() as u64);
        device.check_adoption("memory")?;
        let extent = extent::<T>(len, &origin)?;
        if len == 0 {
            return self.empty(0);
        }
        if !pointer.is_aligned() || address.checked_add(extent.bytes as u64).is_none() {
            return Err(error!(
                InvalidArgument,
                "{pointer:p} cannot be the start of {len} aligned elements of `{}`",
                std::any::type_name::<T>()
            ));
        }
        // SAFETY: the caller keeps the memory allocated until the owner is dropped, after its last use.
        let memory =
            device.reporting(unsafe { device.raw().adopt_memory(address, extent.bytes) })?;
        let allocation = Allocation::foreign(
            device,
            Space::Device,
            memory,
            address,
            extent,
            ForeignOwner::new(()),
        );
        note_foreign_work(self.submission(
            "foreign code",
            &origin,
            &[allocation.view().access(Access::Write)],
        ))?;
        Ok(Buffer::owning(allocation))
    }
}

/// Gives a place in the stream to what other code has queued on it so far.
pub(crate) fn note_foreign_work(submission: Submission<'_>) -> Result<()> {
    // The work is already queued, so there is no race left to refuse.
    let submission = Submission {
        waits: Waits::Inferred,
        ..submission
    };
    // SAFETY: there is no operation.
    let point = unsafe { submit::ops(&submission, &[]) }?;
    point
        .map(drop)
        .ok_or_else(|| submit::uncapturable(submission.queue, submission.what, submission.origin))
}
