//! Transfers from and to ordinary host memory.
//!
//! A device copies at full speed only from pinned memory, so large slices go through a few pinned
//! chunks: the host fills or empties one on several threads while the device works on another.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::copy::check_lengths;
use crate::access::{BufferAccess, Reservation};
use crate::backend::{Access, HOST_ALIGNMENT, Op, Origin, Region};
use crate::error::{Bytes, error};
use crate::id::Timepoint;
use crate::memory::allocation::Allocation;
use crate::memory::memcpy::{self, Filling};
use crate::memory::slice::View;
use crate::sched::Until;
use crate::sync::lock;
use crate::transfer::SideStream;
use crate::{AsSlice, AsSliceMut, Buffer, DeviceMemory, ErrorKind, Pending, Result, Stream};

/// How many chunks one transfer keeps in flight.
const CHUNKS: usize = 3;

/// The most pinned memory that one download holds until its value is taken. Each half has a huge
/// page for each thread that empties it.
const DOWNLOAD_BYTES: usize = 48 << 20;

/// The smallest chunk of a write, which therefore waits for no earlier work up to three times this.
const WRITE_CHUNK: usize = 4 << 20;

const SMALL_WRITE: usize = 64 << 10;
const PAGE_BYTES: usize = 256 << 10;

/// Pinned memory that a stream fills with its small writes.
pub(super) struct Page {
    memory: Allocation,
    used: usize,
}

