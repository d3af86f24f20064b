//! A backend that does nothing.

use std::sync::Arc;

use gpu_core::backend::{
    self, Backend, Capability, DeviceInfo, DeviceKind, KernelCode, Memory, Module, Op, Origin,
    StreamDescriptor,
};
use gpu_core::{Device, Error, Result};

/// A backend that accepts all work and runs none, so that only the core's time and memory show.
#[derive(Clone, Copy, Debug)]
pub struct Null {
    /// Called for each operation, in place of running it.
    pub submit: fn(&Op<'_>) -> Result<()>,
    /// Changes what its device says of itself.
    pub describe: fn(&mut DeviceInfo),
}

impl Default for Null {
    fn default() -> Self {
        Self {
            submit: |_| Ok(()),
            describe: |_| {},
        }
    }
}

impl Null {
    /// Opens the backend's one device.
    pub fn device(self) -> Result<Device> {
        Ok(Device::open(Arc::new(self))?.remove(0))
    }
}

// SAFETY: it touches no memory, and has none that the host can reach.
unsafe impl Backend for Null {
    fn name(&self) -> &str {
        "null"
    }

    fn devices(&self) -> Result<Vec<Arc<dyn backend::Device>>> {
        Ok(vec![Arc::new(*self)])
    }
}

impl backend::Device for Null {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("null", DeviceKind::Software);
        let claimed = [
            Capability::NativeKernels,
            Capability::Wgsl,
            Capability::StridedCopies,
        ];
        info.capabilities.extend(claimed);
        (self.describe)(&mut info);
        info
    }

    fn stream(&self, _: &StreamDescriptor<'_>) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(*self))
    }

    fn allocate(&self, _: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(*self))
    }

    fn allocate_pinned(&self, _: usize) -> Result<Arc<dyn Memory>> {
        Err(Error::other("the null backend has no pinned memory"))
    }

    unsafe fn load(&self, _: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
        Ok(Arc::new(*self))
    }
}

impl Memory for Null {}

impl Module for Null {}

impl backend::Stream for Null {
    unsafe fn submit(&self, op: &Op<'_>, _: &Origin) -> Result<()> {
        (self.submit)(op)
    }

    fn record(&self) -> Result<Box<dyn backend::Event>> {
        Ok(Box::new(*self))
    }

    fn wait(&self, _: &dyn backend::Event, _: &Origin) -> Result<()> {
        Ok(())
    }
}

impl backend::Event for Null {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
