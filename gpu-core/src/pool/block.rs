//! A block of memory, and the state of the buffer that it serves.

use std::fmt;
use std::ops::{Deref, Range};
use std::panic::Location;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64 as PlainU64, AtomicUsize as PlainUsize};
use std::sync::{Arc, Weak};

use super::provisional::Provisional;
use super::{AllocRequest, MemoryPool, Purpose, Space};
use crate::backend::{Access, Memory, Region};
use crate::error::{Bytes, Result, error};
use crate::id::{BlockId, CaptureId, Frontier, QueueId, Timepoint};
use crate::sched::Runtime;
use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use crate::sync::{Mutex, MutexGuard, Rank, WaitList};
use crate::track::{ByteAccess, CachedAccess, Directory, History, RecordRef};

/// [`Block::sole_user`] when there is none.
const NOBODY: usize = usize::MAX;

/// An allocation of the backend, or a part of its heap. It serves one buffer at a time, and is cached
/// in between.
pub(crate) struct Block {
    pub id: BlockId,
    pub memory: Arc<dyn Memory>,
    pub capacity: usize,
    pub device: usize,
    pub space: Space,
    pool: Weak<MemoryPool>,
    /// Where it starts in the heap, if it was carved from that.
    pub(super) offset: Option<usize>,
    /// Its `memory`, if that is a stand-in.
    pub(super) provisional: Option<Arc<Provisional>>,
    /// Where the pool keeps its buffer's description.
    pub(super) seat: PlainUsize,
    /// The queue that made all uses of its earlier buffers and still has it in its cache, and the end of
    /// that queue when the last of those buffers was dropped.
    sole_user: PlainUsize,
    retired_at: PlainU64,
    /// How many handles and graphs keep it from the cache.
    holders: AtomicUsize,
    is_staging: AtomicBool,
    /// Whether `state` has been locked for this buffer.
    is_touched: AtomicBool,
    state: Mutex<BufferState>,
}

#[derive(Default)]
pub(crate) struct BufferState {
    /// Up to date except for the accesses in `cached`.
    pub history: History,
    /// The entries that queues have for it in their caches.
    pub cached: Directory,
    /// The last uses of the block by earlier buffers. They are waited for, but are never a race.
    pub pending_uses: Frontier,
    /// The cached accesses that this covers are by earlier buffers too.
    earlier: Option<Timepoint>,
    pub superseded: super::superseded::SupersededWrites,

    /// How many more writes get a fence right after them, because another stream is likely to wait.
    pub eager_fences: u8,
    /// Whether one stream has had to wait for another because of it.
    pub has_crossed: bool,

    /// The accesses that open captures have recorded.
    pub captured: Vec<(CaptureId, History)>,
    /// The capture during which a capturing stream allocated it.
    pub allocated_in: Option<CaptureId>,
    /// How many graphs and open captures keep it.
    pub graphs: usize,
    pub claims: Vec<Claim>,
    pub claim_waiters: WaitList,
}

