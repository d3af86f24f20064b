//! The pool, on a driver that is slow to free.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use gpu_core::backend::{
    self, Backend, DeviceInfo, DeviceKind, KernelCode, Memory, Module, Stream, StreamDescriptor,
};
use gpu_core::{Device, Error, ErrorKind, Result};

/// Has room for one block. The first to be freed takes until an allocation has failed, and longer.
#[derive(Debug)]
struct Driver {
    full: AtomicBool,
    slow: AtomicBool,
    freeing: Barrier,
    refused: Barrier,
}

#[derive(Clone, Debug)]
struct Card(Arc<Driver>);

#[derive(Debug)]
struct Block(Arc<Driver>);

// SAFETY: it has no streams, and the test allocates no bytes, so an aligned address is enough.
unsafe impl Backend for Card {
    fn name(&self) -> &str {
        "slow"
    }

    fn devices(&self) -> Result<Vec<Arc<dyn backend::Device>>> {
        Ok(vec![Arc::new(self.clone())])
    }
}

impl backend::Device for Card {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("slow", DeviceKind::Simulated)
    }

    fn stream(&self, _: &StreamDescriptor<'_>) -> Result<Box<dyn Stream>> {
        Err(Error::other("no streams"))
    }

    fn allocate(&self, _: usize) -> Result<Arc<dyn Memory>> {
        Err(Error::other("no device memory"))
    }

    fn allocate_pinned(&self, _: usize) -> Result<Arc<dyn Memory>> {
        if self.0.full.swap(true, SeqCst) {
            self.0.refused.wait();
            return Err(Error::new(ErrorKind::OutOfMemory, "full"));
        }
        Ok(Arc::new(Block(self.0.clone())))
    }

    unsafe fn load(&self, _: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
        Err(Error::other("no kernels"))
    }
}

impl Memory for Block {
    fn host_pointer(&self) -> Option<NonNull<u8>> {
        NonNull::new(std::ptr::without_provenance_mut(backend::HOST_ALIGNMENT))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.0.slow.swap(false, SeqCst) {
            self.0.freeing.wait();
            self.0.refused.wait();
            std::thread::sleep(Duration::from_millis(20));
        }
        self.0.full.store(false, SeqCst);
    }
}

#[test]
fn an_allocation_gets_the_room_that_another_thread_is_still_making() -> Result<()> {
    let driver = Arc::new(Driver {
        full: false.into(),
        slow: true.into(),
        freeing: Barrier::new(2),
        refused: Barrier::new(2),
    });
    let device = Device::open(Arc::new(Card(driver.clone())))?.remove(0);
    drop(device.pinned::<u8>(0)?);
    std::thread::scope(|scope| {
        scope.spawn(|| device.pinned_pool().trim());
        driver.freeing.wait();
        device.pinned::<u8>(0).map(drop)
    })?;
    assert_eq!(device.pinned_pool().stats().misses, 2);
    Ok(())
}
