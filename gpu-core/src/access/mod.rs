//! The buffers that a call touches: locking them, and finding what the call must wait for.

mod hazard;
mod host;
mod reservation;

use std::sync::Arc;

pub(crate) use hazard::{Dependencies, Hazard, Order};
pub(crate) use host::{HostAccessLock, lock_for_host, lock_for_host_async};
pub(crate) use reservation::Reservation;
use smallvec::SmallVec;

use crate::backend::Origin;
use crate::id::{QueueId, Timepoint, VectorClock};
use crate::pool::{Block, BufferState};
use crate::sched::{QueueHandle, Runtime, Waits};
use crate::sync::MutexGuard;
use crate::track::{ByteAccess, Record};

/// How many cache entries a buffer may have in all. At that number all are evicted, which also
/// clears out those of dropped streams.
const MOST_CACHED: usize = 64;

/// How many of a buffer's next writes get a fence of their own, once that is seen to pay.
pub(crate) const EAGER_FENCES: u8 = 8;

/// Bytes of one buffer that a call touches. The call keeps the buffer alive.
#[derive(Clone, Copy)]
pub(crate) struct BufferAccess<'a> {
    pub block: &'a Arc<Block>,
    pub bytes: ByteAccess,
}

/// A call that wants to be a queue's next command.
#[derive(Clone, Copy)]
pub(crate) struct Submission<'a> {
    pub queue: &'a Arc<QueueHandle>,
    pub accesses: &'a [BufferAccess<'a>],
    /// The kind of call, for reports.
    pub what: &'static str,
    pub origin: &'a Origin,
    /// The stream's own policy, unless races have been looked for already.
    pub waits: Waits,
    pub fences: Fences,
}

/// The fences that a command gets whether or not anyone waits for them yet.
///
/// A fence that is made on demand covers all the work queued by then, and its waiter waits for that
/// too. These keep slow commands out of the waits for their neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fences {
    None,
    /// After the earlier work. For a gate.
    Before,
    /// After all earlier commands, waits included. For a gate whose host job waits for them.
    JustBefore,
    /// After the earlier work, and after the command. For work that runs long.
    Around,
}

impl<'a> Submission<'a> {
    #[inline(always)]
    pub fn new(
        queue: &'a Arc<QueueHandle>,
        what: &'static str,
        origin: &'a Origin,
        accesses: &'a [BufferAccess<'a>],
    ) -> Self {
        Self {
            queue,
            accesses,
            what,
            origin,
            waits: queue.waits,
            fences: Fences::None,
        }
    }

    pub fn with_fences(self, fences: Fences) -> Self {
        Self { fences, ..self }
    }

    /// The record of its accesses, if it becomes the command at `point`.
    #[inline]
    pub fn record(&self, point: Timepoint) -> Record {
        Record {
            point,
            what: self.what,
            location: self.origin.location,
            stream: self.queue.shared_name().clone(),
            declared: VectorClock::default(),
            checked: self.waits == self.queue.waits,
        }
    }
}

/// The buffers of some accesses, locked, with histories that are up to date for those accesses.
pub(crate) struct LockedBuffers<'a>(SmallVec<[(&'a Block, MutexGuard<'a, BufferState>); 4]>);

impl<'a> LockedBuffers<'a> {
    /// `queue` is the one that will make the accesses, if any. Its own cache entries are written back
    /// even for a read, so that the history gets its reads in order.
    #[inline]
    pub fn lock(runtime: &Runtime, accesses: &[BufferAccess<'a>], queue: Option<QueueId>) -> Self {
        let mut blocks =
            SmallVec::<[&Block; 8]>::from_iter(accesses.iter().map(|access| &**access.block));
        if blocks.len() > 1 {
            blocks.sort_unstable_by_key(|block| block.id);
            blocks.dedup_by_key(|block| block.id);
        }
        let mut locked = Self(SmallVec::new());
        blocks
            .iter()
            .for_each(|&block| locked.0.push((block, block.lock())));
        for BufferAccess { block, bytes } in accesses {
            let state = locked.state_mut(block);
            let is_full = state.cached.len() >= MOST_CACHED;
            state.write_back(runtime, block.id, |cached| {
                is_full
                    || cached.bytes.conflicts_with(bytes)
                    || (Some(cached.queue) == queue && cached.bytes.extent.overlaps(&bytes.extent))
            });
        }
        locked
    }

    #[inline]
    fn index(&self, block: &Block) -> usize {
        self.0.partition_point(|(locked, _)| locked.id < block.id)
    }

    /// The state of a block that is among the locked ones.
    #[inline]
    pub fn state(&self, block: &Block) -> &BufferState {
        &self.0[self.index(block)].1
    }

    #[inline]
    pub fn state_mut(&mut self, block: &Block) -> &mut BufferState {
        let at = self.index(block);
        &mut self.0[at].1
    }
}
