//! The last write of each byte of one buffer, and each queue's last read of it since.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use smallvec::SmallVec;

use super::range_map::RangeMap;
use super::{Extent, Record};
use crate::backend::Access;
use crate::id::{Frontier, QueueId, Timepoint};

/// How many records a history may gain, beyond doubling, before it drops the settled ones.
const SLACK: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct History {
    base: Base,
    /// The accesses since the oldest strided one, in order. A strided access stays one record here,
    /// where `base` would need one for each row.
    log: VecDeque<Logged>,
    /// The additions that are left before the next compaction.
    credit: usize,
}

#[derive(Debug)]
struct Logged {
    extent: Extent,
    access: Access,
    record: Record,
}

#[derive(Debug)]
enum Base {
    /// Every access so far was to the same range. Most buffers never leave this form.
    Uniform(Uniform),
    Split(Box<Split>),
}

#[derive(Debug, Default)]
struct Uniform {
    range: Range<usize>,
    write: Option<Record>,
    /// Sorted by queue.
    reads: SmallVec<[Record; 1]>,
}

/// Reads are kept apart from writes, so that one read over many small writes is one entry.
#[derive(Debug, Default)]
struct Split {
    hull: Range<usize>,
    writes: RangeMap,
    reads: BTreeMap<QueueId, RangeMap>,
    /// Covers all of `writes`, which often spares a read from looking at each.
    writers: Frontier,
}

impl Default for Base {
    #[inline]
    fn default() -> Self {
        Self::Uniform(Uniform::default())
    }
}

impl History {
    /// Visits each earlier access that this one conflicts with, its kind, and some bytes in common.
    ///
    /// It skips those that are `ordered` before this one, which must then hold for the earlier ones
    /// of their queues too. With the `queue` that asks, a read also skips the bytes that the queue has
    /// already read, as it was ordered after their writes then.
    #[inline]
    pub fn conflicts(
        &self,
        (extent, access): (&Extent, Access),
        queue: Option<QueueId>,
        ordered: impl Fn(Timepoint) -> bool,
        mut visit: impl FnMut(&Record, Access, Range<usize>),
    ) {
        if extent.is_empty() {
            return;
        }
        let mut candidate = |record: &Record, kind, theirs: Extent, later_from: usize| {
            if !ordered(record.point)
                && let Some(common) = self.first_live_bytes(extent, &theirs, later_from)
            {
                visit(record, kind, common);
            }
        };
        match &self.base {
            Base::Uniform(Uniform {
                range,
                write,
                reads,
            }) => {
                let reads = reads.iter().filter(|_| access == Access::Write);
                write
                    .iter()
                    .for_each(|write| candidate(write, Access::Write, range.clone().into(), 0));
                reads.for_each(|read| candidate(read, Access::Read, range.clone().into(), 0));
            }
            Base::Split(split) if access == Access::Read && split.writers.iter().all(&ordered) => {}
            Base::Split(split) => {
                split.conflicts(extent.hull(), access, queue, &mut |record, kind, range| {
                    candidate(record, kind, range.into(), 0)
                })
            }
        }
        for (at, logged) in self.log.iter().enumerate() {
            if access == Access::Write || logged.access == Access::Write {
                candidate(&logged.record, logged.access, logged.extent, at + 1);
            }
        }
    }

    /// The first run of bytes that both extents have, and that no write in `log[from..]` has replaced.
    fn first_live_bytes(
        &self,
        ours: &Extent,
        theirs: &Extent,
        from: usize,
    ) -> Option<Range<usize>> {
        let later = self
            .log
            .range(from..)
            .filter(|logged| logged.access == Access::Write);
        let later = later.map(|logged| &logged.extent);
        if later
            .clone()
            .any(|write| write.contains(ours) || write.contains(theirs))
        {
            return None;
        }
        ours.intersection(theirs)
            .find_map(|Range { mut start, end }| {
                while start < end
                    && let Some(past) = later.clone().find_map(|write| write.row_end(start))
                {
                    start = past;
                }
                let next_write = later
                    .clone()
                    .filter_map(|write| write.rows_in(start..end).next());
                (start < end).then(|| start..next_write.map(|row| row.start).min().unwrap_or(end))
            })
    }

