//! A queue's cache of the accesses that it keeps repeating.
//!
//! Once a queue is ordered after all that conflicts with an access, it stays so until some other call
//! touches those bytes. Until then the queue notes each repeat in its own cache, and never locks the
//! buffer. The buffer's `Directory` lists such entries. A call that conflicts with an entry
//! evicts it and writes it back to the history, as a CPU does with another core's cache line.

use super::{ByteAccess, CachedAccess, Call, Extent};
use crate::backend::Access;
use crate::id::BlockId;

/// The cache doubles to resolve a collision until it has this many slots for each entry.
const MOST_SLOTS_PER_ENTRY: usize = 32;

/// A direct-mapped table, whose size is zero or a power of two.
#[derive(Default)]
pub(crate) struct LastUserCache {
    slots: Vec<Option<Box<Entry>>>,
    len: usize,
    evictions: u64,
}

struct Entry {
    block: BlockId,
    extent: Extent,
    may_write: bool,
    /// The last read and the last write since the entry was made.
    last: [Option<Call>; 2],
}

impl LastUserCache {
    /// Blocks have rising ids, so whole buffers rarely collide.
    #[inline(always)]
    fn slot(&self, block: BlockId, extent: &Extent) -> usize {
        let spread = (extent.start as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        (block.0 ^ spread) as usize & self.slots.len().wrapping_sub(1)
    }

    /// How many entries have ever been evicted. While this stays the same, a hit stays a hit.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the queue may make this access with no look at the buffer.
    #[inline(always)]
    pub fn hits(&self, block: BlockId, bytes: &ByteAccess) -> bool {
        matches!(self.slots.get(self.slot(block, &bytes.extent)), Some(Some(entry))
            if entry.block == block && entry.extent == bytes.extent && entry.may_write >= bytes.writes())
    }

    /// Notes an access that [`hits`](Self::hits).
    #[inline(always)]
    pub fn note(&mut self, block: BlockId, bytes: &ByteAccess, call: Call) {
        let slot = self.slot(block, &bytes.extent);
        if let Some(Some(entry)) = self.slots.get_mut(slot) {
            entry.last[usize::from(bytes.writes())] = Some(call);
        }
    }

    /// Adds an entry, and says whether there was room for it.
    pub fn insert(&mut self, block: BlockId, bytes: &ByteAccess) -> bool {
        while !matches!(self.slots.get(self.slot(block, &bytes.extent)), Some(None)) {
            if self.slots.len() > MOST_SLOTS_PER_ENTRY * self.len {
                return false;
            }
            let doubled = (0..8.max(2 * self.slots.len())).map(|_| None).collect();
            for entry in std::mem::replace(&mut self.slots, doubled)
                .into_iter()
                .flatten()
            {
                let slot = self.slot(entry.block, &entry.extent);
                self.slots[slot] = Some(entry);
            }
        }
        let (slot, extent) = (self.slot(block, &bytes.extent), bytes.extent);
        self.slots[slot] = Some(Box::new(Entry {
            block,
            extent,
            may_write: bytes.writes(),
            last: [None; 2],
        }));
        self.len += 1;
        true
    }

    /// Clears the notes of the entry that `cached` stands for, and gives the number of the last.
    pub fn take_last(&mut self, block: BlockId, cached: &CachedAccess) -> Option<u64> {
        let slot = self.slot(block, &cached.bytes.extent);
        let [read, write] = std::mem::take(&mut self.slots[slot].as_mut()?.last);
        read.map(|call| call.seq).max(write.map(|call| call.seq))
    }

    /// Removes the entry that `cached` stands for, and gives what the history lacks, oldest first.
    pub fn evict(&mut self, block: BlockId, cached: &CachedAccess) -> [Option<(Access, Call)>; 2] {
        let slot = self.slot(block, &cached.bytes.extent);
        let [read, write] = self.slots[slot]
            .take()
            .map_or([None; 2], |entry| entry.last);
        (self.len, self.evictions) = (self.len - 1, self.evictions + 1);
        let read = read.filter(|read| write.is_none_or(|write| write.seq < read.seq));
        [
            write.map(|call| (Access::Write, call)),
            read.map(|call| (Access::Read, call)),
        ]
    }
}
