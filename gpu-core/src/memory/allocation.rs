//! A hold on one block.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use super::block::{Block, BlockId};
use super::cache::{Claim, PoolId, Space, capacity_for};
use super::lease::Lease;
use super::refill::find_block;
use super::slice::View;
use crate::backend::{HOST_ALIGNMENT, Memory, Origin, Owner};
use crate::error::error;
use crate::order::{Engine, LaneId, State};
use crate::{Device, Result};

/// Keeps a block from going back to the pool.
pub(crate) struct Allocation {
    pub device: Device,
    pub id: BlockId,
    /// The last handle leaves this with the block for the next, which saves counting it twice.
    pub memory: ManuallyDrop<Arc<dyn Memory>>,
    /// Where this handle's part of the block starts, and its length.
    start: usize,
    pub bytes: usize,
    /// The low bits of the block's address. Only foreign memory has any.
    pub skew: u8,
    space: Space,
}

impl Allocation {
    /// Memory for `len` elements of `T`: on the device for `lane`, or pinned if there is none.
    #[inline]
    pub fn of<T>(
        device: &Device,
        lane: Option<LaneId>,
        len: usize,
        origin: Origin,
    ) -> Result<Self> {
        Self::new(device, lane, extent::<T>(len, origin)?, false)
            .inspect(|_| crate::profile::allocated(device, &origin))
    }

    /// Pinned memory for the library's own use, with any contents.
    pub fn staging(device: &Device, bytes: usize, origin: Origin) -> Result<Self> {
        Self::new(
            device,
            None,
            Owner {
                bytes,
                element_size: 1,
                location: origin.location,
            },
            true,
        )
    }

    fn new(device: &Device, lane: Option<LaneId>, owner: Owner, staging: bool) -> Result<Self> {
        let space = if lane.is_some() {
            Space::Device
        } else {
            Space::Pinned
        };
        let mut capacity = capacity_for(owner.bytes);
        let limit = device.info().limits.buffer_bytes;
        if space == Space::Device && capacity as u64 > limit {
            if owner.bytes as u64 > limit {
                return Err(error!(
                    Unsupported,
                    "a buffer of {} bytes is past the limit of {device}, {limit} bytes; use several",
                    owner.bytes
                ));
            }
            capacity = limit as usize;
        }
        let claim = Claim {
            pool: PoolId {
                device: device.index,
                space,
            },
            capacity,
            owner,
            staging,
            lane,
        };

        let engine = &device.engine;
        engine.scheduler.checkpoint();
        let cached = {
            let mut state = engine.lock();
            match lane {
                Some(lane) => state.check_lane(lane)?,
                None => state.check_device(device.index)?,
            }
            state.reuse(&claim)
        };
        let (id, memory) = cached.map_or_else(|| find_block(device, &claim), Ok)?;
        let allocation = Self {
            device: device.clone(),
            id,
            memory: ManuallyDrop::new(memory),
            start: 0,
            bytes: owner.bytes,
            skew: 0,
            space,
        };
        allocation.memory.admit(&owner)?;
        allocation.memory.assigned(&owner);
        Ok(allocation)
    }

    /// One more hold on a block that has one. It is only to keep the block, and knows no `skew`.
    pub fn sharing(engine: &Arc<Engine>, state: &mut State, id: BlockId) -> Self {
        let block = &mut state.memory[id];
        block.holders += 1;
        Self {
            device: Device::of(engine, block.pool.device),
            id,
            memory: ManuallyDrop::new(block.memory.clone()),
            start: 0,
            bytes: block.bytes,
            skew: 0,
            space: block.pool.space,
        }
    }

    /// Foreign memory at `address`, which goes back to its owner and never to the pool.
    pub fn lent(
        device: &Device,
        space: Space,
        memory: Arc<dyn Memory>,
        address: u64,
        owner: Owner,
        lease: Lease,
    ) -> Self {
        let pool = PoolId {
            device: device.index,
            space,
        };
        let id = device
            .engine
            .lock()
            .memory
            .borrow(pool, &owner, memory.clone(), lease);
        Self {
            device: device.clone(),
            id,
            memory: ManuallyDrop::new(memory),
            start: 0,
            bytes: owner.bytes,
            skew: (address % HOST_ALIGNMENT as u64) as u8,
            space,
        }
    }

    /// Makes this the handle of `bytes` of the block, which lie inside its part so far.
    pub(super) fn narrow(&mut self, bytes: std::ops::Range<usize>) {
        assert!(self.start <= bytes.start && bytes.end <= self.start + self.bytes);
        (self.start, self.bytes) = (bytes.start, bytes.len());
    }

    /// Gives lent memory another owner, and returns the lease of the last.
    pub fn swap_lease(&self, lease: Lease) -> Option<Box<Lease>> {
        self.device.engine.lock().memory[self.id]
            .lease
            .replace(Box::new(lease))
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.space == Space::Pinned
    }

    /// All of this handle's part.
    #[inline]
    pub fn view(&self) -> View<'_> {
        View {
            allocation: self,
            offset: self.start,
            len: self.bytes,
        }
    }

    pub fn host_pointer(&self) -> Result<NonNull<u8>> {
        host_pointer(&self.device, &**self.memory)
    }

    pub fn set_name(&self, name: &str) {
        self.memory.named(name);
        self.device.engine.lock().memory[self.id].name = Some(name.into());
    }

    pub fn name(&self) -> Option<String> {
        self.device.engine.lock().memory[self.id]
            .name
            .as_deref()
            .map(str::to_owned)
    }
}

/// What a buffer of `len` elements of `T` is like, if there can be one.
#[inline]
pub(crate) fn extent<T>(len: usize, origin: Origin) -> Result<Owner> {
    let (element_size, name) = (size_of::<T>(), std::any::type_name::<T>());
    if element_size == 0 || align_of::<T>() > HOST_ALIGNMENT {
        return Err(error!(
            InvalidArgument,
            "`{name}` cannot be an element: it must have a size, and an alignment of at most {HOST_ALIGNMENT}"
        ));
    }
    let Some(bytes) = len
        .checked_mul(element_size)
        .filter(|&bytes| isize::try_from(bytes).is_ok())
    else {
        return Err(error!(
            InvalidArgument,
            "the size of {len} elements of `{name}` overflows"
        ));
    };
    Ok(Owner {
        bytes,
        element_size,
        location: origin.location,
    })
}

#[inline]
pub(super) fn host_pointer(device: &Device, memory: &dyn Memory) -> Result<NonNull<u8>> {
    memory.host_pointer().ok_or_else(|| {
        error!(
            Other,
            "the {} backend gave pinned memory with no address",
            device.backend()
        )
    })
}

impl Clone for Allocation {
    fn clone(&self) -> Self {
        self.device.engine.lock().memory[self.id].holders += 1;
        Self {
            device: self.device.clone(),
            memory: self.memory.clone(),
            ..*self
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let engine = &self.device.engine;
        engine.scheduler.checkpoint();
        // SAFETY: the handle is being dropped, and nothing below uses this field.
        let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
        let returned = engine.lock().memory.release(self.id, memory);
        if let Some(block) = returned {
            self.give_back(*block);
        }
    }
}

impl Allocation {
    #[cold]
    fn give_back(&self, block: Block) {
        if let Some(lease) = block.lease {
            // SAFETY: the last handle is going, and these are each lane's last uses.
            unsafe { self.device.engine.return_after(block.inherited, *lease) };
        }
    }
}

/// Names the buffer as reports do. This takes the engine's lock.
impl fmt::Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.device.engine.lock().memory[self.id].to_string();
        f.write_str(&text)
    }
}
