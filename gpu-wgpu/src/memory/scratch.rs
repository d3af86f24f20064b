//! Device memory that an operation needs only while it runs.

use std::sync::{Arc, Mutex, Weak};

use gpu_core::Result;

use super::Storage;
use crate::context::Context;
use crate::lock::lock;

/// Scratch of up to this size is kept when the device is idle.
const KEPT_BYTES: u64 = 1 << 20;

/// Operations run one after another, so all can share the same few buffers, however many are queued.
#[derive(Debug, Default)]
pub struct Scratch(Mutex<Vec<Slot>>);

#[derive(Debug, Default)]
struct Slot {
    latest: Weak<Storage>,
    kept: Option<Arc<Storage>>,
}

impl Scratch {
    /// At least `bytes` with any contents. Different `slot`s give different buffers.
    pub fn get(&self, context: &Arc<Context>, slot: usize, bytes: u64) -> Result<Arc<Storage>> {
        let mut slots = lock(&self.0);
        if slots.len() <= slot {
            slots.resize_with(slot + 1, Slot::default);
        }
        let slot = &mut slots[slot];
        let mut existing = slot.kept.clone().into_iter().chain(slot.latest.upgrade());
        if let Some(storage) = existing.find(|storage| storage.buffer.size() >= bytes) {
            return Ok(storage);
        }
        let small = bytes <= KEPT_BYTES;
        let size = if small {
            bytes.max(4096).next_power_of_two()
        } else {
            bytes
        };
        let storage = Arc::new(Storage::new(context, size)?);
        if small {
            slot.kept = Some(storage.clone());
        } else {
            slot.latest = Arc::downgrade(&storage);
        }
        Ok(storage)
    }
}
