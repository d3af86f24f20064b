//! Simulated device memory and pinned memory.

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use gpu_core::Result;
use gpu_core::backend::{self, Access, Owner, Region};

use super::Simulator;
use super::device::MockDevice;
use crate::fault::Step;
use crate::lock::lock;
use crate::machine::{Contents, Place, Storage, breach};

pub(super) struct MockMemory {
    simulator: Arc<Simulator>,
    /// The device that allocated it, also if it is pinned.
    device: usize,
    storage: Arc<Storage>,
    /// Those of the buffer that it serves now. Older work keeps the ones that it was queued with.
    contents: Mutex<Arc<Contents>>,
    /// The device's count of bytes in use, if this is part of it.
    used: Option<Arc<AtomicU64>>,
}

impl MockMemory {
    pub fn allocate(
        device: &MockDevice,
        bytes: usize,
        pinned: bool,
    ) -> Result<Arc<dyn backend::Memory>> {
        let simulator = &device.simulator;
        let (storage, used) =
            simulator.with(|machine| machine.allocate(device.index, bytes, pinned))?;
        let contents = Mutex::new(Contents::new(&storage, None, &simulator.settings));
        Ok(Arc::new(Self {
            simulator: simulator.clone(),
            device: device.index,
            storage,
            contents,
            used,
        }))
    }

    fn place(&self, range: Range<usize>) -> Result<Place> {
        Place::new(self.storage.clone(), lock(&self.contents).clone(), range)
    }
}

/// Where `region` lies, if it is memory of `simulator`.
pub(super) fn place(simulator: &Arc<Simulator>, region: Region<'_>) -> Result<Place> {
    let memory = region
        .downcast::<MockMemory>()
        .filter(|memory| Arc::ptr_eq(&memory.simulator, simulator));
    let memory = memory.ok_or_else(|| breach("it was given memory of another backend"))?;
    memory.place(region.offset..region.offset.saturating_add(region.len))
}

impl backend::Memory for MockMemory {
    fn host_pointer(&self) -> Option<NonNull<u8>> {
        self.storage.host_pointer()
    }

    fn host_access(&self, bytes: Range<usize>, access: Access) -> Result<()> {
        let place = self.place(bytes)?;
        self.simulator
            .with(|machine| machine.host_access(&place, access))
    }

    fn admit(&self, owner: &Owner) -> Result<()> {
        let step = Step::Allocation {
            source: owner.location,
        };
        self.simulator
            .with(|machine| machine.attempt(self.device, &step))
    }

    fn assigned(&self, owner: &Owner) {
        *lock(&self.contents) =
            Contents::new(&self.storage, Some(*owner), &self.simulator.settings);
    }

    fn named(&self, name: &str) {
        lock(&self.contents).label.set_name(name);
    }
}

impl Drop for MockMemory {
    fn drop(&mut self) {
        if let Some(used) = &self.used {
            used.fetch_sub(self.storage.len() as u64, Ordering::Relaxed);
        }
    }
}

impl fmt::Debug for MockMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MockMemory({} bytes)", self.storage.len())
    }
}
