//! Results that reach the host through a staging buffer, once their submission has ended.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use crate::context::{Context, Ticket};
use crate::memory::HostSpan;

/// What is kept of staging buffers that are not in use.
const IDLE_BYTES: u64 = 96 << 20;
const IDLE_BUFFERS: usize = 64;

#[derive(Default)]
pub struct Staging(Mutex<Vec<wgpu::Buffer>>);

impl Staging {
    pub fn take(&self, context: &Context, bytes: u64) -> Result<wgpu::Buffer> {
        let size = bytes.next_multiple_of(if bytes < 1 << 20 { 4096 } else { 1 << 20 });
        let mut idle = lock(&self.0);
        let fits = |buffer: &wgpu::Buffer| (size..=2 * size).contains(&buffer.size());
        if let Some(at) = idle.iter().rposition(fits) {
            return Ok(idle.remove(at));
        }
        drop(idle);
        let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
        context.buffer("gpulane readback", size, usage)
    }

    fn give_back(&self, buffer: wgpu::Buffer) {
        let mut idle = lock(&self.0);
        idle.push(buffer);
        while idle.len() > IDLE_BUFFERS
            || idle.iter().map(wgpu::Buffer::size).sum::<u64>() > IDLE_BYTES
        {
            idle.remove(0);
        }
    }
}

pub enum Target {
    /// Gets the buffer's bytes from `skip` on.
    Pinned { to: HostSpan, skip: usize },
    /// Each gets one `u64`.
    Timestamps(Vec<Arc<OnceLock<u64>>>),
}

pub struct Readback {
    buffer: wgpu::Buffer,
    len: u64,
    target: Target,
    mapped: Receiver<Result<(), wgpu::BufferAsyncError>>,
}

impl Readback {
    /// Reads the first `len` bytes of `buffer`, as `encoder` leaves them.
    pub fn new(
        encoder: &wgpu::CommandEncoder,
        buffer: wgpu::Buffer,
        len: u64,
        target: Target,
    ) -> Self {
        let (sender, mapped) = mpsc::sync_channel(1);
        encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, ..len, move |outcome| {
            // Nobody listens if the device was lost first.
            let _ = sender.send(outcome);
        });
        Self {
            buffer,
            len,
            target,
            mapped,
        }
    }

    /// Hands the result over, after the device has been polled past the submission.
    ///
    /// # Safety
    ///
    /// Nothing else uses the target's pinned memory meanwhile.
    pub unsafe fn land(self, context: &Context, staging: &Staging) -> Result<()> {
        const WHAT: &str = "read a staging buffer";
        let failed =
            |cause: String| Error::new(ErrorKind::Other, format!("cannot {WHAT}: {cause}"));
        // Another thread's poll may have taken the callback and not run it yet.
        loop {
            match self.mapped.recv_timeout(Duration::from_millis(1)) {
                Ok(outcome) => break outcome.map_err(|cause| failed(cause.to_string()))?,
                Err(RecvTimeoutError::Timeout) => context.wait(Ticket::ENDED)?,
                Err(cause) => return Err(failed(cause.to_string())),
            }
        }
        let landed = context.guard(ErrorKind::Other, WHAT, || {
            let view = self.buffer.get_mapped_range(..self.len)?;
            match &self.target {
                // SAFETY: this is what the caller promises.
                Target::Pinned { to, skip } => unsafe {
                    to.write(&view[*skip..][..to.len as usize]);
                },
                Target::Timestamps(slots) => {
                    for (slot, ticks) in slots.iter().zip(view.as_chunks().0) {
                        slot.get_or_init(|| u64::from_ne_bytes(*ticks));
                    }
                }
            }
            drop(view);
            self.buffer.unmap();
            Ok(())
        })?;
        landed.map_err(|cause: wgpu::MapRangeError| failed(cause.to_string()))?;
        staging.give_back(self.buffer);
        Ok(())
    }
}