impl Stream {
    /// A new buffer that holds `data`. The call has finished with `data` when it returns.
    #[track_caller]
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let buffer = self.empty(data.len())?;
        self.write_bytes(
            "upload",
            bytemuck::cast_slice(data),
            buffer.view(),
            Origin::caller(),
        )?;
        Ok(buffer)
    }

    /// Writes `data` to `to`, which has the same length. The call has finished with `data` when it
    /// returns; for more than a few MiB that can mean waiting for the stream's earlier work.
    #[track_caller]
    pub fn write<T: Pod>(
        &self,
        data: &[T],
        mut to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
    ) -> Result<()> {
        let to = to.as_slice_mut();
        check_lengths("write", data.len(), to.len())?;
        self.write_bytes(
            "write",
            bytemuck::cast_slice(data),
            to.view,
            Origin::caller(),
        )
    }

    /// Copies `from` into `to`, which has the same length, and blocks until it is there.
    #[track_caller]
    pub fn read<T: Pod>(
        &self,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: &mut [T],
    ) -> Result<()> {
        let from = from.as_slice();
        check_lengths("read", from.len(), to.len())?;
        self.read_bytes(from.view, bytemuck::cast_slice_mut(to), Origin::caller())
    }

    /// What `from` holds at this point of the stream. The call does not wait for it.
    ///
    /// The system must find and clear the pages of a new `Vec`. For many MiB again and again,
    /// [`read`](Self::read) into one that you keep is up to twice as fast.
    #[track_caller]
    pub fn download<T: Pod>(
        &self,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
    ) -> Result<Pending<Vec<T>>> {
        let (from, origin) = (from.as_slice().view, Origin::caller());
        self.check_local(&from, "download")?;
        let size = self.fitted(from.len.min(DOWNLOAD_BYTES));
        self.download_through(
            from,
            Allocation::staging(self.device(), size, &origin)?,
            origin,
        )
    }

    /// Queues all of a download at once. If `chunk` is too small for it, a host job does it in parts.
    fn download_through<T: Pod>(
        &self,
        from: View<'_>,
        chunk: Allocation,
        origin: Origin,
    ) -> Result<Pending<Vec<T>>> {
        let mut values = Filling::<T>::new(from.len / size_of::<T>()).ok_or_else(|| {
            let bytes = Bytes(from.len as u64);
            error!(
                OutOfMemory,
                "the host has no room for a download of {bytes}"
            )
        })?;
        let (len, handle) = (from.len, chunk.clone());
        let accesses = [
            from.access(Access::Read),
            handle.view().access(Access::Write),
        ];
        if len <= chunk.bytes {
            if len > 0 {
                let to = chunk.view().part(0, len);
                // SAFETY: the copy is between equal, non-empty parts of the two accesses, from this device
                // to pinned memory.
                unsafe { self.submit_copy("download", origin, &accesses, from, to) }?;
            }
            return Ok(Pending::new(self.event(false, origin)?, move || {
                // SAFETY: this runs after the copy into the chunk is complete.
                values.push(unsafe { chunk.view().part(0, len).host() }?);
                Ok(values.into_vec())
            }));
        }

        // The job keeps no handle to the buffer, whose block can so serve the stream's later buffers.
        let (memory, bytes) = (from.region().memory.clone(), from.region().range());
        let result = Arc::new(Mutex::new(None));
        let slot = result.clone();
        self.on_host("download", origin, &accesses, move |gate| {
            let device = &chunk.device;
            let side = device.with_room(origin, || {
                SideStream::new(&gate.runtime, device.index, origin)
            })?;
            // SAFETY: the gate's accesses cover both, and all earlier work on them is complete.
            unsafe {
                drain(
                    &side,
                    Region::new(&memory, bytes),
                    chunk.view(),
                    &mut values,
                )
            }?;
            *lock(&slot) = Some(values);
            Ok(())
        })?;
        Ok(Pending::new(self.event(false, origin)?, move || {
            let values = lock(&result).take();
            values
                .map(Filling::into_vec)
                .ok_or_else(|| error!(Other, "the stream has failed"))
        }))
    }

    fn write_bytes(
        &self,
        what: &'static str,
        data: &[u8],
        to: View<'_>,
        origin: Origin,
    ) -> Result<()> {
        self.check_local(&to, what)?;
        if data.is_empty() {
            return self.skip();
        }
        // Each part claims all of `to`, so that a race refuses the call before any part is queued.
        let target = to.overwrite();
        if data.len() as u64 <= self.device().info().limits.direct_write_bytes {
            let op = Op::Write {
                data,
                to: to.region(),
            };
            // SAFETY: `to` is on this device, is as long as `data`, and is the one access.
            return unsafe { self.submit(&self.submission(what, &origin, &[target]), &[op]) }
                .map(drop);
        }

        if data.len() <= SMALL_WRITE {
            return self.write_through_page(what, data, to, origin);
        }

        // A graph keeps all of the bytes, so they have room together or the call records nothing.
        let (size, step) = match self.is_capturing() {
            true => (data.len(), data.len()),
            false => (
                self.chunk_bytes(data.len(), WRITE_CHUNK),
                step_bytes(data.len()),
            ),
        };
        let _reservation = self.reserve_if(data.len() > size.min(step), target, &origin)?;
        let mut in_flight = VecDeque::with_capacity(CHUNKS);
        for (at, data) in (0..).step_by(size).zip(data.chunks(size)) {
            let chunk = self.free_chunk(&mut in_flight, size, origin)?;
            let mut last = None;
            for (within, data) in (0..).step_by(step).zip(data.chunks(step)) {
                let staged = chunk.view().part(within, data.len());
                // SAFETY: the chunk is this call's alone, and all work that used these bytes is complete.
                memcpy::copy(data, unsafe { staged.host_mut() }?);
                let (accesses, to) = (
                    [staged.access(Access::Read), target],
                    to.part(at + within, data.len()),
                );
                // SAFETY: the copy is between equal, non-empty parts of the two accesses, from pinned memory
                // to this device.
                last = Some(unsafe { self.submit_copy(what, origin, &accesses, staged, to) }?);
            }
            in_flight.extend(last.map(|point| (point, chunk)));
        }
        Ok(())
    }

    /// Small writes follow each other in one page, so that they share its allocation and its event.
    fn write_through_page(
        &self,
        what: &'static str,
        data: &[u8],
        to: View<'_>,
        origin: Origin,
    ) -> Result<()> {
        // It is taken out, since no lock may be held across a call of the scheduler.
        let current = lock(&self.0.page)
            .take()
            .filter(|page| page.used + data.len() <= PAGE_BYTES);
        let mut page = match current {
            Some(page) => page,
            None => Page {
                memory: Allocation::staging(self.device(), PAGE_BYTES, &origin)?,
                used: 0,
            },
        };
        let staged = page.memory.view().part(page.used, data.len());
        page.used += data.len().next_multiple_of(HOST_ALIGNMENT);
        // SAFETY: the page is this thread's alone, and no work has been given these bytes of it.
        unsafe { staged.host_mut() }?.copy_from_slice(data);
        let accesses = [page.memory.view().access(Access::Read), to.overwrite()];
        // SAFETY: the copy is between equal, non-empty parts of the two accesses, from pinned memory to
        // this device.
        let queued = unsafe { self.submit_copy(what, origin, &accesses, staged, to) };
        let replaced = lock(&self.0.page).replace(page);
        drop(replaced);
        queued.map(drop)
    }

    /// Keeps other threads' calls from coming between the copies of a transfer that is `in_parts`.
    fn reserve_if<'a>(
        &self,
        in_parts: bool,
        access: BufferAccess<'a>,
        origin: &Origin,
    ) -> Result<Reservation<'a>> {
        match in_parts {
            true => Reservation::on_queue(self.queue(), &[access], origin),
            false => Ok(Reservation::default()),
        }
    }

    /// A step of a transfer of `len` bytes, or `least` bytes, as far as the pool's limit has room.
    fn chunk_bytes(&self, len: usize, least: usize) -> usize {
        self.fitted(step_bytes(len).max(least).min(len))
    }

    /// `bytes` of staging, or fewer if the pool's limit leaves no room for so many.
    fn fitted(&self, bytes: usize) -> usize {
        if bytes <= SMALL_WRITE {
            return bytes;
        }
        let room = self.device().pinned_pool().room();
        room.map_or(bytes, |room| bytes.min(1 << room.max(SMALL_WRITE).ilog2()))
    }

    /// A chunk that no work uses: a new one, or the oldest in flight once its copy is complete.
    fn free_chunk(
        &self,
        in_flight: &mut VecDeque<(Timepoint, Allocation)>,
        size: usize,
        origin: Origin,
    ) -> Result<Allocation> {
        let runtime = self.device().runtime();
        let Some((oldest, chunk)) = in_flight.pop_front() else {
            return Allocation::staging(self.device(), size, &origin);
        };
        // A held copy may be waiting for this very thread, so it is waited for only as a last resort.
        let grow = in_flight.len() + 1 < CHUNKS || !runtime.is_submitted(oldest);
        if grow && let Some(new) = self.spare_chunk(size, origin)? {
            in_flight.push_front((oldest, chunk));
            return Ok(new);
        }
        runtime.wait(oldest, Until::Succeeded, origin)?;
        Ok(chunk)
    }

    /// Another chunk for a transfer that can do without it.
    fn spare_chunk(&self, size: usize, origin: Origin) -> Result<Option<Allocation>> {
        match Allocation::staging(self.device(), size, &origin) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn read_bytes(&self, from: View<'_>, to: &mut [u8], origin: Origin) -> Result<()> {
        self.check_local(&from, "read")?;
        if to.is_empty() {
            return self.event(false, origin)?.wait();
        }
        let size = self.chunk_bytes(to.len(), 0);
        let mut chunks = vec![Allocation::staging(self.device(), size, &origin)?];
        for _ in 1..CHUNKS.min(to.len().div_ceil(size)) {
            chunks.extend(self.spare_chunk(size, origin)?);
        }

        let runtime = self.device().runtime();
        let mut reservation =
            self.reserve_if(to.len() > size, from.access(Access::Read), &origin)?;
        let mut in_flight = VecDeque::with_capacity(chunks.len());
        let mut parts = (0..from.len)
            .step_by(size)
            .zip(chunks.iter().cycle())
            .peekable();
        loop {
            for (at, chunk) in parts.by_ref().take(chunks.len() - in_flight.len()) {
                let staged = chunk.view().part(0, size.min(from.len - at));
                let accesses = [from.access(Access::Read), staged.access(Access::Write)];
                // SAFETY: the copy is between equal, non-empty parts of the two accesses, from this
                // device to pinned memory that the host has finished with.
                unsafe {
                    self.submit_copy("read", origin, &accesses, from.part(at, staged.len), staged)
                }?;
                in_flight.push_back((self.event(false, origin)?.sync, at, staged));
            }
            let Some((copied, at, staged)) = in_flight.pop_front() else {
                return Ok(());
            };
            if parts.peek().is_none() {
                reservation = Reservation::default();
            } else if !reservation.is_empty() && !runtime.is_submitted(copied.point) {
                // A thread that waits for the reservation may be the one that holds this copy back.
                let rest =
                    self.download_through(from.part(at, from.len - at), chunks[0].clone(), origin)?;
                drop(reservation);
                memcpy::copy(&rest.wait()?, &mut to[at..]);
                return Ok(());
            }
            runtime.wait_and_observe(&copied, origin)?;
            // SAFETY: the chunk is this call's alone, and the copy into it is complete.
            memcpy::copy(unsafe { staged.host() }?, &mut to[at..at + staged.len]);
        }
    }
}

