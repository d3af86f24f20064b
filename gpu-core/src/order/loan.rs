//! Keeps the host's guards and the replays of graphs off each other's pinned memory.
//!
//! Any other call borrows the memory that it uses, so the compiler keeps guards away from it. A
//! graph does not. Guards of memory that a graph keeps are therefore on record here.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Engine, Seen, State, Use};
use crate::Result;
use crate::backend::{Access, Origin};
use crate::error::error;
use crate::memory::allocation::Allocation;
use crate::memory::block::BlockId;

#[derive(Default)]
pub(super) struct Loans {
    blocks: BTreeMap<BlockId, Lent>,
    made: u64,
}

#[derive(Default)]
struct Lent {
    /// How many graphs and captures keep the block.
    keepers: usize,
    entries: Vec<Entry>,
}

struct Entry {
    number: u64,
    used: Use,
    to: Borrower,
    location: &'static Location<'static>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Borrower {
    Guard,
    /// A replay, for as long as it is being queued.
    Replay,
}

/// A graph's hold on a block.
pub(crate) struct Kept {
    allocation: Allocation,
    guarded: bool,
}

impl Kept {
    /// A hold on memory that has no guards.
    pub fn unguarded(allocation: Allocation) -> Self {
        Self {
            allocation,
            guarded: false,
        }
    }

    pub(super) fn allocation(&self) -> &Allocation {
        &self.allocation
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.guarded {
            let (mut state, id) = (self.allocation.device.engine.lock(), self.allocation.id);
            let lent = state.loans.blocks.entry(id).or_default();
            lent.keepers -= 1;
            if lent.keepers == 0 {
                state.loans.blocks.remove(&id);
            }
        }
    }
}

/// The right to some bytes of pinned memory, until it is dropped.
pub(crate) struct Loan<'a>(Option<(&'a Engine, BlockId, u64)>);

impl Drop for Loan<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((engine, block, number)) = self.0
            && let Some(lent) = engine.lock().loans.blocks.get_mut(&block)
        {
            lent.entries.retain(|entry| entry.number != number);
        }
    }
}

/// What the host must do before it uses pinned memory.
pub(crate) struct Terms<'a> {
    /// The work to wait for.
    pub conflicts: SmallVec<[Seen; 2]>,
    /// `None` if it must ask again after that, as a replay may come in between.
    pub loan: Option<Loan<'a>>,
}

impl Engine {
    pub(super) fn keep(self: &Arc<Self>, state: &mut State, block: BlockId) -> Kept {
        let guarded = state.memory[block].has_guards();
        if guarded {
            state.loans.blocks.entry(block).or_default().keepers += 1;
        }
        Kept {
            allocation: Allocation::sharing(self, state, block),
            guarded,
        }
    }

    /// Asks for this use of pinned memory on behalf of a guard.
    pub fn lend_to_guard(self: &Arc<Self>, used: &Use, origin: Origin) -> Result<Terms<'_>> {
        let mut state = self.lock();
        state.check_outside(used, "guard", origin)?;
        let conflicts = state.host_conflicts(used);
        let loan = if !state.loans.blocks.contains_key(&used.block) {
            Some(Loan(None))
        } else if conflicts.is_empty() {
            Some(self.lend(&mut state, used, Borrower::Guard, origin)?)
        } else {
            None
        };
        self.pump(state);
        Ok(Terms { conflicts, loan })
    }

    pub fn lend_to_replay(&self, used: &Use, origin: Origin) -> Result<Loan<'_>> {
        self.lend(&mut self.lock(), used, Borrower::Replay, origin)
    }

    fn lend(
        &self,
        state: &mut State,
        used: &Use,
        to: Borrower,
        origin: Origin,
    ) -> Result<Loan<'_>> {
        state.loans.made += 1;
        let (number, location) = (state.loans.made, origin.location);
        let Some(lent) = state.loans.blocks.get_mut(&used.block) else {
            return Ok(Loan(None));
        };
        let conflicts = |other: &&Entry| {
            let (ours, theirs) = (&used.range, &other.used.range);
            other.to != to
                && ours.start.max(theirs.start) < ours.end.min(theirs.end)
                && [used.access, other.used.access].contains(&Access::Write)
        };
        if let Some(other) = lent.entries.iter().find(conflicts) {
            let (guard, replay) = match to {
                Borrower::Guard => (location, other.location),
                Borrower::Replay => (other.location, location),
            };
            return Err(error!(
                Capture,
                "the replay at {replay} conflicts with the guard of {} that is taken at {guard}\n\
                 help: drop the guard before the replay, and take it again afterwards",
                state.memory[used.block],
            ));
        }
        lent.entries.push(Entry {
            number,
            used: used.clone(),
            to,
            location,
        });
        Ok(Loan(Some((self, used.block, number))))
    }
}
