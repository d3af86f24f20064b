//! Checks that whatever reaches the backend is ordered.
//!
//! Work is ordered after the earlier work of its lane, after what that lane waited for, and after
//! all that some host thread had seen complete when it was submitted. Nothing else counts, not even
//! a collective. gpulane promises to order all conflicts, so a race here is its own bug.

use std::sync::Arc;

use gpu_core::Result;
use gpu_core::backend::Access;
use gpu_core::internal::lock;

use super::lane::Point;
use super::storage::Stripes;
use super::{Machine, Place, breach};
use crate::OperationKind;
use crate::report::{Line, Source};
use crate::spans::Spans;

/// For some other lanes, in order, the last task that is ordered before some point. What the host
/// has seen is left out, which keeps it short however many lanes there are.
#[derive(Clone, Debug, Default)]
pub(super) struct Past(Arc<[Point]>);

impl Past {
    pub fn points(&self) -> impl Iterator<Item = Point> {
        self.0.iter().copied()
    }

    pub fn covers(&self, point: Point) -> bool {
        let found = self.0.binary_search_by_key(&point.lane, |known| known.lane);
        found.is_ok_and(|at| self.0[at].number >= point.number)
    }
}

impl FromIterator<Point> for Past {
    fn from_iter<I: IntoIterator<Item = Point>>(points: I) -> Self {
        let mut points: Vec<_> = points.into_iter().collect();
        points.sort_by_key(|point| (point.lane, u64::MAX - point.number));
        points.dedup_by_key(|point| point.lane);
        Self(points.into())
    }
}

/// The accesses to one storage that the host has not seen complete.
#[derive(Default)]
pub(super) struct Accesses(Vec<Footprint>);

/// What one lane has read, or what it has written, in one pattern.
struct Footprint {
    access: Access,
    latest: Point,
    /// If there are any, only the bytes of `touches` that lie in them count.
    stripes: Option<Stripes>,
    touches: Spans<Touch>,
}

#[derive(Clone)]
pub(super) struct Touch {
    pub number: u64,
    pub kind: OperationKind,
    pub source: Source,
}

impl Machine {
    pub(super) fn is_seen(&self, point: Point) -> bool {
        self.lanes[point.lane].seen >= point.number
    }

    /// Whether `point` is ordered before the next task of `lane`.
    pub(super) fn precedes(&self, point: Point, lane: usize) -> bool {
        point.lane == lane || self.is_seen(point) || self.lanes[lane].past.covers(point)
    }

    pub(super) fn check_host(&mut self, place: &Place, access: Access) -> Result<()> {
        let found = self.conflict(place, access, |point| self.is_seen(point));
        found.map_or(Ok(()), |earlier| {
            Err(self.race(earlier, access, "the host".into()))
        })
    }

    /// Checks the next task of `lane`.
    pub(super) fn check_order(
        &mut self,
        lane: usize,
        place: &Place,
        access: Access,
        touch: &Touch,
    ) -> Result<()> {
        let found = self.conflict(place, access, |point| self.precedes(point, lane));
        found.map_or(Ok(()), |earlier| {
            Err(self.race(earlier, access, self.describe(lane, touch)))
        })
    }

    pub(super) fn note_access(&self, lane: usize, place: &Place, access: Access, touch: &Touch) {
        let footprints = &mut lock(&place.storage.accesses).0;
        if access == Access::Write && place.stripes.is_none() {
            // What this overwrites is ordered before it, and so before whatever comes next.
            let range = place.range();
            footprints.retain(|other| other.latest.lane == lane || !other.touches.lies_in(&range));
        }
        let latest = Point {
            lane,
            number: touch.number,
        };
        let own = footprints.iter().position(|known| {
            (known.latest.lane, known.access, known.stripes) == (lane, access, place.stripes)
        });
        let own = own.unwrap_or_else(|| {
            footprints.push(Footprint {
                access,
                latest,
                stripes: place.stripes,
                touches: Spans::default(),
            });
            footprints.len() - 1
        });
        footprints[own].latest = latest;
        footprints[own].touches.set(place.range(), touch.clone());
    }

    /// Describes an earlier access that conflicts with this one and is not `ordered` before it.
    fn conflict(
        &self,
        place: &Place,
        access: Access,
        ordered: impl Fn(Point) -> bool,
    ) -> Option<String> {
        let footprints = &mut lock(&place.storage.accesses).0;
        footprints.retain(|footprint| !self.is_seen(footprint.latest));
        let mut suspects = footprints.iter().filter(|footprint| {
            [access, footprint.access].contains(&Access::Write) && !ordered(footprint.latest)
        });
        suspects.find_map(|footprint| {
            let lane = footprint.latest.lane;
            let mut touches = place.rows().flat_map(|row| footprint.touches.within(row));
            let (bytes, touch) = touches.find(|(bytes, touch)| {
                let number = touch.number;
                !ordered(Point { lane, number })
                    && footprint.stripes.is_none_or(|it| it.meet(bytes))
            })?;
            let buffer = place.contents.label.describe(bytes);
            Some(format!(
                "{buffer}\n  {} by {}",
                verb(footprint.access),
                self.describe(lane, touch)
            ))
        })
    }

    fn describe(&self, lane: usize, touch: &Touch) -> String {
        format!(
            "{} on stream {:?} at {}",
            touch.kind,
            self.lanes[lane].name,
            Line(touch.source)
        )
    }

    fn race(&mut self, earlier: String, access: Access, later: String) -> gpu_core::Error {
        let verb = verb(access);
        self.findings.breach(breach(format_args!(
            "nothing orders two accesses to {earlier}\n  {verb} by {later}"
        )))
    }
}

fn verb(access: Access) -> &'static str {
    match access {
        Access::Read => "read   ",
        _ => "written",
    }
}
