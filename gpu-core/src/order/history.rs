//! The last accesses to each byte of one allocation.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;

use smallvec::SmallVec;

use super::clock::{Clock, LaneId, Point, keep_latest};
use crate::backend::Access;

/// One access.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub point: Point,
    /// What made it, such as "copy".
    pub what: &'static str,
    pub location: &'static Location<'static>,
    /// What the program had ordered before it. Kept for pinned memory alone, where a guard that
    /// waits for the access observes all that too.
    pub declared: Clock,
}

/// Bytes with the same history: the last write, and each lane's last read since.
#[derive(Clone, Debug, Default)]
struct Run {
    write: Option<Record>,
    reads: SmallVec<[Record; 1]>,
}

impl Run {
    #[inline]
    fn conflicts(&self, access: Access, mut visit: impl FnMut(&Record, Access)) {
        if let Some(write) = &self.write {
            visit(write, Access::Write);
        }
        if access == Access::Write {
            self.reads.iter().for_each(|read| visit(read, Access::Read));
        }
    }

    #[inline(always)]
    fn add(&mut self, access: Access, record: Record) {
        if access == Access::Write {
            self.reads.clear();
            self.write = Some(record);
        } else if let Some(read) = self
            .reads
            .iter_mut()
            .find(|read| read.point.lane == record.point.lane)
        {
            *read = record;
        } else {
            self.reads.push(record);
        }
    }
}

/// Accesses to bytes that do not overlap, by start, each with its end.
#[derive(Debug, Default)]
struct Parts(BTreeMap<usize, (usize, Record)>);

impl Parts {
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = (&Record, Range<usize>)> {
        let parts = self.0.range(..range.end).rev();
        parts
            .take_while(|(_, (end, _))| *end > range.start)
            .map(|(&start, (end, record))| (record, start.max(range.start)..range.end.min(*end)))
    }

    fn clear(&mut self, range: &Range<usize>) {
        while let Some((&start, (end, record))) = self.0.range_mut(..range.end).next_back()
            && *end > range.start
        {
            let tail = (*end > range.end).then(|| (*end, record.clone()));
            if start < range.start {
                *end = range.start;
            } else {
                self.0.remove(&start);
            }
            self.0.extend(tail.map(|tail| (range.end, tail)));
        }
    }

    fn set(&mut self, range: &Range<usize>, record: Record) {
        match self.0.get_mut(&range.start) {
            Some((end, old)) if *end == range.end => *old = record,
            _ => {
                self.clear(range);
                self.0.insert(range.start, (range.end, record));
            }
        }
    }
}

/// Most buffers are only ever used whole, and never build the maps.
///
/// Reads are kept apart from writes, so that a read of many small writes replaces one entry and
/// does not have to be added to each.
#[derive(Debug, Default)]
pub(crate) struct History {
    bytes: usize,
    /// The history of all bytes, unless it is `in_parts`.
    whole: Run,
    in_parts: bool,
    /// The last write of each byte.
    writes: Parts,
    /// Each lane's last read of each byte, if no write has come since.
    reads: Vec<(LaneId, Parts)>,
    /// For each lane in `writes`, a point at or after its last one there.
    last_writes: SmallVec<[Point; 2]>,
    /// How many parts the last compaction kept.
    kept: usize,
}

impl History {
    /// Forgets everything, to serve a buffer of `bytes` bytes.
    #[inline]
    pub fn reset(&mut self, bytes: usize) {
        if self.in_parts {
            *self = Self::default();
        }
        self.bytes = bytes;
        self.whole.write = None;
        self.whole.reads.clear();
    }

    /// Whether all bytes share one history, in which all that `access` conflicts with is `ordered`.
    pub fn is_whole_and(&self, access: Access, ordered: impl Fn(Point) -> bool) -> bool {
        let mut all = !self.in_parts;
        self.whole
            .conflicts(access, |record, _| all &= ordered(record.point));
        all
    }

    /// A quick proof that every write is `ordered`, for a history with too many to look at each. What
    /// holds for a point must hold for the earlier ones of its lane.
    #[inline]
    pub fn has_only_writes(&self, ordered: impl Fn(Point) -> bool) -> bool {
        self.in_parts && self.last_writes.iter().copied().all(ordered)
    }

    /// Visits each earlier access that an `access` of `range` conflicts with, and the bytes in common.
    #[inline]
    pub fn conflicts(
        &self,
        range: &Range<usize>,
        access: Access,
        mut visit: impl FnMut(&Record, Access, Range<usize>),
    ) {
        if range.is_empty() {
            return;
        }
        if !self.in_parts {
            return self
                .whole
                .conflicts(access, |record, how| visit(record, how, range.clone()));
        }
        for (record, common) in self.writes.overlapping(range) {
            visit(record, Access::Write, common);
        }
        if access == Access::Write {
            for (record, common) in self
                .reads
                .iter()
                .flat_map(|(_, reads)| reads.overlapping(range))
            {
                visit(record, Access::Read, common);
            }
        }
    }

    /// Adds each lane's last access to `latest`.
    #[inline]
    pub fn last_uses(&self, latest: &mut SmallVec<[Point; 2]>) {
        self.conflicts(&(0..self.bytes), Access::Write, |record, _, _| {
            keep_latest(latest, record.point)
        });
    }

    /// Adds an access. A write takes the place of all earlier accesses to its bytes.
    #[inline]
    pub fn add(&mut self, range: &Range<usize>, access: Access, record: Record) {
        if range.len() == self.bytes && !self.in_parts {
            self.whole.add(access, record);
        } else if !range.is_empty() {
            self.add_in_parts(range, access, record);
        }
    }

