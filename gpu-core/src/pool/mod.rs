//! The pools of device and pinned memory: which cached block a new buffer may take.
//!
//! A dropped buffer's block goes into the cache at once, with its last uses. A stream may take it if
//! those are complete, or are submitted and ordered before that stream.

mod block;
mod refill;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use block::BufferInfo;
pub(crate) use block::{Block, BlockRef, BufferState, Claim, Claimant, Description};

use crate::alloc::{self, FreeLists};
use crate::backend::{Memory, Origin, Owner};
use crate::error::{Result, error};
use crate::id::{Frontier, Timepoint};
use crate::sched::{ForeignOwner, QueueHandle, Runtime};
use crate::sync::{Mutex, Rank, WaitList};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
}

/// The figures of a [`Pool`](crate::Pool). Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The sum of the live buffers' sizes.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak_in_use: usize,
    /// What the pool holds of the driver's memory: live buffers, rounded up, and the cache.
    pub reserved: usize,
    /// The part of `reserved` that no live buffer holds.
    pub cached: usize,
    /// The most that `reserved` may grow to.
    pub limit: Option<usize>,
    /// How many buffers are alive.
    pub buffers: usize,
    /// How many buffers came from the cache.
    pub hits: u64,
    /// How many came from the driver.
    pub misses: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Any stream may use it.
    Buffer,
    /// One launch of the allocating stream uses it.
    Scratch,
    /// The library's own pinned memory.
    Staging,
}

/// A buffer that wants a block.
pub(crate) struct AllocRequest<'a> {
    pub owner: Owner,
    pub purpose: Purpose,
    /// The stream that allocates. With none, the host will touch the memory at once.
    pub queue: Option<&'a QueueHandle>,
}

impl AllocRequest<'_> {
    pub fn staging(bytes: usize, origin: &Origin) -> Self {
        Self {
            owner: Owner {
                bytes,
                element_size: 1,
                location: origin.location,
            },
            purpose: Purpose::Staging,
            queue: None,
        }
    }
}

/// One device's blocks in one space.
pub(crate) struct MemoryPool {
    state: Mutex<PoolState>,
    pub device: usize,
    pub space: Space,
    // Last, so that memory is freed before its device is dropped.
    pub runtime: Arc<Runtime>,
}

#[derive(Default)]
struct PoolState {
    /// By [`Block::slot`].
    entries: Vec<Entry>,
    vacant: Vec<usize>,
    free: FreeLists<FreeBlock>,
    stats: PoolStats,
    /// How many threads are giving blocks back to the driver, and how often one has finished.
    freeing: usize,
    frees: u64,
    free_waiters: WaitList,
}

struct FreeBlock {
    block: Arc<Block>,
    /// A copy of its [`BufferState::pending_uses`], so that a search locks no block.
    uses: Frontier,
}

#[derive(Default)]
struct Entry {
    /// The buffer that the block serves. `None` while it is cached.
    buffer: Option<Description>,
    /// Its [`FreeBlock::uses`] when it left the cache.
    pending_uses: Frontier,
    /// Set for foreign memory, which serves one buffer and is in no figures.
    owner: Option<Box<ForeignOwner>>,
}

impl MemoryPool {
    pub fn new(runtime: &Arc<Runtime>, device: usize, space: Space) -> Arc<Self> {
        let state = Mutex::new(Rank::Pool, PoolState::default());
        Arc::new(Self {
            state,
            device,
            space,
            runtime: runtime.clone(),
        })
    }

    /// A block with one holder, who gives it to [`release`](Self::release) in the end.
    #[inline]
    pub fn allocate(self: &Arc<Self>, request: &AllocRequest<'_>) -> Result<Arc<Block>> {
        let class = self.size_class(request.owner.bytes)?;
        self.runtime.scheduler().checkpoint();
        match request.queue {
            Some(queue) => queue.check()?,
            None => self.runtime.check_device(self.device)?,
        }
        let block = self
            .reuse(request, class)
            .map_or_else(|| self.refill(request, class), Ok)?;
        if let Err(error) = block.memory.admit(&request.owner) {
            self.release(block);
            return Err(error);
        }
        block.memory.assigned(&request.owner);
        Ok(block)
    }

    /// Pinned memory for the library's own use, with any contents.
    pub fn staging(self: &Arc<Self>, bytes: usize, origin: &Origin) -> Result<BlockRef> {
        Ok(BlockRef::owning(
            self,
            self.allocate(&AllocRequest::staging(bytes, origin))?,
        ))
    }

    #[inline]
    pub fn size_class(&self, bytes: usize) -> Result<usize> {
        let (platform, class) = (&self.runtime.platform, alloc::size_class(bytes));
        let limit = platform.devices[self.device].info.limits.buffer_bytes;
        if self.space == Space::Pinned || class as u64 <= limit {
            return Ok(class);
        }
        (bytes as u64 <= limit).then_some(limit as usize).ok_or_else(|| {
            let device = platform.device_name(self.device);
            error!(Unsupported, "a buffer of {bytes} bytes is past the limit of {device}, {limit} bytes; use several")
        })
    }

