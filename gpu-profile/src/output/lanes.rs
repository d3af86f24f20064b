//! Where each slice is drawn, so that none hides another.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::model::timeline::{Slice, SliceKind, Timeline};

/// In lane 0 of a track, slices nest inside ranges. One that overlaps another in any other way goes
/// to a further lane, where none nest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub lane: usize,
    pub depth: usize,
}

/// The indices of the slices by track and then by time, with each slice before those inside it.
pub fn in_order(timeline: &Timeline) -> Vec<usize> {
    let mut order: Vec<_> = (0..timeline.slices.len()).collect();
    order.sort_by_key(|&index| {
        let slice = &timeline.slices[index];
        // A parent's index is below its child's, which settles calls of equal length.
        let nesting = (slice.kind != SliceKind::Range, slice.range);
        (slice.track, slice.start, Reverse(slice.duration), nesting)
    });
    order
}

/// The place of each slice. `order` is from [`in_order`].
pub fn places(timeline: &Timeline, order: &[usize]) -> Vec<Place> {
    let slices = &timeline.slices;
    let mut places = vec![Place::default(); slices.len()];
    for track in order.chunk_by(|&a, &b| slices[a].track == slices[b].track) {
        let mut open: Vec<&Slice> = Vec::new();
        // The further lanes, by when each is free.
        let mut further = BinaryHeap::<Reverse<(Duration, usize)>>::new();
        for &index in track {
            let slice = &slices[index];
            while open.pop_if(|outer| outer.end() <= slice.start).is_some() {}
            let holds =
                |outer: &&Slice| outer.kind == SliceKind::Range && slice.end() <= outer.end();
            if open.last().is_none_or(holds) {
                places[index].depth = open.len();
                open.push(slice);
                continue;
            }
            let lane = match further.peek() {
                Some(&Reverse((free, lane))) if free <= slice.start => {
                    further.pop();
                    lane
                }
                _ => further.len() + 1,
            };
            further.push(Reverse((slice.end(), lane)));
            places[index].lane = lane;
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn slices_of_one_lane_overlap_only_inside_a_range(
            drawn in prop::collection::vec((0..2usize, 0..40u64, 1..15u64, any::<bool>()), 0..30)
        ) {
            let slices = drawn.iter().map(|&(track, start, length, is_range)| Slice {
                track,
                name: 0,
                kind: if is_range { SliceKind::Range } else { SliceKind::Span },
                start: Duration::from_nanos(start),
                duration: Duration::from_nanos(length),
                range: 0,
                bytes: None,
                value: None,
            });
            let timeline = Timeline { slices: slices.collect(), ..Timeline::default() };
            let places = places(&timeline, &in_order(&timeline));
            let placed: Vec<_> = timeline.slices.iter().zip(places).collect();
            for (i, (a, at)) in placed.iter().enumerate() {
                for (j, (b, other)) in placed.iter().enumerate() {
                    let meet = i != j && a.track == b.track && a.start < b.end() && b.start < a.end();
                    if meet && at.lane == other.lane && at.depth <= other.depth {
                        prop_assert!(at.depth < other.depth && a.kind == SliceKind::Range);
                        prop_assert!(a.start <= b.start && b.end() <= a.end());
                    }
                }
            }
        }
    }
}
