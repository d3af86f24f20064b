//! The contract on the fake driver, which tests streams, events, memory and two devices with no GPU.

use std::ffi::c_void;
use std::process::ExitCode;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_conformance::Subject;
use gpu_core::backend::{
    Backend, Device, Graph, GraphDescriptor, KernelCode, Memory, Module, Stream, StreamDescriptor,
};
use gpu_core::{Capability, DeviceInfo, DeviceKind, Error, ErrorKind, Result};

/// Hides what the fake cannot do: kernels, the copies that take one, and collectives.
#[derive(Debug)]
struct Plain<T: ?Sized>(Arc<T>);

// SAFETY: all streams, memory and events are the CUDA backend's own.
unsafe impl Backend for Plain<dyn Backend> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(self
            .0
            .devices()?
            .into_iter()
            .map(|device| Arc::new(Plain(device)) as _)
            .collect())
    }
}

impl Device for Plain<dyn Device> {
    fn info(&self) -> DeviceInfo {
        let mut info = self.0.info();
        info.kind = DeviceKind::Software;
        info.capabilities.retain(|capability| {
            !matches!(
                capability,
                Capability::NativeKernels | Capability::Wgsl | Capability::ScatteredCopies
            )
        });
        info
    }

    fn stream(&self, descriptor: &StreamDescriptor<'_>) -> Result<Box<dyn Stream>> {
        self.0.stream(descriptor)
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        self.0.allocate(bytes)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        self.0.allocate_pinned(bytes)
    }

    unsafe fn register(&self, bytes: NonNull<[u8]>) -> Result<Arc<dyn Memory>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.register(bytes) }
    }

    unsafe fn adopt_memory(&self, address: u64, bytes: usize) -> Result<Arc<dyn Memory>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.adopt_memory(address, bytes) }
    }

    unsafe fn adopt_stream(
        &self,
        handle: *mut c_void,
        descriptor: &StreamDescriptor<'_>,
    ) -> Result<Box<dyn Stream>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.adopt_stream(handle, descriptor) }
    }

    unsafe fn graph(&self, descriptor: &GraphDescriptor<'_>) -> Result<Option<Arc<dyn Graph>>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.graph(descriptor) }
    }

    unsafe fn load(&self, _: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "the fake driver runs no code",
        ))
    }
}

fn open() -> Result<Arc<dyn Backend>> {
    if cfg!(not(target_os = "linux")) {
        return Err(Error::new(
            ErrorKind::Unavailable,
            "the fake driver needs Linux",
        ));
    }
    Ok(Arc::new(Plain(gpu_cuda::backend()?)))
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    {
        let driver = gpu_testkit::fake_cuda::driver(&[]);
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var("GPULANE_LIBCUDA", driver) };
    }
    gpu_conformance::run_as_tests(vec![Subject::new("fake", open)])
}
