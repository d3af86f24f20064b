//! Streams, and the driver call for each operation.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::null_mut;

use gpu_core::backend::{self, Arg, Op, Origin, Priority, Region, Rows, Run, StreamDescriptor};
use gpu_core::{Error, ErrorKind, Result};
use smallvec::SmallVec;

use crate::context::{Context, Entered, Handle, RawStream, call_on_handle, foreign};
use crate::driver::sys::{CUstream, CUstream_flags};
use crate::driver::{Status, call};
use crate::event::Event;
use crate::graph::Graph;
use crate::memory::{Allocation, Place, between_peers, describe_rows};
use crate::{kernel, nvtx, scatter};

/// Up to this size, a copy from pageable memory is as quick to queue as one from pinned memory, and
/// ends sooner.
pub(crate) const DIRECT_WRITE_BYTES: usize = 4 << 10;

#[derive(Debug)]
pub(crate) struct Stream {
    pub context: &'static Context,
    pub raw: Handle<CUstream>,
    /// Whether other code destroys it.
    pub adopted: bool,
}

impl Stream {
    pub fn new(context: &'static Context, descriptor: &StreamDescriptor<'_>) -> Result<Self> {
        let (_entered, driver) = (context.enter()?, context.driver);
        let (mut least, mut greatest, mut raw) = (0, 0, null_mut());
        // SAFETY: a context is current, and both outputs outlive the call.
        unsafe {
            call!(
                driver,
                cuCtxGetStreamPriorityRange(&mut least, &mut greatest)
            )
        }?;
        // Greater priorities are smaller numbers.
        let priority = match descriptor.priority {
            Priority::Highest => greatest,
            Priority::High => (least + greatest).div_euclid(2),
            _ => least,
        };
        // A blocking stream would be ordered with other libraries' use of the default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: a context is current, and `raw` outlives the call.
        unsafe {
            call!(
                driver,
                cuStreamCreateWithPriority(&mut raw, flags, priority)
            )
        }?;
        let stream = Self {
            context,
            raw: Handle(raw),
            adopted: false,
        };
        nvtx::name_stream(stream.as_raw(), descriptor.name);
        Ok(stream)
    }

    #[inline(always)]
    fn as_raw(&self) -> RawStream {
        let (context, raw) = (self.context, self.raw);
        RawStream { context, raw }
    }

    pub fn of(stream: &dyn backend::Stream) -> Result<&Self> {
        (stream as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| foreign("a stream"))
    }

    /// Makes the context current if these device bytes may lie in several pages of virtual memory. With
    /// none, the driver refuses such a copy as `INVALID_VALUE`.
    #[inline]
    fn enter_across_pages(&self, start: u64, bytes: usize) -> Result<Option<Entered>> {
        const SMALLEST_PAGE: u64 = 64 << 10;
        let crosses = start % SMALLEST_PAGE + bytes as u64 > SMALLEST_PAGE;
        crosses.then(|| self.context.enter()).transpose()
    }

