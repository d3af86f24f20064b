//! Gives buffers whose lifetimes are known places that overlap only if the lifetimes do not.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::Range;

pub(super) struct Lifetime {
    /// Not zero.
    pub bytes: usize,
    pub steps: Range<usize>,
}

trait Allocator {
    fn take(&mut self, bytes: usize) -> usize;
    fn give_back(&mut self, place: usize, bytes: usize);
}

/// Allocates and frees in the order of the steps, and gives each buffer's place.
fn play<A: Allocator>(mut allocator: A, buffers: &[Lifetime]) -> (Vec<usize>, A) {
    let mut order = Vec::from_iter(0..buffers.len());
    order.sort_by_key(|&at| (buffers[at].steps.start, Reverse(buffers[at].bytes)));
    let mut places = vec![0; buffers.len()];
    let mut live = BinaryHeap::<Reverse<(usize, usize)>>::new();
    for at in order {
        let Lifetime { bytes, steps } = &buffers[at];
        while let Some(&Reverse((end, dead))) = live.peek()
            && end <= steps.start
        {
            allocator.give_back(places[dead], buffers[dead].bytes);
            live.pop();
        }
        places[at] = allocator.take(*bytes);
        live.push(Reverse((steps.end, at)));
    }
    (places, allocator)
}

/// Each buffer's offset in one allocation, and the size of that.
pub(super) fn by_offset(buffers: &[Lifetime]) -> (Vec<usize>, usize) {
    let (offsets, gaps) = play(Gaps::default(), buffers);
    (offsets, gaps.peak)
}

/// Each buffer's allocation, which serves one at a time, and the sizes of those.
pub(super) fn by_slot(buffers: &[Lifetime]) -> (Vec<usize>, Vec<usize>) {
    let (slots, Slots { sizes, .. }) = play(Slots::default(), buffers);
    (slots, sizes)
}

/// Best fit among the gaps below `top`.
#[derive(Default)]
struct Gaps {
    by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    top: usize,
    peak: usize,
}

impl Gaps {
    fn insert(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.by_start.insert(gap.start, gap.end);
            self.by_size.insert((gap.len(), gap.start));
        }
    }

    /// Gives the end of the gap that started there, or `start` if none did.
    fn remove(&mut self, start: usize) -> usize {
        let end = self.by_start.remove(&start).unwrap_or(start);
        self.by_size.remove(&(end - start, start));
        end
    }
}

impl Allocator for Gaps {
    fn take(&mut self, bytes: usize) -> usize {
        let Some(&(_, start)) = self.by_size.range((bytes, 0)..).next() else {
            self.top += bytes;
            self.peak = self.peak.max(self.top);
            return self.top - bytes;
        };
        let end = self.remove(start);
        self.insert(start + bytes..end);
        start
    }

    fn give_back(&mut self, mut start: usize, bytes: usize) {
        let end = self.remove(start + bytes);
        if let Some((&before, &its_end)) = self.by_start.range(..start).next_back()
            && its_end == start
        {
            self.remove(before);
            start = before;
        }
        match end == self.top {
            true => self.top = start,
            false => self.insert(start..end),
        }
    }
}

/// A buffer takes a free slot of up to twice its size, or enlarges one of at least half.
#[derive(Default)]
struct Slots {
    sizes: Vec<usize>,
    free: BTreeSet<(usize, usize)>,
}

impl Allocator for Slots {
    fn take(&mut self, bytes: usize) -> usize {
        let mut larger = self
            .free
            .range((bytes, 0)..(bytes.saturating_mul(2), usize::MAX));
        let mut smaller = self.free.range((bytes / 2, 0)..(bytes, 0));
        let Some(&(size, slot)) = larger.next().or_else(|| smaller.next_back()) else {
            self.sizes.push(bytes);
            return self.sizes.len() - 1;
        };
        self.free.remove(&(size, slot));
        self.sizes[slot] = size.max(bytes);
        slot
    }

    fn give_back(&mut self, slot: usize, _: usize) {
        self.free.insert((self.sizes[slot], slot));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn lifetime((bytes, start, len): (usize, usize, usize)) -> Lifetime {
        let steps = start..start + len;
        Lifetime { bytes, steps }
    }

    #[test]
    fn small_buffers_and_a_large_one_take_turns_in_the_same_bytes() {
        let buffers = [
            (2, 0, 1),
            (2, 0, 1),
            (2, 0, 1),
            (8, 1, 1),
            (4, 2, 2),
            (4, 3, 1),
        ];
        let buffers = buffers.map(lifetime);
        assert_eq!(by_offset(&buffers), (vec![0, 2, 4, 0, 0, 4], 8));
        assert_eq!(
            by_slot(&buffers),
            (vec![0, 1, 2, 3, 3, 2], vec![2, 2, 4, 8])
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn buffers_that_live_at_once_share_no_byte(
            buffers in prop::collection::vec((1..20usize, 0..12usize, 1..6usize), 0..24),
        ) {
            let buffers = Vec::from_iter(buffers.into_iter().map(lifetime));
            let ((offsets, total), (slots, sizes)) = (by_offset(&buffers), by_slot(&buffers));
            let meet = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
            let bytes = |at: usize| offsets[at]..offsets[at] + buffers[at].bytes;
            for (a, buffer) in buffers.iter().enumerate() {
                prop_assert!(bytes(a).end <= total && buffer.bytes <= sizes[slots[a]]);
                for b in (0..a).filter(|&b| meet(&buffer.steps, &buffers[b].steps)) {
                    prop_assert!(!meet(&bytes(a), &bytes(b)) && slots[a] != slots[b]);
                }
            }
        }
    }
}