    /// Adds an access. A write takes the place of all earlier accesses to its bytes. Says whether the
    /// access repeats the last one of its kind, by the same queue and to the same bytes.
    ///
    /// From time to time it drops the accesses that are `settled`: nothing can conflict with them.
    #[inline]
    pub fn add(
        &mut self,
        extent: &Extent,
        access: Access,
        record: Record,
        settled: &dyn Fn(Timepoint, Access) -> bool,
    ) -> bool {
        if extent.is_empty() {
            return false;
        }
        let queue = record.point.queue;
        let replaced = if self.log.is_empty() && extent.is_contiguous() {
            self.base.add(extent.hull(), access, record)
        } else {
            self.append(
                Logged {
                    extent: *extent,
                    access,
                    record,
                },
                settled,
            )
        };
        if replaced.is_none() {
            match self.credit.checked_sub(1) {
                Some(credit) => self.credit = credit,
                None => self.credit = self.base.compact(settled) + SLACK,
            }
        }
        replaced.is_some_and(|old| old.point.queue == queue)
    }

    fn append(
        &mut self,
        new: Logged,
        settled: &dyn Fn(Timepoint, Access) -> bool,
    ) -> Option<Record> {
        let same = |old: &Logged| {
            (old.extent, old.access, old.record.point.queue)
                == (new.extent, new.access, new.record.point.queue)
        };
        let replaced = self
            .log
            .iter()
            .position(same)
            .and_then(|at| self.log.remove(at));
        if new.access == Access::Write {
            self.log.retain(|old| !new.extent.contains(&old.extent));
        }
        self.log.push_back(new);
        // Each access scans the log, so the oldest entry moves to `base` once those scans have cost
        // about as much as its rows will.
        while let Some(oldest) = self.log.front()
            && (oldest.extent.is_contiguous()
                || self.log.len().pow(2) > 4 * oldest.extent.row_count())
            && let Some(Logged {
                extent,
                access,
                record,
            }) = self.log.pop_front()
        {
            let is_large = extent.row_count() > self.credit;
            if settled(record.point, access)
                && (access == Access::Read || (is_large && self.base.compact(settled) == 0))
            {
                continue;
            }
            for row in extent.rows_in(extent.hull()) {
                self.base.add(row, access, record.clone());
            }
            self.credit = self.credit.saturating_sub(extent.row_count());
        }
        replaced.map(|old| old.record)
    }

    /// Forgets all accesses, and adds the last of each queue to `last`.
    #[inline]
    pub fn drain_into(&mut self, last: &mut Frontier) {
        let mut add = |record: &Record| last.insert(record.point);
        match &self.base {
            Base::Uniform(uniform) => uniform
                .write
                .iter()
                .chain(&uniform.reads)
                .for_each(&mut add),
            Base::Split(split) => split.maps().flat_map(RangeMap::records).for_each(&mut add),
        }
        self.log.iter().for_each(|logged| add(&logged.record));
        *self = Self {
            credit: SLACK,
            ..Self::default()
        };
    }
}

impl Base {
    /// Gives back the record of the same kind that had exactly this range.
    #[inline]
    fn add(&mut self, range: Range<usize>, access: Access, record: Record) -> Option<Record> {
        match self {
            Self::Uniform(uniform) if uniform.range == range || uniform.range.is_empty() => {
                uniform.range = range;
                uniform.add(access, record)
            }
            _ => self.add_other_range(range, access, record),
        }
    }

    fn add_other_range(
        &mut self,
        range: Range<usize>,
        access: Access,
        record: Record,
    ) -> Option<Record> {
        let hull = match self {
            Self::Uniform(uniform) => &uniform.range,
            Self::Split(split) => &split.hull,
        };
        if access == Access::Write && range.start <= hull.start && hull.end <= range.end {
            let old = std::mem::replace(
                self,
                Self::Uniform(Uniform {
                    range: range.clone(),
                    write: Some(record),
                    reads: SmallVec::new(),
                }),
            );
            let Self::Split(old) = old else { return None };
            let mut writes = old.writes.overlapping(range.clone());
            return writes
                .next()
                .filter(|(_, theirs)| *theirs == range)
                .map(|(record, _)| record.clone());
        }
        match self {
            Self::Split(split) => split.add(range, access, record),
            Self::Uniform(uniform) => {
                let (old, mut split) = (std::mem::take(uniform), Box::<Split>::default());
                split.hull = old.range.clone();
                let writes = old.write.into_iter().map(|write| (Access::Write, write));
                for (access, record) in
                    writes.chain(old.reads.into_iter().map(|read| (Access::Read, read)))
                {
                    split.add(old.range.clone(), access, record);
                }
                split.add(range, access, record);
                *self = Self::Split(split);
                None
            }
        }
    }