/// Bytes that a guard or an unfinished call keeps others away from. See `access::Reservation`.
pub(crate) struct Claim {
    pub id: u64,
    pub by: Claimant,
    pub location: &'static Location<'static>,
    pub bytes: Vec<ByteAccess>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Claimant {
    /// A guard of pinned memory.
    Host,
    /// A call that the thread with this id is queuing in several parts, and its queue if it has but one.
    Call(usize, Option<QueueId>),
}

impl Block {
    pub(super) fn new(
        pool: &Arc<MemoryPool>,
        memory: Arc<dyn Memory>,
        capacity: usize,
        pending_uses: Frontier,
    ) -> Self {
        let state = BufferState {
            pending_uses,
            ..BufferState::default()
        };
        Self {
            id: BlockId(pool.runtime.next_id()),
            memory,
            capacity,
            device: pool.device,
            space: pool.space,
            pool: Arc::downgrade(pool),
            offset: None,
            provisional: None,
            seat: PlainUsize::new(0),
            sole_user: PlainUsize::new(NOBODY),
            retired_at: PlainU64::new(0),
            holders: AtomicUsize::new(1),
            is_staging: AtomicBool::new(false),
            is_touched: AtomicBool::new(false),
            state: Mutex::new(Rank::Buffer, state),
        }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, BufferState> {
        let mut state = self.state.lock();
        if !self.is_touched.load(Ordering::Relaxed) {
            self.is_touched.store(true, Ordering::Relaxed);
            let seq = self.retired_at.load(Ordering::Relaxed);
            state.earlier = self.sole_user().map(|queue| Timepoint { queue, seq });
        }
        state
    }

    #[inline]
    fn sole_user(&self) -> Option<QueueId> {
        let queue = self.sole_user.load(Ordering::Relaxed);
        (queue != NOBODY).then_some(QueueId(queue))
    }

    #[inline]
    pub(super) fn is_carved(&self) -> bool {
        self.offset.is_some()
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.space == Space::Pinned
    }

    /// Whether the buffer is the library's own.
    #[inline]
    pub fn is_staging(&self) -> bool {
        self.is_staging.load(Ordering::Relaxed)
    }

    /// Whether the host reaches it through guards.
    #[inline]
    pub fn has_guards(&self) -> bool {
        self.is_pinned() && !self.is_staging()
    }

    pub fn holders(&self) -> usize {
        self.holders.load(Ordering::Acquire)
    }

    /// One more hold on a block that has one, for [`MemoryPool::release`] to end.
    pub fn add_holder(self: &Arc<Self>) -> Arc<Self> {
        self.holders.fetch_add(1, Ordering::Relaxed);
        self.clone()
    }

    /// Says whether that was the last holder.
    #[inline]
    pub(super) fn drop_holder(&self) -> bool {
        // Nobody else can add a holder to a block that has only this one.
        self.holders() == 1 || self.holders.fetch_sub(1, Ordering::AcqRel) == 1
    }

    #[inline]
    pub(super) fn assign(&self, seat: usize, staging: bool) {
        self.seat.store(seat, Ordering::Relaxed);
        self.holders.store(1, Ordering::Relaxed);
        self.is_staging.store(staging, Ordering::Relaxed);
    }

    /// Ends the buffer's history. Gives the block's pending uses, unless they are unchanged.
    #[inline]
    pub(super) fn retire(&self, runtime: &Runtime) -> Option<Frontier> {
        if !self.is_touched.load(Ordering::Relaxed) {
            // Any use was a hit in that queue's cache. Its end covers them, with no lock taken.
            let end = runtime.queue(self.sole_user()?).end();
            if runtime.is_submitted(end) {
                self.retired_at.store(end.seq, Ordering::Relaxed);
                return Some(Frontier::from_iter([end]));
            }
        }
        Some(self.retire_touched(runtime))
    }

    fn retire_touched(&self, runtime: &Runtime) -> Frontier {
        let state = &mut *self.lock();
        self.is_touched.store(false, Ordering::Relaxed);
        state.history.drain_into(&mut state.pending_uses);
        (state.has_crossed, state.allocated_in) = (false, None);
        state.superseded.clear();
        match *state.cached.entries() {
            // The stream that made all the uses follows them all. Its entry can therefore serve the next
            // buffer too, which spares a loop's temporaries the slow path.
            [cached] if !self.is_pinned() && state.pending_uses.is_all_on(cached.queue) => {
                self.sole_user.store(cached.queue.0, Ordering::Relaxed);
                self.retired_at.store(0, Ordering::Relaxed);
                let queue = runtime.queue(cached.queue);
                if let Some(seq) = queue.lock().cache.take_last(self.id, &cached) {
                    state.pending_uses.insert(queue.at(seq));
                }
            }
            _ => {
                self.sole_user.store(NOBODY, Ordering::Relaxed);
                state.write_back_all(runtime, self.id);
                state.history.drain_into(&mut state.pending_uses);
            }
        }
        state.pending_uses.clone()
    }

    /// Takes a retired block out of the queues' caches, before its memory goes elsewhere.
    pub(super) fn evict(&self, runtime: &Runtime) {
        if self.is_touched.load(Ordering::Relaxed) || self.sole_user().is_some() {
            self.lock().write_back_all(runtime, self.id);
            self.sole_user.store(NOBODY, Ordering::Relaxed);
        }
    }

    pub fn pool(&self) -> Arc<MemoryPool> {
        self.pool
            .upgrade()
            .expect("each holder of a block keeps its pool")
    }

    /// Lends `f` the description of the buffer, which the caller holds.
    pub fn describe<R>(&self, f: impl FnOnce(&mut Description) -> R) -> R {
        let pool = self.pool();
        let (mut shard, slot) = pool.seat_of(self);
        f(&mut shard.tenant(slot).description)
    }

    #[inline]
    pub fn region(&self, bytes: Range<usize>) -> Region<'_> {
        Region::new(&self.memory, bytes)
    }

    /// Where the host finds `bytes` of pinned memory, which it is about to use with `access`.
    pub fn host_pointer(&self, bytes: Range<usize>, access: Access) -> Result<NonNull<[u8]>> {
        let start = self.memory.host_pointer();
        let start =
            start.ok_or_else(|| error!(Other, "the backend gave pinned memory with no address"))?;
        assert!(bytes.start <= bytes.end && bytes.end <= self.capacity);
        self.memory.host_access(bytes.clone(), access)?;
        // SAFETY: the backend's allocation has at least `capacity` bytes.
        Ok(NonNull::slice_from_raw_parts(
            unsafe { start.add(bytes.start) },
            bytes.len(),
        ))
    }
}

/// Names the buffer as reports do. This takes the pool's lock.
impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Description { name, location, .. } = self.describe(|buffer| buffer.clone());
        let kind = if self.is_pinned() {
            "pinned buffer"
        } else {
            "buffer"
        };
        match name {
            Some(name) => write!(f, "{kind} {name:?}"),
            None => write!(
                f,
                "the {kind} allocated at {}:{}",
                location.file(),
                location.line()
            ),
        }
    }
}

