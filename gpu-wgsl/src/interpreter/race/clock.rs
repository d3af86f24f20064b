//! Which earlier accesses are ordered before the present one.

use crate::interpreter::code::Space;
use crate::interpreter::mask::Active;
use crate::limits::WORKGROUP_INVOCATIONS;

/// An access: its time, instruction and invocation. Zero is none.
#[derive(Clone, Copy)]
pub(super) struct Stamp(pub u64);

const LANE_BITS: u32 = WORKGROUP_INVOCATIONS.ilog2();
pub(in crate::interpreter) const SITE_BITS: u32 = 21;

impl Stamp {
    #[inline(always)]
    fn time(self) -> u64 {
        self.0 >> (LANE_BITS + SITE_BITS)
    }

    #[inline(always)]
    fn lane(self) -> usize {
        self.0 as usize & ((1 << LANE_BITS) - 1)
    }
}

/// An access, as a report names it.
#[derive(Clone, Copy)]
pub(in crate::interpreter) struct Access {
    pub site: usize,
    pub lane: usize,
    /// The first workgroup of its batch.
    pub batch: u64,
}

/// Ticks at every barrier, and whenever another batch gets a turn.
#[derive(Default)]
pub(super) struct Clock {
    now: u64,
    /// When each turn began, and whose it was.
    turns: Vec<(u64, u64)>,
}

/// When one batch started, and when it last passed each kind of barrier.
pub(super) struct Barriers {
    pub batch: u64,
    pub start: u64,
    pub workgroup: u64,
    pub storage: u64,
    subgroups: Vec<u64>,
    subgroup_shift: u32,
}

impl Barriers {
    pub fn new(lanes: usize, subgroup_size: u32) -> Self {
        Self {
            batch: 0,
            start: 0,
            workgroup: 0,
            storage: 0,
            subgroups: vec![0; lanes.div_ceil(subgroup_size as usize)],
            subgroup_shift: subgroup_size.ilog2(),
        }
    }

    pub fn pass_in_subgroups(&mut self, active: &Active, now: u64) {
        active.each(|lane| self.subgroups[lane >> self.subgroup_shift] = now);
    }
}

impl Clock {
    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn give_turn(&mut self, batch: u64) {
        if self.turns.last().is_none_or(|&(_, last)| last != batch) {
            let now = self.tick();
            self.turns.push((now, batch));
        }
    }

    fn batch_at(&self, time: u64) -> u64 {
        self.turns[self.turns.partition_point(|&(began, _)| began <= time) - 1].1
    }

    /// What the instruction at `site` needs to know. Its batch, which has the turn, has `barriers`.
    pub fn view<'a>(&'a self, barriers: &'a Barriers, site: usize, space: Space) -> Present<'a> {
        let (turn, barrier) = match space {
            // No other batch sees this memory, and its earlier users are as if behind a barrier.
            Space::Workgroup => (0, barriers.workgroup),
            Space::Argument(_) => (self.turns[self.turns.len() - 1].0, barriers.storage),
        };
        Present {
            clock: self,
            barriers,
            stamp: (self.now << SITE_BITS | site as u64) << LANE_BITS,
            turn,
            barrier,
        }
    }
}

pub(super) struct Present<'a> {
    clock: &'a Clock,
    barriers: &'a Barriers,
    stamp: u64,
    /// Since when all accesses have been this batch's.
    turn: u64,
    barrier: u64,
}

/// A store, with what is needed to tell later on which loads were ordered before it.
#[derive(Clone, Copy)]
pub(super) struct Store {
    pub access: Access,
    barrier: u64,
    subgroup_barrier: u64,
}

impl Present<'_> {
    #[inline(always)]
    pub fn stamp(&self, lane: usize) -> Stamp {
        Stamp(self.stamp | lane as u64)
    }

    pub fn access(&self, stamp: Stamp) -> Access {
        Access {
            site: (stamp.0 >> LANE_BITS) as usize & ((1 << SITE_BITS) - 1),
            lane: stamp.lane(),
            batch: self.clock.batch_at(stamp.time()),
        }
    }

    /// Whether this batch made the `earlier` access.
    #[inline(always)]
    pub fn owns(&self, earlier: Stamp) -> bool {
        let time = earlier.time();
        time >= self.turn
            || time >= self.barriers.start && self.clock.batch_at(time) == self.barriers.batch
    }

    /// Whether `earlier` is older than this batch.
    pub fn is_younger_than(&self, earlier: Stamp) -> bool {
        earlier.time() < self.barriers.start
    }

    #[inline(always)]
    pub fn follows(&self, earlier: Stamp, lane: usize) -> bool {
        earlier.0 == 0
            || self.owns(earlier)
                && (earlier.time() < self.barrier
                    || earlier.lane() == lane
                    || self.same_subgroup(earlier, lane)
                        && earlier.time() < self.subgroup_barrier(lane))
    }

    #[inline(always)]
    pub fn same_subgroup(&self, earlier: Stamp, lane: usize) -> bool {
        (earlier.lane() ^ lane) >> self.barriers.subgroup_shift == 0
    }

    #[inline(always)]
    fn subgroup_barrier(&self, lane: usize) -> u64 {
        self.barriers.subgroups[lane >> self.barriers.subgroup_shift]
    }

    pub fn store(&self, lane: usize) -> Store {
        Store {
            access: self.access(self.stamp(lane)),
            barrier: self.barrier,
            subgroup_barrier: self.subgroup_barrier(lane),
        }
    }

    /// Whether an access now is ordered before a store that is yet to come.
    pub fn precedes(&self, later: &Store, lane: usize) -> bool {
        let (
            now,
            Access {
                lane: other, batch, ..
            },
        ) = (self.stamp(lane), later.access);
        batch == self.barriers.batch
            && (now.time() < later.barrier
                || other == lane
                || self.same_subgroup(now, other) && now.time() < later.subgroup_barrier)
    }
}
