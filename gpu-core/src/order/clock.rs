//! Points in a program's work, and vector clocks over them.

use std::sync::Arc;

/// A stream's place in the engine. A later stream of the same device may inherit it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneId(pub usize);

/// The moment just after a lane's `seq`-th command. Numbers start at 1 and are never used twice,
/// even by the next stream on the lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub lane: LaneId,
    pub seq: u64,
}

/// For each lane, the last command that is ordered before some moment. Clones share their storage.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Option<Arc<[u64]>>);

impl Clock {
    #[inline]
    fn entries(&self) -> &[u64] {
        self.0.as_deref().unwrap_or_default()
    }

    #[inline]
    pub fn covers(&self, point: Point) -> bool {
        self.entries().get(point.lane.0).copied().unwrap_or(0) >= point.seq
    }

    /// The last covered point of each lane that has one.
    pub fn points(&self) -> impl Iterator<Item = Point> + '_ {
        let points = self.entries().iter().enumerate().map(|(lane, &seq)| Point {
            lane: LaneId(lane),
            seq,
        });
        points.filter(|point| point.seq > 0)
    }

    /// Comes to cover `point`, and `before`, which is what `point` was ordered after.
    pub fn join(&mut self, point: Point, before: &Clock) {
        if self.covers(point) {
            return;
        }
        let theirs = before.entries();
        if let Some(ours) = self.0.as_mut().and_then(Arc::get_mut)
            && ours.len() >= theirs.len().max(point.lane.0 + 1)
        {
            for (ours, &theirs) in ours.iter_mut().zip(theirs) {
                *ours = theirs.max(*ours);
            }
            ours[point.lane.0] = point.seq;
            return;
        }
        let ours = self.entries();
        let at = |entries: &[u64], lane| entries.get(lane).copied().unwrap_or(0);
        let joined = (0..ours.len().max(theirs.len()).max(point.lane.0 + 1)).map(|lane| {
            if lane == point.lane.0 {
                point.seq
            } else {
                at(ours, lane).max(at(theirs, lane))
            }
        });
        self.0 = Some(joined.collect());
    }
}

/// A clock from the last covered number of each lane, in order.
impl FromIterator<u64> for Clock {
    fn from_iter<I: IntoIterator<Item = u64>>(seqs: I) -> Self {
        Self(Some(seqs.into_iter().collect()))
    }
}

/// Keeps in `latest` the last point of each lane.
#[inline]
pub(crate) fn keep_latest<const N: usize>(
    latest: &mut smallvec::SmallVec<[Point; N]>,
    point: Point,
) {
    match latest.iter_mut().find(|other| other.lane == point.lane) {
        Some(other) => other.seq = other.seq.max(point.seq),
        None => latest.push(point),
    }
}
