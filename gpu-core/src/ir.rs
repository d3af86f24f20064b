//! A graph as a capture records it and a replay reads it.
//!
//! Each stream of a capture is a *branch*, and the first branch goes on the stream that replays.
//! Timepoints and clocks here have branches in place of queues. A branch's first timepoint stands
//! for all that its stream had queued before the replay.

use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::access::{BufferAccess, Fences, Submission};
use crate::backend::{self, Origin, OwnedOp};
use crate::error::Result;
use crate::id::{QueueId, Timepoint, VectorClock};
use crate::pool::{Block, BlockRef};
use crate::sched::{QueueHandle, SyncPoint};
use crate::track::{self, ByteAccess};

#[derive(Default)]
pub(crate) struct GraphIr {
    /// In an order that keeps every conflict as it was called.
    pub nodes: Vec<Node>,
    /// The streams of the branches after the first.
    pub sides: Vec<Arc<QueueHandle>>,
    /// What a replay reserves while it is being queued.
    pub reserved: Accesses,
    pub blocks: Vec<KeptBlock>,
}

pub(crate) struct Node {
    pub branch: QueueId,
    pub kind: NodeKind,
}

pub(crate) enum NodeKind {
    Partition(Partition),
    /// Records an event for later nodes.
    Record(Origin),
    /// Waits for the event of the node with this index.
    Join(usize, Origin),
    /// Waits, at this timepoint of the branch, for an event from outside the capture.
    Wait(SyncPoint, Timepoint, Origin),
}

/// Calls in a row on one branch, which no other branch has to come between. They can therefore
/// become one native graph.
pub(crate) struct Partition {
    pub calls: Vec<Call>,
    /// Those of all the calls together.
    pub accesses: Accesses,
    pub fences: Fences,
    /// What the program ordered before the calls, their own branch included.
    pub declared: VectorClock,
    pub native: Option<Arc<dyn backend::Graph>>,
}

pub(crate) struct Call {
    /// How many calls the capture had recorded before it.
    pub number: usize,
    pub what: &'static str,
    pub origin: Origin,
    pub fences: Fences,
    pub accesses: Accesses,
    pub work: Work,
}

#[derive(Clone)]
pub(crate) enum Work {
    /// Valid for any stream of the branch's device, and covered by the call's accesses.
    Ops(Vec<OwnedOp>),
    Host(Arc<dyn HostCall>),
}

/// A call that needs the host each time that it runs, such as a collective.
pub(crate) trait HostCall: Send + Sync {
    /// The error that [`submit`](Self::submit) is already known to give.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Queues it once more. `submission` has the accesses that it was captured with.
    fn submit(self: Arc<Self>, submission: &Submission<'_>) -> Result<()>;
}

/// Accesses to blocks that the graph keeps.
#[derive(Clone, Default)]
pub(crate) struct Accesses(pub Vec<(Arc<Block>, ByteAccess)>);

impl Accesses {
    /// None of them repairs failed bytes, as a replay is checked before its first call has run.
    pub fn new(accesses: &[BufferAccess<'_>]) -> Self {
        let kept = |&BufferAccess { block, bytes }: &_| {
            (
                block.clone(),
                ByteAccess {
                    overwrites: false,
                    ..bytes
                },
            )
        };
        Self(accesses.iter().map(kept).collect())
    }

    pub fn merged<'a>(accesses: impl Iterator<Item = &'a (Arc<Block>, ByteAccess)>) -> Self {
        Self(track::merged(accesses.cloned(), |block| block.id))
    }

    pub fn borrow(&self) -> SmallVec<[BufferAccess<'_>; 8]> {
        self.0
            .iter()
            .map(|(block, bytes)| BufferAccess {
                block,
                bytes: *bytes,
            })
            .collect()
    }
}

/// A graph's hold on a block.
pub(crate) struct KeptBlock(BlockRef);

impl KeptBlock {
    pub fn new(block: BlockRef) -> Self {
        block.lock().graphs += 1;
        Self(block)
    }
}

impl Deref for KeptBlock {
    type Target = Arc<Block>;

    fn deref(&self) -> &Arc<Block> {
        &self.0
    }
}

impl Drop for KeptBlock {
    fn drop(&mut self) {
        self.0.lock().graphs -= 1;
    }
}

impl GraphIr {
    pub fn partitions(&self) -> impl Iterator<Item = (QueueId, &Partition)> {
        self.nodes.iter().filter_map(|node| match &node.kind {
            NodeKind::Partition(partition) => Some((node.branch, partition)),
            _ => None,
        })
    }

    pub fn partitions_mut(&mut self) -> impl Iterator<Item = (QueueId, &mut Partition)> {
        self.nodes
            .iter_mut()
            .filter_map(|node| match &mut node.kind {
                NodeKind::Partition(partition) => Some((node.branch, partition)),
                _ => None,
            })
    }

    /// Works out the accesses of each partition, and of the whole, from those of the calls.
    pub fn summarize(&mut self) {
        for (_, partition) in self.partitions_mut() {
            partition.accesses =
                Accesses::merged(partition.calls.iter().flat_map(|call| &call.accesses.0));
        }
        self.reserved = Accesses::merged(
            self.partitions()
                .flat_map(|(_, partition)| &partition.accesses.0),
        );
    }
}