impl BufferState {
    /// Brings the history up to date for an access, which `queue` will make if there is one.
    #[inline]
    pub fn write_back_for(
        &mut self,
        runtime: &Runtime,
        block: BlockId,
        queue: Option<QueueId>,
        bytes: &ByteAccess,
    ) {
        if self.cached.is_full() {
            self.write_back_all(runtime, block);
        }
        while let Some(cached) = self.cached.take_obstacle(queue, bytes) {
            self.write_back(runtime, block, cached);
        }
    }

    fn write_back_all(&mut self, runtime: &Runtime, block: BlockId) {
        for cached in self.cached.take_all() {
            self.write_back(runtime, block, cached);
        }
    }

    /// Evicts an entry from its queue's cache, and adds its accesses to the history.
    fn write_back(&mut self, runtime: &Runtime, block: BlockId, cached: CachedAccess) {
        let mut queue = runtime.queue(cached.queue).lock();
        let (calls, stream) = (queue.cache.evict(block, &cached), queue.name.clone());
        drop(queue);
        for (access, call) in calls.into_iter().flatten() {
            let point = runtime.queue(cached.queue).at(call.seq);
            if self.earlier.is_some_and(|earlier| earlier.covers(point)) {
                self.pending_uses.insert(point);
                continue;
            }
            let record = RecordRef {
                call,
                queue: cached.queue,
                stream: &stream,
                declared: None,
                checked: true,
            };
            self.record(
                runtime,
                &ByteAccess::new(cached.bytes.extent, access),
                &record,
            );
        }
    }

    /// Adds an access to the history. Says whether its queue keeps repeating it.
    #[inline]
    pub fn record(
        &mut self,
        runtime: &Runtime,
        bytes: &ByteAccess,
        record: &RecordRef<'_>,
    ) -> bool {
        let is_settled = |point: Timepoint, access| {
            runtime.open_captures.load(Ordering::Acquire) == 0
                && match runtime.has_failed(point) {
                    true => access == Access::Read && runtime.is_complete(point),
                    false => runtime.is_observed(point),
                }
        };
        self.history
            .add(&bytes.extent, bytes.access, record, &is_settled)
    }
}

/// A hold on a block, for the layers below the public handles.
pub(crate) struct BlockRef {
    block: Arc<Block>,
    pool: Arc<MemoryPool>,
}

impl BlockRef {
    /// One more hold on a block that has one.
    pub fn new(block: &Arc<Block>) -> Self {
        Self {
            block: block.add_holder(),
            pool: block.pool(),
        }
    }

    /// Takes over a hold that [`MemoryPool::allocate`] has given.
    pub fn owning(pool: &Arc<MemoryPool>, block: Arc<Block>) -> Self {
        Self {
            block,
            pool: pool.clone(),
        }
    }
}

impl Deref for BlockRef {
    type Target = Arc<Block>;

    fn deref(&self) -> &Arc<Block> {
        &self.block
    }
}

impl Drop for BlockRef {
    fn drop(&mut self) {
        self.pool.release(self.block.clone());
    }
}

/// What reports say of a buffer.
#[derive(Clone)]
pub(crate) struct Description {
    pub name: Option<Arc<str>>,
    pub bytes: usize,
    /// What `bytes` may grow to, if it may grow.
    pub max_bytes: Option<usize>,
    pub element_size: usize,
    pub location: &'static Location<'static>,
    space: Space,
    pub(super) staging: bool,
}

impl Description {
    #[inline]
    pub(super) fn new(space: Space, request: &AllocRequest<'_>) -> Self {
        let AllocRequest { owner, purpose, .. } = *request;
        let staging = purpose == Purpose::Staging;
        Self {
            name: None,
            bytes: owner.bytes,
            max_bytes: None,
            element_size: owner.element_size,
            location: owner.location,
            space,
            staging,
        }
    }

    pub(super) fn info(&self) -> BufferInfo {
        BufferInfo {
            name: self.name.as_deref().map(str::to_owned),
            bytes: self.bytes,
            pinned: self.space == Space::Pinned,
            location: self.location,
        }
    }
}

/// A buffer that is alive. See [`Device::live_buffers`](crate::Device::live_buffers).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferInfo {
    /// The name that it was given, if any.
    pub name: Option<String>,
    /// Its size.
    pub bytes: usize,
    /// Whether it is pinned host memory.
    pub pinned: bool,
    /// The call that allocated it.
    pub location: &'static Location<'static>,
}

impl fmt::Display for BufferInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Bytes(self.bytes as u64))?;
        if self.pinned {
            f.write_str(" pinned")?;
        }
        if let Some(name) = &self.name {
            write!(f, " {name:?}")?;
        }
        write!(
            f,
            " allocated at {}:{}",
            self.location.file(),
            self.location.line()
        )
    }
}