    /// Takes a cached block, if one is known to be free for `request`.
    ///
    /// Uses that are still held qualify only for scratch. A buffer's first user may be another stream,
    /// which must not come to wait for whatever holds them.
    #[inline]
    fn reuse(&self, request: &AllocRequest<'_>, class: usize) -> Option<Arc<Block>> {
        let (runtime, queue) = (&*self.runtime, request.queue.map(|handle| &*handle.queue));
        let mut state = self.state.lock();
        let is_released =
            |point| request.purpose == Purpose::Scratch || runtime.is_submitted(point);
        // Threads that each reuse their own stream's blocks read nothing that the others write.
        let is_own = |point: Timepoint| {
            queue.is_some_and(|queue| queue.id == point.queue) && is_released(point)
        };
        let is_ordered = |point| {
            runtime.is_complete(point)
                || (is_released(point)
                    && queue.is_some_and(|queue| queue.lock().follows(runtime, point)))
        };
        let FreeBlock { block, uses } = (state
            .free
            .take_recent(class, |free| free.uses.iter().all(is_own)))
        .or_else(|| {
            state
                .free
                .take(class, |free| free.uses.iter().all(is_ordered))
        })?;
        state.entries[block.slot].pending_uses = uses;
        state.stats.cached -= block.capacity;
        state.stats.hits += 1;
        self.assign(&mut state, &block, request);
        Some(block)
    }

    #[inline]
    fn assign(&self, state: &mut PoolState, block: &Block, request: &AllocRequest<'_>) {
        block.assign(request.purpose == Purpose::Staging);
        state.entries[block.slot].buffer = Some(Description::new(self.space, request));
        state.stats.buffers += 1;
        self.set_in_use(&mut state.stats, |bytes| bytes + request.owner.bytes);
    }

    #[inline]
    fn set_in_use(&self, stats: &mut PoolStats, change: impl FnOnce(usize) -> usize) {
        stats.in_use = change(stats.in_use);
        stats.peak_in_use = stats.peak_in_use.max(stats.in_use);
        if self.space == Space::Device {
            let gauge = &self.runtime.platform.devices[self.device].bytes_in_use;
            gauge.0.store(stats.in_use, Ordering::Relaxed);
        }
    }

    fn add_block(
        self: &Arc<Self>,
        state: &mut PoolState,
        memory: Arc<dyn Memory>,
        capacity: usize,
    ) -> Arc<Block> {
        let slot = state.vacant.pop().unwrap_or_else(|| {
            state.entries.push(Entry::default());
            state.entries.len() - 1
        });
        Arc::new(Block::new(self, slot, memory, capacity))
    }

    /// A block of foreign memory with one holder. It goes back to `owner`, and never into the cache.
    pub fn adopt(
        self: &Arc<Self>,
        memory: Arc<dyn Memory>,
        extent: Owner,
        owner: ForeignOwner,
    ) -> Arc<Block> {
        let mut state = self.state.lock();
        let block = self.add_block(&mut state, memory, extent.bytes);
        let request = AllocRequest {
            owner: extent,
            purpose: Purpose::Buffer,
            queue: None,
        };
        state.entries[block.slot].buffer = Some(Description::new(self.space, &request));
        state.entries[block.slot].owner = Some(Box::new(owner));
        block
    }

    /// Lends `f` the owner of `block`, which is `None` unless it is foreign.
    pub fn with_owner<R>(
        &self,
        block: &Block,
        f: impl FnOnce(Option<&mut ForeignOwner>) -> R,
    ) -> R {
        f(self.state.lock().entries[block.slot].owner.as_deref_mut())
    }

    /// Lends `f` the description of the buffer that `block` serves.
    fn with_description<R>(
        &self,
        block: &Block,
        f: impl FnOnce(&mut Description) -> R,
    ) -> Option<R> {
        self.state.lock().entries[block.slot].buffer.as_mut().map(f)
    }

    /// Gives a block that has holders to another buffer, as a capture does with dead temporaries.
    pub fn reassign(&self, block: &Block, request: &AllocRequest<'_>) {
        let mut state = self.state.lock();
        let old = state.entries[block.slot]
            .buffer
            .replace(Description::new(self.space, request));
        self.set_in_use(&mut state.stats, |bytes| {
            bytes + request.owner.bytes - old.map_or(0, |old| old.bytes)
        });
    }

    /// Lets go of one hold on a block. The last puts it in the cache, or returns it to its owner.
    #[inline]
    pub fn release(&self, block: Arc<Block>) {
        self.runtime.scheduler().checkpoint();
        if !block.drop_holder() {
            return;
        }
        let pending_uses = block.retire(&self.runtime);
        let mut state = self.state.lock();
        let entry = &mut state.entries[block.slot];
        let uses = pending_uses.unwrap_or_else(|| std::mem::take(&mut entry.pending_uses));
        let bytes = entry.buffer.take().map_or(0, |buffer| buffer.bytes);
        if let Some(owner) = entry.owner.take() {
            entry.pending_uses = Frontier::default();
            state.vacant.push(block.slot);
            drop(state);
            block.evict(&self.runtime);
            // SAFETY: the last holder has gone, and these are each queue's last uses.
            return unsafe { self.runtime.return_after(uses, *owner) };
        }
        state.stats.buffers -= 1;
        state.stats.cached += block.capacity;
        self.set_in_use(&mut state.stats, |in_use| in_use - bytes);
        state.free.push(block.capacity, FreeBlock { block, uses });
    }

    pub fn stats(&self) -> PoolStats {
        self.state.lock().stats
    }

    pub fn set_limit(&self, bytes: Option<usize>) {
        self.state.lock().stats.limit = bytes;
    }

    /// The user's buffers that are alive, largest first.
    pub fn live_buffers(&self) -> Vec<BufferInfo> {
        let state = self.state.lock();
        let live = state
            .entries
            .iter()
            .filter_map(|entry| entry.buffer.as_ref());
        let mut buffers =
            Vec::from_iter(live.filter(|buffer| !buffer.staging).map(Description::info));
        drop(state);
        buffers.sort_by_key(|buffer| std::cmp::Reverse(buffer.bytes));
        buffers
    }
}
