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

const LANES_PER_PAGE: usize = 64;

type Page = Arc<[u64; LANES_PER_PAGE]>;

/// For each lane, the number of the last task that is ordered before some point, or 0. Copies share
/// their pages, so thousands of lanes can follow one that has waited for them all.
#[derive(Clone, Debug, Default)]
pub(super) struct Past(Arc<Vec<Option<Page>>>);

impl Past {
    pub fn points(&self) -> impl Iterator<Item = Point> {
        let pages = self.0.iter().enumerate();
        pages
            .filter_map(|(index, page)| Some((index * LANES_PER_PAGE..).zip(**page.as_ref()?)))
            .flatten()
            .filter(|&(_, number)| number > 0)
            .map(|(lane, number)| Point { lane, number })
    }

    pub fn covers(&self, point: Point) -> bool {
        let page = self.0.get(point.lane / LANES_PER_PAGE);
        page.and_then(Option::as_ref)
            .is_some_and(|page| page[point.lane % LANES_PER_PAGE] >= point.number)
    }

    /// Adds `point`, and all that comes `before` it.
    pub fn add(&mut self, point: Point, before: &Past) {
        let (pages, index) = (Arc::make_mut(&mut self.0), point.lane / LANES_PER_PAGE);
        pages.resize(pages.len().max(before.0.len()).max(index + 1), None);
        for (ours, theirs) in pages.iter_mut().zip(before.0.iter()) {
            let Some(theirs) = theirs else { continue };
            match ours {
                Some(page) if Arc::ptr_eq(page, theirs) => {}
                Some(page) if page.iter().zip(theirs.iter()).any(|(a, b)| a > b) => {
                    for (number, &other) in Arc::make_mut(page).iter_mut().zip(theirs.iter()) {
                        *number = other.max(*number);
                    }
                }
                _ => *ours = Some(theirs.clone()),
            }
        }
        let page = pages[index].get_or_insert_with(|| Arc::new([0; LANES_PER_PAGE]));
        let number = &mut Arc::make_mut(page)[point.lane % LANES_PER_PAGE];
        *number = point.number.max(*number);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_past_takes_the_later_task_of_each_lane_and_leaves_its_copies_alone() {
        let point = |(lane, number)| Point { lane, number };
        let past = |points: &[(usize, u64)]| {
            let mut past = Past::default();
            for &added in points {
                past.add(point(added), &Past::default());
            }
            past
        };
        let (mut ours, theirs) = (
            past(&[(0, 5), (1, 1), (64, 1)]),
            past(&[(1, 3), (64, 2), (200, 7)]),
        );
        let copy = ours.clone();
        ours.add(point((201, 4)), &theirs);
        assert!(
            ours.points()
                .eq([(0, 5), (1, 3), (64, 2), (200, 7), (201, 4)].map(point))
        );
        assert!(copy.points().eq([(0, 5), (1, 1), (64, 1)].map(point)));
        assert!(ours.covers(point((201, 4))) && !theirs.covers(point((201, 4))));
        assert!(
            ![(64, 3), (130, 1), (999, 1)]
                .map(point)
                .iter()
                .any(|&later| ours.covers(later))
        );
    }
}