    /// Drops the settled records, and says how many are left.
    #[cold]
    fn compact(&mut self, settled: &dyn Fn(Timepoint, Access) -> bool) -> usize {
        match self {
            Self::Uniform(Uniform { write, reads, .. }) => {
                write.take_if(|write| settled(write.point, Access::Write));
                reads.retain(|read| !settled(read.point, Access::Read));
                usize::from(write.is_some()) + reads.len()
            }
            Self::Split(split) => {
                split
                    .writes
                    .retain(|write| !settled(write.point, Access::Write));
                split.writers = split.writes.records().map(|write| write.point).collect();
                split.reads.retain(|_, reads| {
                    reads.retain(|read| !settled(read.point, Access::Read));
                    reads.len() > 0
                });
                split.maps().map(RangeMap::len).sum()
            }
        }
    }
}

impl Uniform {
    #[inline]
    fn add(&mut self, access: Access, record: Record) -> Option<Record> {
        if access == Access::Write {
            self.reads.clear();
            return self.write.replace(record);
        }
        match self
            .reads
            .binary_search_by_key(&record.point.queue, |read| read.point.queue)
        {
            Ok(at) => return Some(std::mem::replace(&mut self.reads[at], record)),
            Err(at) => self.reads.insert(at, record),
        }
        None
    }
}

impl Split {
    fn maps(&self) -> impl Iterator<Item = &RangeMap> {
        self.reads.values().chain([&self.writes])
    }

    fn conflicts(
        &self,
        mut range: Range<usize>,
        access: Access,
        queue: Option<QueueId>,
        visit: &mut dyn FnMut(&Record, Access, Range<usize>),
    ) {
        let mut visit_all = |map: &RangeMap, kind, range: Range<usize>| {
            if !range.is_empty() {
                map.overlapping(range)
                    .for_each(|(record, common)| visit(record, kind, common));
            }
        };
        if access == Access::Write {
            visit_all(&self.writes, Access::Write, range.clone());
            return self
                .reads
                .values()
                .for_each(|reads| visit_all(reads, Access::Read, range.clone()));
        }
        // Without this, reading the prefix of a table after each new row would take quadratic time.
        if let Some(own) = queue.and_then(|queue| self.reads.get(&queue)) {
            for (_, known) in own
                .overlapping(range.clone())
                .filter(|(read, _)| read.checked)
            {
                visit_all(&self.writes, Access::Write, known.end..range.end);
                range.end = known.start;
            }
        }
        visit_all(&self.writes, Access::Write, range);
    }