    /// # Safety
    ///
    /// As for `submit`.
    #[inline(never)]
    unsafe fn copy(&self, from: &Region<'_>, to: &Region<'_>) -> Result<()> {
        let (driver, stream, bytes) = (self.context.driver, self.raw.0, from.len);
        let ((from, source), (to, target)) = (Allocation::locate(from)?, Allocation::locate(to)?);
        // SAFETY: the caller vouches that both regions have `bytes` bytes and outlive the copy.
        unsafe {
            match (from, to) {
                (Place::Host(from), Place::Device(to)) => {
                    let _entered = self.enter_across_pages(to, bytes)?;
                    call_on_handle!(
                        self.context,
                        cuMemcpyHtoDAsync_v2(to, from.0, bytes, stream)
                    )
                }
                (Place::Device(from), Place::Host(to)) => {
                    let _entered = self.enter_across_pages(from, bytes)?;
                    call_on_handle!(
                        self.context,
                        cuMemcpyDtoHAsync_v2(to.0, from, bytes, stream)
                    )
                }
                (Place::Device(from), Place::Device(to)) if source.device == target.device => {
                    let _entered = self.context.enter()?;
                    call!(driver, cuMemcpyDtoDAsync_v2(to, from, bytes, stream))
                }
                (Place::Device(from), Place::Device(to)) => {
                    let _entered = self.context.enter()?;
                    source.connect_to(target)?;
                    target.connect_to(source)?;
                    call!(
                        driver,
                        cuMemcpyPeerAsync(to, target.raw()?, from, source.raw()?, bytes, stream)
                    )
                }
                (Place::Host(_), Place::Host(_)) => {
                    Err(unsupported("a copy between two regions of pinned memory"))
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for `submit`.
    #[inline(never)]
    unsafe fn copy_rows(&self, from: &Region<'_>, to: &Region<'_>, rows: &Rows) -> Result<()> {
        let (_entered, driver) = (self.context.enter()?, self.context.driver);
        let (flat, stream) = (describe_rows(from, to, rows)?, self.raw.0);
        // SAFETY: a context is current, and the caller vouches for the rows.
        unsafe {
            let (status, function) = match (Allocation::locate(from)?, Allocation::locate(to)?) {
                ((Place::Device(_), source), (Place::Device(_), target))
                    if source.ordinal != target.ordinal =>
                {
                    source.connect_to(target)?;
                    target.connect_to(source)?;
                    let rows = between_peers(&flat, source, target)?;
                    (
                        (driver.api.cuMemcpy3DPeerAsync)(&rows, stream),
                        "cuMemcpy3DPeerAsync",
                    )
                }
                _ => (
                    (driver.api.cuMemcpy2DAsync_v2)(&flat, stream),
                    "cuMemcpy2DAsync",
                ),
            };
            // The driver may refuse a pitch that it did not choose, as it does one past 2 GiB.
            if status == Status::INVALID_VALUE {
                return rows
                    .runs(*from, *to)
                    .try_for_each(|(from, to)| self.copy(&from, &to));
            }
            driver.check(status, function)
        }
    }

    /// # Safety
    ///
    /// As for `submit`.
    #[inline(never)]
    unsafe fn copy_runs(&self, from: &Region<'_>, to: &Region<'_>, runs: &[Run]) -> Result<()> {
        let is_remote = |end| matches!(Allocation::locate(end), Ok((Place::Device(_), owner)) if owner.ordinal != self.context.ordinal);
        // A kernel reaches another device only if the two have peer access, and a copy engine always does.
        let longest = if is_remote(from) || is_remote(to) {
            0
        } else {
            scatter::LONGEST_RUN
        };
        let short = runs.iter().filter(|run| run.len <= longest);
        let long = runs.iter().filter(|run| run.len > longest);
        // SAFETY: this is what the caller promises.
        unsafe {
            scatter::copy(self.as_raw(), [from, to], short)?;
            (long.map(|run| run.regions(*from, *to)))
                .try_for_each(|[from, to]| self.copy(&from, &to))
        }
    }

    /// # Safety
    ///
    /// As for `submit`.
    #[inline(never)]
    unsafe fn write(&self, data: &[u8], to: &Region<'_>) -> Result<()> {
        if self.context.reads_pageable_memory {
            // SAFETY: this is what the caller promises.
            return unsafe { self.write_from_heap(data, to) };
        }
        // The device cannot reach pageable memory, so the driver has staged it when it returns. A slice
        // of pinned memory would be read later, and a copy costs less than asking which this is.
        let mut pageable = SmallVec::<[u8; DIRECT_WRITE_BYTES]>::new();
        pageable.extend_from_slice(data);
        let (to, from) = (Allocation::address(to)?, pageable.as_ptr().cast());
        let _entered = self.enter_across_pages(to, data.len())?;
        // SAFETY: the bytes are pageable and as many as the region has, which the caller vouches for.
        unsafe {
            call_on_handle!(
                self.context,
                cuMemcpyHtoDAsync_v2(to, from, data.len(), self.raw.0)
            )
        }
    }

    /// Keeps the bytes until the stream has passed the copy. If it never does, they leak.
    ///
    /// # Safety
    ///
    /// As for `submit`.
    #[cold]
    unsafe fn write_from_heap(&self, data: &[u8], to: &Region<'_>) -> Result<()> {
        unsafe extern "C" fn free(bytes: *mut c_void) {
            // SAFETY: the driver calls this once, with the box below.
            drop(unsafe { Box::from_raw(bytes.cast::<Vec<u8>>()) });
        }
        let (_entered, driver, stream) = (self.context.enter()?, self.context.driver, self.raw.0);
        let (to, bytes) = (
            Allocation::address(to)?,
            Box::into_raw(Box::new(data.to_vec())),
        );
        // SAFETY: the bytes are as many as the region has, and are freed only after the copy.
        unsafe {
            let from = (*bytes).as_ptr().cast();
            call!(driver, cuMemcpyHtoDAsync_v2(to, from, data.len(), stream))?;
            call!(driver, cuLaunchHostFunc(stream, Some(free), bytes.cast()))
        }
    }

    /// # Safety
    ///
    /// As for `submit`, with the stream's context current.
    #[inline(never)]
    unsafe fn fill(&self, pattern: &[u8], to: &Region<'_>) -> Result<()> {
        let (driver, stream, address) = (self.context.driver, self.raw.0, Allocation::address(to)?);
        // SAFETY: the caller vouches for the region, whose offset and length the pattern divides.
        unsafe {
            match *pattern {
                [a] => call!(driver, cuMemsetD8Async(address, a, to.len, stream)),
                [a, b] => call!(
                    driver,
                    cuMemsetD16Async(address, u16::from_le_bytes([a, b]), to.len / 2, stream)
                ),
                [a, b, c, d] => call!(
                    driver,
                    cuMemsetD32Async(
                        address,
                        u32::from_le_bytes([a, b, c, d]),
                        to.len / 4,
                        stream
                    )
                ),
                _ => Err(unsupported("a fill with a pattern of this length")),
            }
        }
    }
}

fn unsupported(what: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format_args!("the CUDA backend cannot do {what}"),
    )
}

impl backend::Stream for Stream {
    unsafe fn submit(&self, op: &Op<'_>, _: &Origin) -> Result<()> {
        // SAFETY: a context is current where one is needed, and the caller promises the rest.
        unsafe {
            match op {
                Op::Launch(launch) => kernel::launch(self.as_raw(), launch),
                Op::Graph(graph) => Graph::launch(&***graph, self.as_raw()),
                Op::Copy { from, to } => self.copy(from, to),
                Op::CopyRows { from, to, rows } => self.copy_rows(from, to, rows),
                Op::CopyRuns { from, to, runs } => self.copy_runs(from, to, runs),
                Op::Write { data, to } => self.write(data, to),
                Op::Fill { pattern, to } => self
                    .context
                    .enter()
                    .and_then(|_entered| self.fill(pattern, to)),
                _ => Err(unsupported("this operation")),
            }
        }
    }

    unsafe fn prepare(&self, op: &Op<'_>) -> Result<()> {
        match op {
            Op::CopyRuns { .. } => scatter::module(self.context).map(drop),
            _ => Ok(()),
        }
    }

    fn record(&self) -> Result<Box<dyn backend::Event>> {
        // SAFETY: the stream is alive and of its own context.
        Ok(Box::new(unsafe {
            Event::record(self.context, self.raw.0, false)
        }?))
    }

    fn timestamp(&self) -> Result<Box<dyn backend::Event>> {
        // SAFETY: the stream is alive and of its own context.
        Ok(Box::new(unsafe {
            Event::record(self.context, self.raw.0, true)
        }?))
    }

    fn wait(&self, event: &dyn backend::Event, _: &Origin) -> Result<()> {
        let event = Event::of(event)?.raw.0;
        // SAFETY: both are alive, and the event may be of any context.
        unsafe { call_on_handle!(self.context, cuStreamWaitEvent(self.raw.0, event, 0)) }
    }

    fn external(
        &self,
        _: &[Arg<'_>],
        _: &Origin,
        queue: &mut dyn FnMut(*mut c_void),
    ) -> Result<()> {
        let _entered = self.context.enter_anew()?;
        queue(self.raw.0.cast());
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.adopted {
            return;
        }
        // SAFETY: the stream is destroyed once. The call does not block, and queued work still runs.
        self.context
            .release(|driver| unsafe { call!(driver, cuStreamDestroy_v2(self.raw.0)) });
    }
}
