//! Devices, which open when they are first used.

use std::fmt;
use std::sync::{Arc, Mutex};

use gpu_core::backend::{self, KernelCode, Memory, Module, StreamDescriptor};
use gpu_core::internal::lock;
use gpu_core::{DeviceInfo, Error, ErrorKind, Result};

use crate::byte_kernels::Builtin;
use crate::context::{Context, FORKS, Source};
use crate::kernel::Kernel;
use crate::memory::Pinned;
use crate::open::Open;
use crate::ranges::Listener;
use crate::stream::Stream;
use crate::{info, vulkan};

pub struct Device {
    source: Source,
    listener: Option<Arc<Listener>>,
    open: Mutex<Option<Arc<Open>>>,
}

impl Device {
    pub fn new(source: Source, listener: Option<Arc<Listener>>) -> Self {
        FORKS.watch();
        Self {
            source,
            listener,
            open: Mutex::default(),
        }
    }

    pub fn open(&self) -> Result<Arc<Open>> {
        FORKS.check()?;
        let mut open = lock(&self.open);
        if let Some(open) = &*open {
            return Ok(open.clone());
        }
        let context = match &self.source {
            Source::Adapter(adapter) => Context::request(adapter, info::wanted_features())?,
            Source::Device(device, queue) => Context::wrap(device.clone(), queue.clone())?,
        };
        let opened = Arc::new(Open::new(
            context,
            Box::<Builtin>::default(),
            self.listener.clone(),
        )?);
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
        info::add_matrices(&self.source, &mut info);
        vulkan::identify(&self.source, &mut info);
        info
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(vulkan::free_memory(&self.source))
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
        Ok(Arc::new(Kernel::load(
            &*self.open()?,
            program,
            kernel.indirect,
        )?))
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
