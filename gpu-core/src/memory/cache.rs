//! Which blocks exist, and which of them a new buffer may take. Nothing here calls the backend.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut, RangeInclusive};
use std::sync::Arc;
use std::task::Waker;

use super::block::{Block, BlockId, BufferInfo};
use super::lease::{Lease, Returns};
use crate::backend::{Memory, Owner};
use crate::order::{LaneId, Point, State};

/// How many of a size's newest blocks, and of its oldest, an allocation looks at. The newest are
/// likeliest to be of the same stream, and the oldest to be complete.
const SEARCH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolId {
    pub device: usize,
    pub space: Space,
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

#[derive(Default)]
pub(super) struct Cache {
    /// Blocks that no buffer holds, by capacity, in the order freed.
    free: BTreeMap<usize, VecDeque<BlockId>>,
    pub stats: PoolStats,
    /// How many threads are giving blocks back to the driver, and how often one has finished.
    pub freeing: usize,
    pub frees: u64,
    /// Threads that wait for `freeing` to end.
    pub starved: Vec<Waker>,
}

/// The blocks and caches of all the devices of a backend.
pub(crate) struct Caches {
    blocks: Vec<Option<Block>>,
    vacant: Vec<BlockId>,
    caches: Box<[[Cache; 2]]>,
    pub(super) returns: Returns,
}

/// A buffer that wants a block.
pub(super) struct Claim {
    pub pool: PoolId,
    pub capacity: usize,
    pub owner: Owner,
    pub staging: bool,
    /// The lane that allocates. With none, the host will touch the memory at once.
    pub lane: Option<LaneId>,
}

impl Claim {
    /// A block may be a quarter larger than asked for.
    #[inline]
    fn capacities(&self) -> RangeInclusive<usize> {
        self.capacity..=self.capacity.saturating_add(self.capacity / 4)
    }
}

/// The size of the block for `bytes`: one of eight steps in each doubling, and at most 2 MiB more.
#[inline]
pub(super) fn capacity_for(bytes: usize) -> usize {
    let step = (1usize << bytes.max(1).ilog2() >> 3).clamp(256, 2 << 20);
    (bytes.max(1) + step - 1) & !(step - 1)
}

impl Caches {
    pub fn new(devices: usize) -> Self {
        Self {
            blocks: Vec::new(),
            vacant: Vec::new(),
            caches: (0..devices).map(|_| Default::default()).collect(),
            returns: Returns::default(),
        }
    }

    #[inline]
    pub(super) fn cache(&mut self, pool: PoolId) -> &mut Cache {
        &mut self.caches[pool.device][pool.space as usize]
    }

    #[inline]
    fn free(&self, pool: PoolId) -> &BTreeMap<usize, VecDeque<BlockId>> {
        &self.caches[pool.device][pool.space as usize].free
    }

    pub fn device_bytes_in_use(&self, device: usize) -> usize {
        self.caches[device][Space::Device as usize].stats.in_use
    }

    /// Counts `capacity` as reserved, if the limit has room for it.
    pub(super) fn reserve(&mut self, pool: PoolId, capacity: usize) -> bool {
        let stats = &mut self.cache(pool).stats;
        let reserved = stats
            .reserved
            .checked_add(capacity)
            .filter(|&sum| stats.limit.is_none_or(|limit| sum <= limit));
        stats.reserved = reserved.unwrap_or(stats.reserved);
        reserved.is_some()
    }

    fn add(&mut self, block: Block) -> BlockId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.blocks.push(None);
            BlockId(self.blocks.len() - 1)
        });
        self.blocks[id.0] = Some(block);
        id
    }

    fn remove(&mut self, id: BlockId) -> Option<Box<Block>> {
        self.vacant.push(id);
        self.blocks[id.0].take().map(Box::new)
    }

    /// Adds a block of reserved memory, held by `claim`.
    pub(super) fn insert(&mut self, claim: &Claim, memory: Arc<dyn Memory>) -> BlockId {
        let id = self.add(Block::new(memory, claim.pool, claim.capacity));
        self.cache(claim.pool).stats.misses += 1;
        self.assign(id, claim);
        id
    }

    /// Adds a block of foreign memory, with one holder.
    pub(super) fn borrow(
        &mut self,
        pool: PoolId,
        owner: &Owner,
        memory: Arc<dyn Memory>,
        lease: Lease,
    ) -> BlockId {
        let mut block = Block::new(memory, pool, owner.bytes);
        block.lease = Some(Box::new(lease));
        block.serve(owner, false);
        self.add(block)
    }

    #[inline]
    fn assign(&mut self, id: BlockId, claim: &Claim) {
        self[id].serve(&claim.owner, claim.staging);
        let stats = &mut self.cache(claim.pool).stats;
        stats.buffers += 1;
        stats.in_use += claim.owner.bytes;
        stats.peak_in_use = stats.peak_in_use.max(stats.in_use);
    }

    /// Lets go of one hold on a block. The last one puts it in the cache, or gets it if it is foreign.
    #[inline]
    pub(super) fn release(&mut self, id: BlockId, memory: Arc<dyn Memory>) -> Option<Box<Block>> {
        let block = &mut self[id];
        block.spare = Some(memory);
        block.holders -= 1;
        if block.holders > 0 {
            return None;
        }
        block.end_streak();
        block.history.last_uses(&mut block.inherited);
        if block.lease.is_some() {
            return self.remove(id);
        }
        let (pool, bytes, capacity) = (block.pool, block.bytes, block.capacity);
        let cache = self.cache(pool);
        cache.stats.buffers -= 1;
        cache.stats.in_use -= bytes;
        cache.stats.cached += capacity;
        cache.free.entry(capacity).or_default().push_back(id);
        None
    }

    pub fn live_buffers(&self, device: usize) -> Vec<BufferInfo> {
        let live = self
            .blocks
            .iter()
            .flatten()
            .filter(|block| block.pool.device == device && block.holders > 0 && !block.staging);
        let mut buffers: Vec<_> = live.map(Block::info).collect();
        buffers.sort_by_key(|buffer| std::cmp::Reverse(buffer.bytes));
        buffers
    }
}

