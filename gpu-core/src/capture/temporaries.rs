//! Reuses the memory of buffers that are allocated and dropped inside one capture.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::alloc::FreeLists;
use crate::backend::{Origin, Owner};
use crate::error::Result;
use crate::id::{BlockId, CaptureId, Frontier, Timepoint};
use crate::ir::{GraphIr, KeptBlock, Work};
use crate::pool::{AllocRequest, Block, BlockRef, Purpose};

#[derive(Default)]
pub(super) struct Temporaries {
    /// The blocks that have lost a handle, which may have been their last.
    free: FreeLists<BlockId>,
    /// Those that are in `free`, or must never be.
    listed: BTreeSet<BlockId>,
    reused: BTreeMap<BlockId, Reused>,
}

#[derive(Default)]
struct Reused {
    /// The captured uses by its earlier buffers. They are waited for, but are never a race.
    pending_uses: Frontier,
    /// The calls with numbers below this one mean an earlier buffer.
    first_call: usize,
}

impl Temporaries {
    pub fn offer(&mut self, block: &Block) {
        if self.listed.insert(block.id) {
            self.free.push(block.capacity, block.id);
        }
    }

    /// Keeps a block from reuse, because a call that cannot be moved to another block refers to it.
    pub fn exclude(&mut self, block: &Block) {
        if !self.listed.insert(block.id) {
            self.free.remove(block.capacity, |&id| id == block.id);
        }
    }

    pub fn pending_uses(&self, block: &Block) -> impl Iterator<Item = Timepoint> {
        self.reused
            .get(&block.id)
            .into_iter()
            .flat_map(|reused| reused.pending_uses.iter())
    }

    /// A new hold on a block that only the capture holds, and all of whose uses are `ordered`.
    pub fn reuse(
        &mut self,
        (capture, kept): (CaptureId, &BTreeMap<BlockId, KeptBlock>),
        (device, class): (usize, usize),
        ordered: impl Fn(Timepoint) -> bool,
        calls: usize,
    ) -> Option<Arc<Block>> {
        let is_free = |block: &KeptBlock| {
            let (state, mut is_ordered) = (block.lock(), true);
            for (_, history) in &state.captured {
                let all = (&(0..block.capacity).into(), crate::backend::Access::Write);
                history.conflicts(all, None, &ordered, |_, _, _| is_ordered = false);
            }
            is_ordered
                && block.holders() == 1
                && block.device == device
                && state.allocated_in == Some(capture)
        };
        let id = self
            .free
            .take(class, |id| kept.get(id).is_some_and(is_free))?;
        self.listed.remove(&id);
        let reused = self.reused.entry(id).or_default();
        reused.first_call = calls;
        for (_, history) in &mut kept[&id].lock().captured {
            history.drain_into(&mut reused.pending_uses);
        }
        Some(kept[&id].add_holder())
    }

    /// Moves dead temporaries off each block whose last buffer outlives the capture. The program may
    /// keep values in that buffer between replays, and the temporaries would overwrite them.
    pub fn separate_survivors(&self, graph: &mut GraphIr, origin: Origin) -> Result<()> {
        let mut moves = BTreeMap::new();
        for block in graph.blocks.iter().filter(|block| block.holders() > 1) {
            if let Some(reused) = self.reused.get(&block.id) {
                let (pool, owner) = (
                    block.pool(),
                    Owner {
                        bytes: block.capacity,
                        element_size: 1,
                        location: origin.location,
                    },
                );
                let fresh = pool.allocate(&AllocRequest {
                    owner,
                    purpose: Purpose::Buffer,
                    queue: None,
                })?;
                moves.insert(
                    block.id,
                    (
                        reused.first_call,
                        KeptBlock::new(BlockRef::owning(&pool, fresh)),
                    ),
                );
            }
        }
        for call in graph
            .partitions_mut()
            .flat_map(|(_, partition)| &mut partition.calls)
        {
            for (block, _) in &mut call.accesses.0 {
                if let Some((_, fresh)) = moves
                    .get(&block.id)
                    .filter(|(first, _)| call.number < *first)
                    && let Work::Ops(ops) = &mut call.work
                {
                    ops.iter_mut()
                        .for_each(|op| op.replace_memory(&block.memory, &fresh.memory));
                    *block = Arc::clone(fresh);
                }
            }
        }
        graph
            .blocks
            .extend(moves.into_values().map(|(_, fresh)| fresh));
        Ok(())
    }
}
