//! Devices, which open when they are first used.

use std::fmt;
use std::sync::{Arc, Mutex};

use gpu_core::backend::{self, KernelCode, Memory, Module, StreamDescriptor};
use gpu_core::internal::lock;
use gpu_core::{DeviceInfo, Error, ErrorKind, Result};

use crate::context::Context;
use crate::kernel::Kernel;
use crate::memory::{Pinned, Scratch, Storage};
use crate::queue::{Command, Queue, Threads};
use crate::ranges::Listener;
use crate::stream::Stream;
use crate::transfer::ByteKernels;
use crate::{info, vulkan};

#[derive(Clone)]
pub enum Source {
    Adapter(wgpu::Adapter),
    Device(wgpu::Device, wgpu::Queue),
}

pub struct Device {
    source: Source,
    listener: Option<Arc<Listener>>,
    open: Mutex<Option<Arc<Open>>>,
    process: u32,
}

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

impl Device {
    pub fn new(source: Source, listener: Option<Arc<Listener>>) -> Self {
        Self {
            source,
            listener,
            open: Mutex::default(),
            process: std::process::id(),
        }
    }

    pub fn open(&self) -> Result<Arc<Open>> {
        if self.process != std::process::id() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "this process is a fork of the one that opened wgpu, and a driver does not survive that\n\
                 help: fork before the first use of gpulane, or start the child with `exec`",
            ));
        }
        let mut open = lock(&self.open);
        if let Some(open) = &*open {
            return Ok(open.clone());
        }
        let context = Arc::new(match &self.source {
            Source::Adapter(adapter) => Context::request(adapter)?,
            Source::Device(device, queue) => Context::wrap(device.clone(), queue.clone())?,
        });
        let queue = Arc::new(Queue::new(context.clone())?);
        let opened = Arc::new(Open {
            _threads: Threads::start(&queue)?,
            context,
            queue,
            byte_kernels: ByteKernels::default(),
            scratch: Scratch::default(),
            listener: self.listener.clone(),
        });
        Ok(open.insert(opened).clone())
    }
}

impl backend::Device for Device {
    fn info(&self) -> DeviceInfo {
        let mut info = match &self.source {
            Source::Adapter(from) => {
                info::describe(&from.get_info(), from.features(), &from.limits())
            }
            Source::Device(from, _) => {
                info::describe(&from.adapter_info(), from.features(), &from.limits())
            }
        };
        vulkan::identify(&self.source, &mut info);
        info
    }

    fn stream(&self, _: &StreamDescriptor<'_>) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Stream::new(self.open()?)))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(self.open()?.allocate(bytes as u64)?)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(Pinned::new(&self.open()?.context, bytes)?))
    }

    unsafe fn load(&self, kernel: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
        let program = kernel.wgsl.clone().ok_or_else(|| {
            let text = format!("wgpu runs only WGSL, which `{}` lacks", kernel.name);
            Error::new(ErrorKind::Unsupported, text)
        })?;
        Ok(Arc::new(Kernel::new(&*self.open()?, program)?))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let adapter = match &self.source {
            Source::Adapter(adapter) => adapter.get_info(),
            Source::Device(device, _) => device.adapter_info(),
        };
        write!(f, "{} through {:?}", adapter.name, adapter.backend)
    }
}