impl State {
    /// Whether a buffer that `lane` allocates can take this cached block.
    ///
    /// Uses that are still held do not qualify even on `lane` itself: the buffer's first user may be
    /// another stream, which must not come to wait for whatever holds them.
    #[inline]
    fn can_take(&self, id: BlockId, lane: Option<LaneId>) -> bool {
        self.memory[id].inherited.iter().all(|&point| {
            self.is_complete(point)
                || lane.is_some_and(|lane| self.is_issued(point) && self.precedes(point, lane))
        })
    }

    /// Gives `claim` a cached block, if one is known to be free for it.
    #[inline]
    pub(super) fn reuse(&mut self, claim: &Claim) -> Option<(BlockId, Arc<dyn Memory>)> {
        let blocks = self.memory.cache(claim.pool).free.get_mut(&claim.capacity);
        let id = match blocks.and_then(VecDeque::pop_back) {
            Some(id) if self.can_take(id, claim.lane) => id,
            refused => self.take_older(claim, refused)?,
        };
        let capacity = self.memory[id].capacity;
        let cache = self.memory.cache(claim.pool);
        cache.stats.cached -= capacity;
        cache.stats.hits += 1;
        self.memory.assign(id, claim);

        if !self.memory[id].inherited.is_empty() {
            let mut inherited = std::mem::take(&mut self.memory[id].inherited);
            inherited.retain(|point| !self.is_complete(*point));
            self.memory[id].inherited = inherited;
        }
        let block = &mut self.memory[id];
        let memory = block.spare.take().unwrap_or_else(|| block.memory.clone());
        Some((id, memory))
    }

    /// Puts back the newest block, which `claim` cannot take, and takes out one that it can.
    fn take_older(&mut self, claim: &Claim, newest: Option<BlockId>) -> Option<BlockId> {
        if let Some(blocks) = self.memory.cache(claim.pool).free.get_mut(&claim.capacity) {
            blocks.extend(newest);
        }
        let (capacity, at) = self.search(claim)?;
        let free = &mut self.memory.cache(claim.pool).free;
        free.get_mut(&capacity)?.remove(at)
    }

