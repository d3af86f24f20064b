//! The state of the workgroups that are running.

use std::ops::Range;

use super::code::Code;
use super::mask::{Active, Mask};
use super::poison::Poison;
use super::race::BatchRaces;
use super::registers::Registers;

/// One workgroup, or several small ones that have nothing of their own but their ids. Those lie
/// side by side in the registers, so that an instruction still has many invocations to run for.
pub(super) struct Batch {
    /// The number of its first workgroup, counted with x fastest.
    pub first: u64,
    /// The id of each workgroup.
    pub groups: Vec<[u32; 3]>,
    /// The invocations of all of them.
    pub lanes: usize,
    pub registers: Registers,
    pub poison: Poison,
    /// The `workgroup` variables.
    pub memory: Vec<u8>,
    /// `None` if they are not looked for.
    pub races: Option<BatchRaces>,
    pub steps: u64,
    pub ready: Vec<Strand>,
    /// The strands that are at a barrier.
    pub waiting: Vec<Strand>,
}

/// Neighbouring invocations that are at one instruction. A batch starts as one strand, may be cut
/// into several at an atomic, and is one again after a barrier.
#[derive(Clone)]
pub(super) struct Strand {
    pub lanes: Range<usize>,
    /// The instruction to run next.
    pub next: usize,
    pub active: Active,
    /// Where the others wait for control flow to join.
    pub saved: Vec<Mask>,
}

impl Strand {
    pub fn new(code: &Code, lanes: usize) -> Self {
        Self {
            lanes: 0..lanes,
            next: 0,
            active: Active::new(Mask::first(lanes)),
            saved: vec![Mask::default(); code.masks],
        }
    }

    /// Takes off the invocations from `lane` on.
    pub fn cut(&mut self, lane: usize) -> Self {
        let below = Mask::first(lane);
        let mut mask = self.active.mask;
        let rest = Self {
            lanes: lane..self.lanes.end,
            next: self.next,
            active: Active::new(mask.keep(&below)),
            saved: self
                .saved
                .iter_mut()
                .map(|saved| saved.keep(&below))
                .collect(),
        };
        (self.lanes.end, self.active) = (lane, Active::new(mask));
        rest
    }
}

impl Batch {
    /// Cuts the ready strands into single subgroups, and says whether that changed any.
    pub fn separate_subgroups(&mut self, size: usize) -> bool {
        let (before, mut at) = (self.ready.len(), 0);
        while let Some(strand) = self.ready.get_mut(at) {
            let end = (strand.lanes.start + 1).next_multiple_of(size);
            if end < strand.lanes.end {
                let rest = strand.cut(end);
                self.ready.push(rest);
            }
            at += 1;
        }
        self.ready.len() > before
    }

    /// The invocations that wait at the same barrier as the first waiting strand.
    pub fn arrived(&self) -> Active {
        let mut arrived = Mask::default();
        for strand in self
            .waiting
            .iter()
            .filter(|it| it.next == self.waiting[0].next)
        {
            arrived.absorb(&mut strand.active.mask.clone());
        }
        Active::new(arrived)
    }
}
