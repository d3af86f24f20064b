//! What a capture records.
//!
//! Each stream of a capture is a *branch*, and the first is the one that replays. Points and clocks
//! here have branches for lanes, and a branch's first point stands for all that its stream had
//! queued before the replay.

use std::sync::Arc;

use crate::backend::{self, Access, Origin, OwnedOp};
use crate::order::{Clock, Kept, LaneId, Point, Request, Seen, Use};
use crate::{Result, Stream};

/// The steps of a graph, in an order that keeps every conflict as it was called.
#[derive(Default)]
pub(crate) struct Script {
    pub steps: Vec<Step>,
    /// The streams of the branches after the first.
    pub sides: Vec<Stream>,
    /// The uses of memory that the host reaches through guards.
    pub guarded: Vec<Use>,
    pub kept: Vec<Kept>,
}

pub(crate) struct Step {
    pub branch: LaneId,
    pub action: Action,
}

pub(crate) enum Action {
    Run(Run),
    /// Records an event for later steps.
    Record(Origin),
    /// Waits for the event of the step with this index.
    Join(usize, Origin),
    /// Waits, at this point of the branch, for an event from outside the capture.
    Wait(Seen, Point, Origin),
}

/// Calls in a row on one branch, which no other branch has to come between.
pub(crate) struct Run {
    pub calls: Vec<Call>,
    /// All that the calls use.
    pub uses: Vec<Use>,
    /// Whether any of them is long.
    pub long: bool,
    /// What the program ordered before them, their own branch included.
    pub declared: Clock,
    pub native: Option<Arc<dyn backend::Graph>>,
}

pub(crate) struct Call {
    pub what: &'static str,
    pub origin: Origin,
    pub long: bool,
    pub uses: Vec<Use>,
    pub work: Work,
}

#[derive(Clone)]
pub(crate) enum Work {
    /// Valid for any stream of the branch's device, and covered by the call's uses.
    Ops(Vec<OwnedOp>),
    Gated(Arc<dyn Repeatable>),
}

/// A call that needs the host each time that it runs, such as a collective.
pub(crate) trait Repeatable: Send + Sync {
    /// The error that [`queue`](Self::queue) is already known to give.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Queues it once more. `request` has the uses that it was captured with.
    fn queue(self: Arc<Self>, stream: &Stream, request: &Request<'_>) -> Result<()>;
}

impl Script {
    pub fn runs(&self) -> impl Iterator<Item = (LaneId, &Run)> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::Run(run) => Some((step.branch, run)),
            _ => None,
        })
    }
}

impl Run {
    pub fn new(calls: Vec<Call>, declared: Clock) -> Self {
        Self {
            uses: merged(calls.iter().flat_map(|call| &call.uses)),
            long: calls.iter().any(|call| call.long),
            calls,
            declared,
            native: None,
        }
    }
}

/// As few uses as conflict with all that `uses` do and with nothing else, reads before writes.
pub(crate) fn merged<'a>(uses: impl IntoIterator<Item = &'a Use>) -> Vec<Use> {
    let key = |used: &Use| (used.access == Access::Write, used.block, used.range.start);
    let filled = uses.into_iter().filter(|used| !used.range.is_empty());
    let mut uses: Vec<_> = filled.cloned().collect();
    uses.sort_by_key(key);
    uses.dedup_by(|next, last| {
        let touches = (next.access, next.block) == (last.access, last.block)
            && next.range.start <= last.range.end;
        if touches {
            last.range.end = last.range.end.max(next.range.end);
        }
        touches
    });
    let writes = uses.split_off(uses.partition_point(|used| used.access == Access::Read));
    uses.retain(|read| {
        let after =
            writes.partition_point(|write| key(write) <= (true, read.block, read.range.start));
        !writes[..after]
            .last()
            .is_some_and(|write| write.block == read.block && write.range.end >= read.range.end)
    });
    uses.extend(writes);
    uses
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::memory::block::BlockId;

    /// The strongest access to each byte of two small blocks.
    fn strongest(uses: &[Use]) -> [[u8; 12]; 2] {
        let mut blocks = [[0; 12]; 2];
        for used in uses {
            for byte in &mut blocks[used.block.0][used.range.clone()] {
                *byte = (1 + used.access as u8).max(*byte);
            }
        }
        blocks
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn merging_keeps_each_bytes_strongest_access(
            uses in prop::collection::vec((0..2usize, 0..=12usize, 0..=12usize, any::<bool>()), 0..10),
        ) {
            let uses = Vec::from_iter(uses.into_iter().map(|(block, a, b, writes)| Use {
                block: BlockId(block),
                range: a.min(b)..a.max(b),
                access: if writes { Access::Write } else { Access::Read },
            }));
            let twice = merged(uses.iter().chain(&uses));
            prop_assert_eq!(strongest(&twice), strongest(&uses));
            prop_assert!(twice.len() <= uses.len());
            prop_assert!(twice.is_sorted_by_key(|used| used.access == Access::Write));
        }
    }
}
