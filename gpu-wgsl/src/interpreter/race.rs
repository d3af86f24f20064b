//! Finds data races between invocations.
//!
//! WGSL's atomics are relaxed, so only two things order accesses: being in one invocation, and a
//! barrier of the right address space in one workgroup. Time ticks at every barrier and workgroup,
//! so whether an earlier access is ordered before the present one takes two comparisons, and the
//! answer does not depend on the order in which the interpreter happened to run them.

use crate::limits::WORKGROUP_INVOCATIONS;

/// An access: its time, instruction and invocation. Zero is none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp(u64);

const LANE_BITS: u32 = WORKGROUP_INVOCATIONS.ilog2();
pub(super) const SITE_BITS: u32 = 21;

impl Stamp {
    pub fn time(self) -> u64 {
        self.0 >> (LANE_BITS + SITE_BITS)
    }

    pub fn site(self) -> usize {
        (self.0 >> LANE_BITS) as usize & ((1 << SITE_BITS) - 1)
    }

    pub fn lane(self) -> usize {
        self.0 as usize & ((1 << LANE_BITS) - 1)
    }
}

pub(super) struct Conflict {
    pub earlier: Stamp,
    pub earlier_wrote: bool,
}

#[derive(Default)]
pub(super) struct Clock {
    now: u64,
    /// When each workgroup so far started.
    starts: Vec<u64>,
    pub workgroup_barrier: u64,
    pub storage_barrier: u64,
    subgroup_barriers: Vec<u64>,
    subgroup_shift: u32,
}

impl Clock {
    pub fn new(lanes: usize, subgroup_size: u32) -> Self {
        let subgroup_barriers = vec![0; lanes.div_ceil(subgroup_size as usize)];
        Self {
            subgroup_barriers,
            subgroup_shift: subgroup_size.ilog2(),
            ..Self::default()
        }
    }

    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn start_workgroup(&mut self) {
        // Workgroup memory is fresh, as if all earlier use of it were behind a barrier.
        self.workgroup_barrier = self.tick();
        self.starts.push(self.now);
    }

    pub fn subgroup_barrier(&mut self, lane: usize) {
        self.subgroup_barriers[lane >> self.subgroup_shift] = self.now;
    }

    /// The number, in the order of running, of the workgroup that made an access.
    pub fn workgroup_of(&self, stamp: Stamp) -> u64 {
        self.starts.partition_point(|&start| start <= stamp.time()) as u64 - 1
    }

    /// What the instruction at `site` needs to know, for workgroup or for storage memory.
    pub fn view(&self, site: usize, workgroup_memory: bool) -> Present<'_> {
        let start = self.starts.last().copied().unwrap_or(0);
        let (since, barrier) = if workgroup_memory {
            (0, self.workgroup_barrier)
        } else {
            (start, self.storage_barrier)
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
    fn follows(&self, earlier: u64, lane: usize) -> bool {
        let earlier = Stamp(earlier);
        let time = earlier.time();
        earlier.0 == 0
            || time >= self.since
                && (time < self.barrier
                    || earlier.lane() == lane
                    || self.same_subgroup(earlier.0, lane)
                        && time < self.clock.subgroup_barriers[lane >> self.clock.subgroup_shift])
    }

    #[inline]
    fn same_subgroup(&self, earlier: u64, lane: usize) -> bool {
        (Stamp(earlier).lane() ^ lane) >> self.clock.subgroup_shift == 0
    }
}

/// For each scalar of some memory, its last write and two reads that nothing has superseded.
///
/// Two are enough: a later write by one invocation is unordered with at least one of them.
pub(super) struct History {
    /// Plain integers, so that the allocator gives untouched pages for nothing.
    cells: Vec<[u64; 3]>,
    shift: u32,
}

impl History {
    /// No two scalars start within the same `granule` bytes.
    pub fn new(bytes: usize, granule: usize) -> Self {
        Self {
            cells: vec![[0; 3]; bytes.div_ceil(granule)],
            shift: granule.ilog2(),
        }
    }

    #[inline]
    pub fn read(
        &mut self,
        offset: usize,
        lane: usize,
        present: &Present<'_>,
    ) -> Result<(), Conflict> {
        let [write, first, second] = &mut self.cells[offset >> self.shift];
        if !present.follows(*write, lane) {
            return Err(Conflict {
                earlier: Stamp(*write),
                earlier_wrote: true,
            });
        }
        let stamp = present.stamp | lane as u64;
        if present.follows(*first, lane) {
            *first = stamp;
        } else if !present.same_subgroup(*first, lane) || present.follows(*second, lane) {
            // Readers in two subgroups are the better witnesses: no subgroup barrier covers both.
            *second = stamp;
        }
        Ok(())
    }

    #[inline]
    pub fn write(
        &mut self,
        offset: usize,
        lane: usize,
        present: &Present<'_>,
    ) -> Result<(), Conflict> {
        let cell = &mut self.cells[offset >> self.shift];
        if let Some(index) = cell
            .iter()
            .position(|&earlier| !present.follows(earlier, lane))
        {
            return Err(Conflict {
                earlier: Stamp(cell[index]),
                earlier_wrote: index == 0,
            });
        }
        *cell = [present.stamp | lane as u64, 0, 0];
        Ok(())
    }
}