    fn add_in_parts(&mut self, range: &Range<usize>, access: Access, record: Record) {
        if range.len() == self.bytes && access == Access::Write {
            self.reset(self.bytes);
            return self.whole.add(access, record);
        }
        if !std::mem::replace(&mut self.in_parts, true) {
            let (all, Run { write, reads }) = (0..self.bytes, std::mem::take(&mut self.whole));
            write
                .into_iter()
                .for_each(|write| self.add_part(&all, Access::Write, write));
            reads
                .into_iter()
                .for_each(|read| self.add_part(&all, Access::Read, read));
        }
        self.add_part(range, access, record);
    }

    fn add_part(&mut self, range: &Range<usize>, access: Access, record: Record) {
        let lane = record.point.lane;
        if access == Access::Write {
            self.reads
                .iter_mut()
                .for_each(|(_, reads)| reads.clear(range));
            keep_latest(&mut self.last_writes, record.point);
            return self.writes.set(range, record);
        }
        let at = self
            .reads
            .iter()
            .position(|(reader, _)| *reader == lane)
            .unwrap_or_else(|| {
                self.reads.push((lane, Parts::default()));
                self.reads.len() - 1
            });
        self.reads[at].1.set(range, record);
    }

    fn parts(&self) -> usize {
        self.writes.0.len()
            + self
                .reads
                .iter()
                .map(|(_, reads)| reads.0.len())
                .sum::<usize>()
    }

    /// Whether the maps have doubled since the last [`compact`](Self::compact).
    #[inline]
    pub fn is_overgrown(&self) -> bool {
        self.in_parts && self.parts() > 2 * self.kept + 64
    }

    /// Drops the accesses that nothing can conflict with any more.
    pub fn compact(&mut self, is_settled: impl Fn(Point) -> bool) {
        let reads = self.reads.iter_mut().map(|(_, reads)| reads);
        for parts in reads.chain([&mut self.writes]) {
            parts.0.retain(|_, (_, record)| !is_settled(record.point));
        }
        self.reads.retain(|(_, reads)| !reads.0.is_empty());
        self.kept = self.parts();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BYTES: usize = 12;

    fn record(lane: usize, seq: u64) -> Record {
        Record {
            point: Point {
                lane: LaneId(lane),
                seq,
            },
            what: "test",
            location: Location::caller(),
            declared: Clock::default(),
        }
    }

    fn range() -> impl Strategy<Value = Range<usize>> {
        prop_oneof![1 => Just(0..BYTES), 4 => (0..=BYTES, 0..=BYTES).prop_map(|(a, b)| a.min(b)..a.max(b))]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn conflicts_are_those_of_a_history_kept_byte_by_byte(
            steps in prop::collection::vec((range(), any::<bool>(), 0..3usize, prop::option::weighted(0.1, 0..30u64)), 1..40),
        ) {
            let mut history = History::default();
            history.reset(BYTES);
            let mut model: Vec<Vec<(usize, u64, bool)>> = vec![Vec::new(); BYTES];
            let mut settled = 0;
            for (seq, (range, writes, lane, compact)) in (1..).zip(steps) {
                let access = if writes { Access::Write } else { Access::Read };
                let mut found = BTreeSet::new();
                history.conflicts(&range, access, |record, how, common| {
                    found.extend(common.map(|byte| (byte, record.point.seq, how == Access::Write)));
                });
                found.retain(|&(_, seq, _)| seq > settled);
                let expected: BTreeSet<_> = range
                    .clone()
                    .flat_map(|byte| model[byte].iter().map(move |&(_, seq, wrote)| (byte, seq, wrote)))
                    .filter(|&(_, seq, wrote)| (wrote || writes) && seq > settled)
                    .collect();
                prop_assert_eq!(found, expected);
                if history.has_only_writes(|point| point.lane.0 == lane || point.seq <= settled) {
                    prop_assert!(model.iter().flatten().all(|&(other, seq, wrote)| !wrote || other == lane || seq <= settled));
                }

                history.add(&range, access, record(lane, seq));
                for byte in &mut model[range] {
                    byte.retain(|&(other, _, wrote)| !writes && (wrote || other != lane));
                    byte.push((lane, seq, writes));
                }
                if let Some(up_to) = compact {
                    settled = settled.max(up_to.min(seq));
                    history.compact(|point| point.seq <= settled);
                }
            }
        }
    }

    #[test]
    fn a_read_of_many_small_writes_adds_one_part() {
        let mut history = History::default();
        history.reset(100);
        (0..100).for_each(|byte| {
            history.add(&(byte..byte + 1), Access::Write, record(0, byte as u64 + 1))
        });
        (1..=100).for_each(|end| history.add(&(0..end), Access::Read, record(1, end as u64)));
        assert_eq!(history.parts(), 101);
        assert!(history.has_only_writes(|point| point.seq <= 100));
        assert!(!history.has_only_writes(|point| point.seq <= 99));
    }

    #[test]
    fn compaction_keeps_the_map_small_when_accesses_settle() {
        let mut history = History::default();
        history.reset(10_000);
        for byte in 0..10_000 {
            history.add(&(byte..byte + 1), Access::Write, record(0, byte as u64 + 1));
            if history.is_overgrown() {
                history.compact(|point| point.seq + 10 <= byte as u64);
                assert_eq!(history.parts(), 11);
                assert!(!history.is_overgrown());
            }
            assert!(history.parts() <= 2 * 11 + 64);
        }
    }
}
