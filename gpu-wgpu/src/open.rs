//! A device that has been opened.

use std::sync::Arc;

use gpu_core::{ErrorKind, Result};

use crate::context::Context;
use crate::memory::Storage;
use crate::queue::{Command, Queue, Threads};
use crate::ranges::Listener;
use crate::scratch::Scratch;
use crate::transfer::ByteKernels;

/// What a device's streams share.
pub struct Open {
    pub context: Arc<Context>,
    pub queue: Arc<Queue>,
    pub byte_kernels: ByteKernels,
    pub scratch: Scratch,
    pub listener: Option<Arc<Listener>>,
    _threads: Threads,
}

impl Open {
    pub fn new(context: Context, listener: Option<Arc<Listener>>) -> Result<Self> {
        let context = Arc::new(context);
        let queue = Arc::new(Queue::new(context.clone())?);
        Ok(Self {
            _threads: Threads::start(&queue)?,
            context,
            queue,
            byte_kernels: ByteKernels::default(),
            scratch: Scratch::default(),
            listener,
        })
    }

    pub fn allocate(&self, bytes: u64) -> Result<Arc<Storage>> {
        let allocate = || Storage::new(&self.context, bytes);
        let storage = match allocate() {
            // wgpu holds on to dropped buffers until the submissions that name them have ended.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.queue.wait(self.queue.push([Command::Follow], None)?)?;
                allocate()
            }
            outcome => outcome,
        }?;
        // wgpu clears a new buffer's padding in the next submission, and cannot free it until then.
        self.queue.push([Command::Follow], None)?;
        Ok(Arc::new(storage))
    }
}
