//! The last accesses to each byte of one allocation.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;

use smallvec::SmallVec;

use super::clock::{Clock, Point, keep_latest};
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

    #[inline]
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

    fn is_empty(&self) -> bool {
        self.write.is_none() && self.reads.is_empty()
    }
}

/// Most buffers are only ever used whole, and never build the map.
#[derive(Debug, Default)]
pub(crate) struct History {
    bytes: usize,
    /// The history of all bytes, while `parts` is empty.
    whole: Run,
    /// Runs that do not overlap, by start, each with its end. Bytes between them have no history.
    parts: BTreeMap<usize, (usize, Run)>,
    /// How many parts the last compaction kept.
    kept: usize,
}

impl History {
    /// Forgets everything, to serve a buffer of `bytes` bytes.
    #[inline]
    pub fn reset(&mut self, bytes: usize) {
        self.bytes = bytes;
        self.whole.write = None;
        self.whole.reads.clear();
        if !self.parts.is_empty() {
            self.parts.clear();
            self.kept = 0;
        }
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
        if self.parts.is_empty() {
            return self
                .whole
                .conflicts(access, |record, how| visit(record, how, range.clone()));
        }
        let overlapping = self
            .parts
            .range(..range.end)
            .rev()
            .take_while(|(_, (end, _))| *end > range.start);
        for (&start, (end, run)) in overlapping {
            run.conflicts(access, |record, how| {
                visit(record, how, start.max(range.start)..range.end.min(*end))
            });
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
        if range.len() == self.bytes && self.parts.is_empty() {
            self.whole.add(access, record);
        } else if !range.is_empty() {
            self.add_in_parts(range.clone(), access, record);
        }
    }

    fn add_in_parts(&mut self, range: Range<usize>, access: Access, record: Record) {
        if let Some((_, run)) = self
            .parts
            .get_mut(&range.start)
            .filter(|(end, _)| *end == range.end)
        {
            return run.add(access, record);
        }
        if range.len() == self.bytes && access == Access::Write {
            self.reset(self.bytes);
            return self.whole.add(access, record);
        }
        if !self.whole.is_empty() {
            self.parts
                .insert(0, (self.bytes, std::mem::take(&mut self.whole)));
        }
        self.split_at(range.start);
        self.split_at(range.end);
        let mut gaps = SmallVec::<[Range<usize>; 2]>::new();
        let mut covered = range.start;
        if access == Access::Write {
            while let Some((&start, _)) = self.parts.range(range.clone()).next() {
                self.parts.remove(&start);
            }
        }
        for (&start, (end, run)) in self.parts.range_mut(range.clone()) {
            run.add(access, record.clone());
            gaps.extend((covered < start).then_some(covered..start));
            covered = *end;
        }
        for gap in gaps
            .into_iter()
            .chain((covered < range.end).then_some(covered..range.end))
        {
            let mut run = Run::default();
            run.add(access, record.clone());
            self.parts.insert(gap.start, (gap.end, run));
        }
    }

    fn split_at(&mut self, at: usize) {
        if let Some((_, (end, run))) = self.parts.range_mut(..at).next_back()
            && *end > at
        {
            let tail = (std::mem::replace(end, at), run.clone());
            self.parts.insert(at, tail);
        }
    }

    /// Whether the map has doubled since the last [`compact`](Self::compact).
    #[inline]
    pub fn is_overgrown(&self) -> bool {
        self.parts.len() > 2 * self.kept + 64
    }

    /// Drops the accesses that nothing can conflict with any more.
    pub fn compact(&mut self, is_settled: impl Fn(Point) -> bool) {
        self.parts.retain(|_, (_, run)| {
            run.write.take_if(|write| is_settled(write.point));
            run.reads.retain(|read| !is_settled(read.point));
            !run.is_empty()
        });
        self.kept = self.parts.len();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::order::LaneId;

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
    fn compaction_keeps_the_map_small_when_accesses_settle() {
        let mut history = History::default();
        history.reset(10_000);
        for byte in 0..10_000 {
            history.add(&(byte..byte + 1), Access::Write, record(0, byte as u64 + 1));
            if history.is_overgrown() {
                history.compact(|point| point.seq + 10 <= byte as u64);
                assert_eq!(history.parts.len(), 11);
                assert!(!history.is_overgrown());
            }
            assert!(history.parts.len() <= 2 * 11 + 64);
        }
    }
}
