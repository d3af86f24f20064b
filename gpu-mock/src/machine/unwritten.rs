//! Finds the parts of a gap that a kernel left alone.
//!
//! A closure gets a plain slice, so its writes cannot be watched. The gap is filled with noise
//! instead, and what still holds that noise afterwards was not written.

use std::ops::Range;
use std::sync::LazyLock;

use gpu_wgsl::Layout;
use gpu_wgsl::interpreter::Dice;

use super::work::repeat;

const PERIOD: usize = 4096;

/// Baiting a larger gap would touch pages that the kernel may never need. It counts as written.
const LARGEST_BAIT: usize = 64 << 20;

/// The fewest matching bytes that are no coincidence: inside a gap, and at one of its two ends, where
/// off-by-one errors leave a single element.
const INSIDE: usize = 8;
const AT_AN_END: usize = 4;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut dice = Dice::new(0, 3);
    // With no small bytes, no short run of it is a likely count or index.
    (0..PERIOD).map(|_| dice.roll() as u8 | 0x80).collect()
});

pub(super) fn bait(gap: &mut [u8]) {
    if gap.len() <= LARGEST_BAIT {
        repeat(&NOISE, gap);
    }
}

/// The whole elements of a gap that still hold what [`bait`] put there.
pub(super) fn still_baited(gap: &[u8], element: usize) -> Vec<Range<usize>> {
    if gap.len() > LARGEST_BAIT {
        return Vec::new();
    }
    let whole =
        |run: Range<usize>| run.start.next_multiple_of(element)..run.end - run.end % element;
    let is_proof = |run: &Range<usize>| {
        run.len()
            >= if run.start == 0 || run.end == gap.len() {
                AT_AN_END
            } else {
                INSIDE
            }
    };
    matching_runs(gap, &NOISE, AT_AN_END)
        .into_iter()
        .map(whole)
        .filter(is_proof)
        .collect()
}

/// Counts the padding of each element that was written at all as written too. WGSL cannot write
/// padding, and the host cannot read an element without it.
pub(super) fn pad(record: &mut [u8], layout: &Layout) {
    fn pad_item(item: &mut [u8], layout: &Layout) {
        if item.contains(&1) {
            let mut end = 0;
            for (offset, scalar) in layout.scalars() {
                item[end..offset as usize].fill(1);
                end = (offset + scalar.size()) as usize;
            }
            item[end..].fill(1);
        }
    }
    if !layout.has_padding() {
        return;
    }
    let (fixed, rest) = record.split_at_mut(layout.size() as usize);
    pad_item(fixed, layout);
    if let Some(array) = layout.runtime_array() {
        rest.chunks_exact_mut(array.stride() as usize)
            .for_each(|element| pad_item(element, array.element()));
    }
}

/// The bytes that the interpreter's `record` does not show as written.
pub(super) fn zero_runs(record: &[u8]) -> Vec<Range<usize>> {
    if record.contains(&0) {
        matching_runs(record, &[0; PERIOD], 1)
    } else {
        Vec::new()
    }
}

/// Runs in which `bytes` equals the repeated `pattern`: all that are `stride` long, and some shorter.
fn matching_runs(bytes: &[u8], pattern: &[u8], stride: usize) -> Vec<Range<usize>> {
    let (mut runs, mut at) = (Vec::new(), 0);
    while at < bytes.len() {
        if bytes[at] == pattern[at % PERIOD] {
            let mut start = at;
            while start > 0 && bytes[start - 1] == pattern[(start - 1) % PERIOD] {
                start -= 1;
            }
            while at < bytes.len() && bytes[at] == pattern[at % PERIOD] {
                let whole_period = at % PERIOD == 0 && bytes[at..].starts_with(pattern);
                at += if whole_period { PERIOD } else { 1 };
            }
            if at - start >= stride {
                runs.push(start..at);
            }
        }
        at += stride;
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_that_keep_their_bait_are_found_and_chance_matches_are_not() {
        let mut gap = vec![0; 40_000];
        bait(&mut gap);
        gap[8..100].fill(0);
        gap[104..20_000].fill(0);
        gap[30_001..39_996].fill(0);
        assert_eq!(
            still_baited(&gap, 4),
            [0..8, 20_000..30_000, 39_996..40_000]
        );

        let mut dice = Dice::new(5, 0);
        let written: Vec<_> = (0..1 << 20).map(|_| dice.roll() as u8).collect();
        assert_eq!(still_baited(&written, 1), []);
    }
}