    /// The capacity of a cached block that `claim` can take, and its place among those of that size.
    fn search(&self, claim: &Claim) -> Option<(usize, usize)> {
        self.memory
            .free(claim.pool)
            .range(claim.capacities())
            .find_map(|(&capacity, blocks)| {
                let newest = (0..blocks.len()).rev().take(SEARCH);
                let oldest = 0..blocks.len().saturating_sub(SEARCH).min(SEARCH);
                newest
                    .chain(oldest)
                    .find(|&at| self.can_take(blocks[at], claim.lane))
                    .map(|at| (capacity, at))
            })
    }

    /// The unfinished work that keeps `claim` from the oldest blocks of its size.
    pub(super) fn obstacles(&self, claim: &Claim) -> Vec<Point> {
        let sizes = self.memory.free(claim.pool).range(claim.capacities());
        self.unfinished_uses(sizes.flat_map(|(_, blocks)| blocks.iter().take(SEARCH)))
    }

    /// Sends the oldest blocks of the claim's size to the back, so that blocks which stay in use for
    /// long cannot hide the ones behind them.
    pub(super) fn pass_over(&mut self, claim: &Claim) {
        for (_, blocks) in self
            .memory
            .cache(claim.pool)
            .free
            .range_mut(claim.capacities())
        {
            if blocks.len() > 2 * SEARCH {
                blocks.rotate_left(SEARCH);
            }
        }
    }

    /// The unfinished work that uses any cached block of `pool`.
    pub(super) fn cached_uses(&self, pool: PoolId) -> Vec<Point> {
        self.unfinished_uses(self.memory.free(pool).values().flatten())
    }

    fn unfinished_uses<'a>(&self, blocks: impl Iterator<Item = &'a BlockId>) -> Vec<Point> {
        let uses = blocks.flat_map(|&id| self.memory[id].inherited.iter().copied());
        let mut uses: Vec<_> = uses.filter(|&point| !self.is_complete(point)).collect();
        uses.sort_by_key(|point| (point.lane, point.seq));
        uses
    }

    /// Frees the cached blocks that no work uses any more, and says how many bytes that was.
    pub(super) fn free_idle(&mut self, pool: PoolId) -> usize {
        let mut free = std::mem::take(&mut self.memory.cache(pool).free);
        let mut freed = 0;
        free.retain(|capacity, blocks| {
            blocks.retain(|&id| {
                let idle = self.can_take(id, None);
                if idle {
                    freed += capacity;
                    let block = self.memory.remove(id);
                    self.discard(block);
                }
                !idle
            });
            !blocks.is_empty()
        });
        let cache = self.memory.cache(pool);
        cache.free = free;
        cache.stats.cached -= freed;
        cache.stats.reserved -= freed;
        freed
    }
}

impl Index<BlockId> for Caches {
    type Output = Block;

    #[inline(always)]
    fn index(&self, id: BlockId) -> &Block {
        self.blocks[id.0]
            .as_ref()
            .expect("a block is freed only when no handle or cache has its id")
    }
}

impl IndexMut<BlockId> for Caches {
    #[inline(always)]
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        self.blocks[id.0]
            .as_mut()
            .expect("a block is freed only when no handle or cache has its id")
    }
}

#[cfg(test)]
mod tests {
    use super::capacity_for;

    #[test]
    fn a_block_wastes_at_most_an_eighth_and_at_most_two_mebibytes() {
        assert_eq!(
            [0, 1, 256, 257, 1 << 20, (1 << 20) + 1].map(capacity_for),
            [256, 256, 256, 512, 1 << 20, 9 << 17]
        );
        assert_eq!(capacity_for((1 << 30) + 1), (1 << 30) + (2 << 20));
        for bytes in (2048..1 << 26).step_by(99_991) {
            assert!(
                (bytes..=bytes + bytes / 8).contains(&capacity_for(bytes)),
                "{bytes}"
            );
        }
    }
}