/// How much of a transfer of `len` bytes one copy moves: so little that most of it overlaps with the
/// host's work, and enough to share among threads.
fn step_bytes(len: usize) -> usize {
    (len / 8).next_power_of_two().clamp(1 << 20, 16 << 20)
}

/// Moves `from` into `values`. The device fills one half of `chunk` while the host empties the other.
///
/// # Safety
///
/// `from` is on the stream's device and `chunk` is pinned. Nothing else uses the chunk or writes `from`.
unsafe fn drain<T: Pod>(
    stream: &SideStream<'_>,
    from: Region<'_>,
    chunk: View<'_>,
    values: &mut Filling<T>,
) -> Result<()> {
    let (half, end) = (chunk.len / 2, from.range().end);
    let (mut at, mut len, mut landed) = (from.offset, values.first_push(half), chunk.part(0, 0));
    for place in [0, half].into_iter().cycle() {
        let to = chunk.part(place, len.min(end - at));
        let copy = (to.len > 0).then(|| (Region::new(from.memory, at..at + to.len), to.region()));
        // SAFETY: the copy is between equal, non-empty parts of what the caller vouches for. The one
        // into the other half has ended.
        unsafe {
            stream.copy_during(copy.into_iter(), || {
                landed.host().map(|bytes| values.push(bytes))
            })
        }?;
        if to.len == 0 {
            break;
        }
        (at, len, landed) = (at + to.len, half, to);
    }
    Ok(())
}
