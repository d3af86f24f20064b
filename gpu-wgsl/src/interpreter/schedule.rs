//! Decides which invocations run next.
//!
//! Only atomics let a kernel with no races see that order, so it changes only before them. As on a
//! GPU, a few workgroups are resident at a time, and they start in roughly rising order. When all
//! that run only poll, subgroups are let go on alone, and then more workgroups become resident.

use super::Hazard;
use super::batch::{Batch, Strand};
use super::code::Op;
use super::dice::Dice;
use super::launch::{Launch, Stall};
use super::machine::{Machine, Pause, Stop};
use super::report::Reporter;

/// Batches start in any order within runs of this many.
const WINDOW: u64 = 64;

/// The most resident batches, and the most bytes for their registers and workgroup memory.
const MOST_RESIDENT: usize = 1024;
const RESIDENT_BYTES: usize = 256 << 20;

/// The most strands that chance cuts a batch into. Each decodes every instruction again.
const MOST_STRANDS: usize = 4;

/// How often each strand may poll in vain before the kernel counts as stuck.
const PATIENCE: usize = 64;

pub(super) struct Schedule<'a, 'b, 'c> {
    launch: &'a mut Launch<'b, 'c>,
    /// The first batch that is in no window yet.
    unseen: u64,
    /// What is left of the window, last first.
    window: Vec<u64>,
    resident: Vec<Batch>,
    /// How many batches may be resident.
    room: usize,
    /// The polls at which to look whether the kernel is stuck.
    next_look: usize,
    /// Picks among the ready, so that each gets a turn even if the launch has no seed.
    dice: Dice,
}

impl<'a, 'b, 'c> Schedule<'a, 'b, 'c> {
    pub fn new(launch: &'a mut Launch<'b, 'c>) -> Self {
        let mut dice = Dice::new(launch.options.seed.unwrap_or(0), 1);
        let interleaves = launch.chance.is_some() && launch.code.has_atomics;
        Self {
            room: if interleaves {
                dice.pick(&[2, 4, 8])
            } else {
                1
            },
            launch,
            unseen: 0,
            window: Vec::new(),
            resident: Vec::new(),
            next_look: 0,
            dice,
        }
    }

    pub fn run(mut self) -> Result<(), Stop> {
        let mut ended = None;
        loop {
            while self.has_room()
                && let Some(number) = self.next_batch()
            {
                self.resident.push(self.launch.start(number, ended.take())?);
            }
            if self.resident.is_empty() {
                return Ok(());
            }
            let at = self.dice.below(self.resident.len());
            self.give_turn(at)?;
            if self.resident[at].ready.is_empty() {
                ended = Some(self.resident.swap_remove(at));
                self.launch.stall = Stall::default();
            }
            self.help_if_stuck();
        }
    }

    fn has_room(&self) -> bool {
        let Some(batch) = self.resident.first() else {
            return true;
        };
        // Looking for races takes six bytes for each one of workgroup memory.
        let bytes = batch.lanes * self.launch.code.bytes_per_lane() + 7 * batch.memory.len();
        self.resident.len() < self.room && self.resident.len() * bytes < RESIDENT_BYTES
    }

    fn next_batch(&mut self) -> Option<u64> {
        if self.window.is_empty() {
            let count = WINDOW.min(self.launch.batches() - self.unseen);
            let order = self.launch.order();
            order.each(0..count as usize, |at| {
                self.window.push(self.unseen + at as u64)
            });
            self.window.reverse();
            self.unseen += count;
        }
        self.window.pop()
    }

    /// Runs one strand of a batch. The batch has ended if none is ready afterwards.
    fn give_turn(&mut self, at: usize) -> Result<(), Stop> {
        let (launch, batch) = (&mut *self.launch, &mut self.resident[at]);
        let mut strand = batch.ready.swap_remove(self.dice.below(batch.ready.len()));
        if let (Some(races), Some(own)) = (&mut launch.races, &batch.races) {
            races.give_turn(own);
        }
        let steps = batch.steps;
        match Machine::new(launch, batch, &mut strand).run()? {
            Pause::End => {}
            Pause::Barrier => batch.waiting.push(strand),
            Pause::Atomic => {
                if launch.stall.polls > 0 {
                    launch.stall.steps += batch.steps - steps;
                }
                if launch.stall.steps > launch.options.step_budget {
                    let reporter = Reporter::new(launch, batch.first, strand.next - 1);
                    return Err(reporter.endless_wait(strand.active.span.start).into());
                }
                if batch.ready.len() + batch.waiting.len() + 1 < MOST_STRANDS {
                    batch.ready.extend(cut_by_chance(launch, &mut strand));
                }
                batch.ready.push(strand);
            }
        }
        if batch.ready.is_empty() && !batch.waiting.is_empty() {
            pass_barrier(launch, batch)?;
        }
        Ok(())
    }

    fn help_if_stuck(&mut self) {
        let polls = self.launch.stall.polls;
        if polls < PATIENCE {
            self.next_look = PATIENCE;
        }
        if polls < self.next_look {
            return;
        }
        let strands: usize = self.resident.iter().map(|batch| batch.ready.len()).sum();
        let patience = PATIENCE * (strands + 4);
        if polls >= patience {
            let size = self.launch.options.subgroup_size as usize;
            let batches = self.resident.iter_mut();
            if !batches.fold(false, |any, batch| batch.separate_subgroups(size) | any) {
                self.room = MOST_RESIDENT.min(2 * self.room);
            }
        }
        self.next_look = polls + patience;
    }
}

/// May cut `strand` between two subgroups. One subgroup stays in step, as it does on hardware.
fn cut_by_chance(launch: &mut Launch<'_, '_>, strand: &mut Strand) -> Option<Strand> {
    let dice = &mut launch.chance.as_mut()?.dice;
    let lane = strand.lanes.start + dice.below(strand.lanes.len());
    let first = lane - lane % launch.group_lanes % launch.options.subgroup_size as usize;
    (first > strand.lanes.start).then(|| strand.cut(first))
}

/// Lets the waiting strands go on, now that all others have ended.
fn pass_barrier(launch: &mut Launch<'_, '_>, batch: &mut Batch) -> Result<(), Stop> {
    let (arrived, site) = (batch.arrived(), batch.waiting[0].next - 1);
    if arrived.count < batch.lanes && launch.reports(Hazard::DivergentBarrier) {
        let reporter = Reporter::new(launch, batch.first, site);
        return Err(reporter.divergent_barrier(&arrived).into());
    }
    if let (Some(races), Some(own), Op::Barrier(barrier)) =
        (&mut launch.races, &mut batch.races, launch.code.ops[site])
    {
        races.barrier(own, barrier, &arrived);
    }
    if arrived.count == batch.lanes {
        // All are active, so no strand has any saved.
        batch.waiting.truncate(1);
        (batch.waiting[0].lanes, batch.waiting[0].active) = (0..batch.lanes, arrived);
    }
    batch.ready.append(&mut batch.waiting);
    Ok(())
}
