//! Which earlier accesses are ordered before the present one.

use crate::interpreter::code::Space;
use crate::interpreter::mask::Active;
use crate::limits::WORKGROUP_INVOCATIONS;

/// An access: its time, instruction and invocation. Zero is none.
#[derive(Clone, Copy)]
pub(in crate::interpreter) struct Stamp(pub(super) u64);

const LANE_BITS: u32 = WORKGROUP_INVOCATIONS.ilog2();
pub(in crate::interpreter) const SITE_BITS: u32 = 21;

impl Stamp {
    fn time(self) -> u64 {
        self.0 >> (LANE_BITS + SITE_BITS)
    }

    pub fn site(self) -> usize {
        (self.0 >> LANE_BITS) as usize & ((1 << SITE_BITS) - 1)
    }

    pub fn lane(self) -> usize {
        self.0 as usize & ((1 << LANE_BITS) - 1)
    }
}

#[derive(Default)]
pub(super) struct Clock {
    now: u64,
    /// When each workgroup so far started.
    starts: Vec<u64>,
    workgroup_barrier: u64,
    storage_barrier: u64,
    subgroup_barriers: Vec<u64>,
    subgroup_shift: u32,
}

impl Clock {
    pub fn new(lanes: usize, subgroup_size: u32) -> Self {
        Self {
            subgroup_barriers: vec![0; lanes.div_ceil(subgroup_size as usize)],
            subgroup_shift: subgroup_size.ilog2(),
            ..Self::default()
        }
    }

    fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn start_workgroup(&mut self) {
        let start = self.tick();
        self.starts.push(start);
    }

    pub fn workgroup_barrier(&mut self) {
        self.workgroup_barrier = self.tick();
    }

    pub fn storage_barrier(&mut self) {
        self.storage_barrier = self.tick();
    }

    pub fn subgroup_barrier(&mut self, active: &Active) {
        let now = self.tick();
        active.each(|lane| self.subgroup_barriers[lane >> self.subgroup_shift] = now);
    }

    pub fn workgroup_of(&self, stamp: Stamp) -> u64 {
        self.starts.partition_point(|&start| start <= stamp.time()) as u64 - 1
    }

    /// What the instruction at `site` needs to know.
    pub fn view(&self, site: usize, space: Space) -> Present<'_> {
        let (since, barrier) = match space {
            // Each workgroup's memory is fresh, as if all earlier use of it were behind a barrier.
            Space::Workgroup => (0, self.workgroup_barrier),
            Space::Argument(_) => (*self.starts.last().unwrap_or(&0), self.storage_barrier),
        };
        Present {
            clock: self,
            stamp: (self.now << SITE_BITS | site as u64) << LANE_BITS,
            since,
            barrier,
        }
    }
}

pub(super) struct Present<'a> {
    clock: &'a Clock,
    stamp: u64,
    /// Nothing earlier than this can be ordered with the present.
    since: u64,
    barrier: u64,
}

impl Present<'_> {
    #[inline]
    pub fn stamp(&self, lane: usize) -> Stamp {
        Stamp(self.stamp | lane as u64)
    }

    #[inline]
    pub fn follows(&self, earlier: Stamp, lane: usize) -> bool {
        let time = earlier.time();
        earlier.0 == 0
            || time >= self.since
                && (time < self.barrier
                    || earlier.lane() == lane
                    || self.same_subgroup(earlier, lane)
                        && time < self.clock.subgroup_barriers[lane >> self.clock.subgroup_shift])
    }

    #[inline]
    pub fn same_subgroup(&self, earlier: Stamp, lane: usize) -> bool {
        (earlier.lane() ^ lane) >> self.clock.subgroup_shift == 0
    }
}