    fn add(&mut self, range: Range<usize>, access: Access, record: Record) -> Option<Record> {
        self.hull = self.hull.start.min(range.start)..self.hull.end.max(range.end);
        if access == Access::Read {
            return self
                .reads
                .entry(record.point.queue)
                .or_default()
                .insert(&range, record);
        }
        if !self.reads.is_empty() {
            self.reads.retain(|_, reads| {
                reads.remove(&range);
                reads.len() > 0
            });
        }
        self.writers.insert(record.point);
        self.writes.insert(&range, record)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::BTreeSet;
    use std::panic::Location;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::extent::tests::{BYTES, extent};
    use super::*;

    fn record(queue: usize, seq: u64) -> Record {
        Record {
            point: Timepoint {
                queue: QueueId(queue),
                seq,
            },
            what: "test",
            location: Location::caller(),
            stream: Default::default(),
            declared: Default::default(),
            checked: true,
        }
    }

    fn records(history: &mut History) -> usize {
        history.base.compact(&|_, _| false) + history.log.len()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn conflicts_are_those_of_a_history_kept_byte_by_byte(
            steps in prop::collection::vec((extent(), any::<bool>(), 0..3usize, prop::option::weighted(0.1, 0..30u64)), 1..40),
        ) {
            let (mut history, mut settled) = (History::default(), 0);
            let mut model: Vec<Vec<(usize, u64, bool)>> = vec![Vec::new(); BYTES];
            for (seq, ((extent, bytes), writes, queue, settle)) in (1..).zip(steps) {
                let access = if writes { Access::Write } else { Access::Read };
                let expected = bytes.iter().flat_map(|&byte| model[byte].iter().map(move |&entry| (byte, entry)));
                let expected: BTreeSet<_> = expected.filter(|&(_, (_, seq, wrote))| (wrote || writes) && seq > settled).collect();
                let mut found = BTreeSet::new();
                history.conflicts((&extent, access), None, |point| point.seq <= settled, |record, kind, common| {
                    let entry = (record.point.queue.0, record.point.seq, kind == Access::Write);
                    found.extend(common.map(|byte| (byte, entry)));
                });
                // Every conflict is found. All that is found is one, or a read that its queue has repeated.
                prop_assert!(expected.iter().all(|(_, entry)| found.iter().any(|(_, other)| other == entry)));
                for &(byte, (queue, seq, wrote)) in &found {
                    let repeated = (byte, (queue, seq, false))..=(byte, (queue, u64::MAX, false));
                    prop_assert!(expected.contains(&(byte, (queue, seq, wrote))) || (!wrote && expected.range(repeated).any(|(_, it)| !it.2)));
                }
                if !writes {
                    let mut news = BTreeSet::new();
                    history.conflicts((&extent, access), Some(QueueId(queue)), |_| false, |record, _, _| {
                        news.insert(record.point.seq);
                    });
                    let unread = |byte: usize| model[byte].iter().all(|&(other, _, wrote)| wrote || other != queue);
                    prop_assert!(expected.iter().all(|&(byte, (_, seq, _))| !unread(byte) || news.contains(&seq)));
                }

                if let Some(up_to) = settle {
                    (settled, history.credit) = (settled.max(up_to.min(seq - 1)), 0);
                }
                history.add(&extent, access, record(queue, seq), &|point, _| point.seq <= settled);
                for &byte in &bytes {
                    model[byte].retain(|&(other, _, wrote)| !writes && (wrote || other != queue));
                    model[byte].push((queue, seq, writes));
                }
            }
        }
    }

    #[test]
    fn reading_the_prefix_after_each_new_row_looks_at_that_row_alone() {
        let mut history = History::default();
        for row in 0..1000 {
            let (prefix, looks) = (Extent::from(0..row + 1), Cell::new(0));
            history.add(
                &(row..row + 1).into(),
                Access::Write,
                record(0, row as u64 + 1),
                &|_, _| false,
            );
            let ordered =
                |point: Timepoint| looks.replace(looks.get() + 1) > 2 || point.seq <= row as u64;
            history.conflicts(
                (&prefix, Access::Read),
                Some(QueueId(1)),
                ordered,
                |_, _, _| (),
            );
            assert!((1..=2).contains(&looks.get()));
            history.add(&prefix, Access::Read, record(1, row as u64 + 1), &|_, _| {
                false
            });
        }
        assert_eq!(records(&mut history), 1001);
    }

    #[test]
    fn a_million_rows_are_one_record() {
        let mut history = History::default();
        history.add(
            &(0..2_000_000).into(),
            Access::Write,
            record(0, 1),
            &|_, _| false,
        );
        for seq in 2..100 {
            let column = Extent::rows(seq % 2, 1_000_000, 1, 2);
            history.add(&column, Access::Write, record(0, seq as u64), &|_, _| false);
        }
        assert_eq!(records(&mut history), 3);
    }

    #[test]
    fn settled_accesses_are_dropped() {
        let mut history = History::default();
        for byte in 0..10_000 {
            let settled = |point: Timepoint, _| point.seq + 10 <= byte as u64;
            history.add(
                &(byte..byte + 1).into(),
                Access::Write,
                record(0, byte as u64 + 1),
                &settled,
            );
            assert!(records(&mut history) <= 2 * 11 + SLACK);
        }
    }
}
