//! The events that the core keeps, on a device that never catches up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use gpu_core::backend::{
    self, Backend, DeviceInfo, DeviceKind, Event, KernelCode, Memory, Module, Op, Origin, Stream,
    StreamDescriptor,
};
use gpu_core::{Device, Error, Result};

/// An event is complete once so many more have been recorded.
const LAG: usize = 10;

/// Counts the events that have been recorded. Each live one holds a clone.
#[derive(Clone, Debug, Default)]
struct Laggard(Arc<AtomicUsize>);

#[derive(Debug)]
struct Moment(Laggard, usize);

// SAFETY: it has no memory and no kernels, so no work can touch anything.
unsafe impl Backend for Laggard {
    fn name(&self) -> &str {
        "laggard"
    }

    fn devices(&self) -> Result<Vec<Arc<dyn backend::Device>>> {
        Ok(vec![Arc::new(self.clone())])
    }
}

impl backend::Device for Laggard {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("laggard", DeviceKind::Simulated);
        info.capabilities.insert(backend::Capability::Timestamps);
        info
    }

    fn stream(&self, _: &StreamDescriptor<'_>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.clone()))
    }

    fn allocate(&self, _: usize) -> Result<Arc<dyn Memory>> {
        Err(Error::other("no memory"))
    }

    fn allocate_pinned(&self, _: usize) -> Result<Arc<dyn Memory>> {
        Err(Error::other("no memory"))
    }

    unsafe fn load(&self, _: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
        Err(Error::other("no kernels"))
    }
}

impl Stream for Laggard {
    unsafe fn submit(&self, _: &Op<'_>, _: &Origin) -> Result<()> {
        Err(Error::other("no work"))
    }

    fn record(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(Moment(self.clone(), self.0.fetch_add(1, SeqCst))))
    }

    fn timestamp(&self) -> Result<Box<dyn Event>> {
        self.record()
    }

    fn wait(&self, _: &dyn Event, _: &Origin) -> Result<()> {
        Ok(())
    }
}

impl Event for Moment {
    fn is_done(&self) -> Result<bool> {
        Ok(self.1 + LAG < self.0.0.load(SeqCst))
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

#[test]
fn the_events_that_are_kept_follow_the_lag_and_not_the_length_of_the_run() -> Result<()> {
    let laggard = Laggard::default();
    let stream = Device::open(Arc::new(laggard.clone()))?[0].stream("main")?;
    let others = Arc::strong_count(&laggard.0);
    for _ in 0..10_000 {
        stream.timestamp()?;
        let kept = Arc::strong_count(&laggard.0) - others;
        assert!(kept <= 4 * LAG, "{kept} events are kept");
    }
    Ok(())
}
