//! A hold on one block, and how it is come by.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::block::{Block, BlockId};
use super::cache::{Claim, PoolId, Space, capacity_for};
use super::lease::Lease;
use super::slice::View;
use crate::backend::{HOST_ALIGNMENT, Memory, Origin, Owner};
use crate::error::{Bytes, error};
use crate::order::{Engine, LaneId, Point, State};
use crate::{Device, Error, ErrorKind, Result};

/// How long an allocation that is out of memory waits for held work to let go of cached blocks. The
/// work may be waiting for the very thread that allocates, so this cannot be for ever.
const PATIENCE: Duration = Duration::from_secs(1);

/// Keeps a block from going back to the pool.
pub(crate) struct Allocation {
    pub device: Device,
    pub id: BlockId,
    pub memory: Arc<dyn Memory>,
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
            memory,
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
            memory: block.memory.clone(),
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
            memory,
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
        host_pointer(&self.device, &*self.memory)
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

/// The slow way to a block: look for finished work, ask the driver, and make room.
#[cold]
fn find_block(device: &Device, claim: &Claim) -> Result<(BlockId, Arc<dyn Memory>)> {
    let engine = &device.engine;
    let obstacles = engine.lock().obstacles(claim);
    engine.look_for_progress(&obstacles);
    {
        let mut state = engine.lock();
        if let Some(found) = state.reuse(claim) {
            return Ok(found);
        }
        state.pass_over(claim);
    }

    let mut outcome = fresh_block(device, claim);
    for patient in [false, true] {
        if !outcome
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        {
            return outcome;
        }
        if patient {
            let deadline = engine.scheduler.now() + PATIENCE;
            let uses = engine.lock().cached_uses(claim.pool);
            for point in uses {
                // Work that has failed or stays held just keeps its blocks.
                let _ = engine.wait_unless_held(
                    point,
                    Origin::at(claim.owner.location),
                    Some(deadline),
                );
            }
            let mut state = engine.lock();
            state.check_device(device.index)?;
            if let Some(found) = state.reuse(claim) {
                return Ok(found);
            }
        }
        if engine.trim(claim.pool) > 0 {
            outcome = fresh_block(device, claim);
        }
    }
    outcome.map_err(|error| {
        if error.kind() == ErrorKind::OutOfMemory {
            out_of_memory(device, claim, &error)
        } else {
            error
        }
    })
}

fn fresh_block(device: &Device, claim: &Claim) -> Result<(BlockId, Arc<dyn Memory>)> {
    let engine = &device.engine;
    if !engine.lock().memory.reserve(claim.pool, claim.capacity) {
        return Err(error!(OutOfMemory, "the pool is at its limit"));
    }
    let memory = device.reporting(match claim.pool.space {
        Space::Device => device.raw().allocate(claim.capacity),
        Space::Pinned => device.raw().allocate_pinned(claim.capacity),
    });
    let mut state = engine.lock();
    if memory.is_err() {
        state.memory.cache(claim.pool).stats.reserved -= claim.capacity;
    }
    memory.map(|memory| (state.memory.insert(claim, memory.clone()), memory))
}

fn out_of_memory(device: &Device, claim: &Claim, cause: &Error) -> Error {
    let stats = device.engine.lock().memory.cache(claim.pool).stats;
    let bytes = |count: usize| Bytes(count as u64);
    let pinned = claim.pool.space == Space::Pinned;
    let mut text = format!(
        "out of {} memory on {device}: no room for {} ({cause})\n  in use: {} in {} buffers; dropped but still used by queued work: {}",
        if pinned { "pinned" } else { "device" },
        bytes(claim.owner.bytes),
        bytes(stats.in_use),
        stats.buffers,
        bytes(stats.cached),
    );
    if let Some(limit) = stats.limit {
        text += &format!("; the pool's limit: {}", bytes(limit));
    }
    if let Some(total) = device.info().memory.filter(|_| !pinned) {
        text += &format!("; the device has {}", Bytes(total));
    }
    for buffer in device
        .live_buffers()
        .iter()
        .filter(|buffer| buffer.pinned == pinned)
        .take(3)
    {
        text += &format!("\n  {buffer}");
    }
    error!(
        OutOfMemory,
        "{text}\nhelp: drop buffers that are no longer needed, or work in smaller pieces"
    )
}

impl Engine {
    /// Finds out, without blocking, which of `points` are complete. They are sorted by lane.
    pub(super) fn look_for_progress(self: &Arc<Self>, points: &[Point]) {
        for lane in points.chunk_by(|a, b| a.lane == b.lane) {
            let last = lane[lane.len() - 1];
            let mut state = self.lock();
            state.mark_for(last);
            self.pump(state);
            self.poll_quietly(last.lane);
        }
    }

    /// Gives the pool's idle blocks back to the driver, and says how many bytes that was.
    pub(super) fn trim(self: &Arc<Self>, pool: PoolId) -> usize {
        let uses = self.lock().cached_uses(pool);
        self.look_for_progress(&uses);
        self.lock().free_idle(pool)
    }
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
        let returned = engine.lock().memory.release(self.id);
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
