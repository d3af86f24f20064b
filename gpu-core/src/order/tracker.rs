//! Finds the earlier work that a call conflicts with, and orders the call after it.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::capture::Role;
use super::gate::PeerWait;
use super::history::Record;
use super::lane::Command;
use super::{Clock, Engine, LaneId, Point, State, Streak};
use crate::backend::{Access, Capability, Origin};
use crate::memory::block::BlockId;
use crate::{Result, Stream};

/// What a stream does about an access that nothing orders after a conflicting one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Waits {
    /// It adds the missing wait.
    #[default]
    Inferred,
    /// It refuses the call with [`Race`](crate::ErrorKind::Race), and names the wait to add.
    Explicit,
}

/// For how many accesses a block gets marks of its own, after a wait for it took a later mark.
const EAGER_MARKS: u8 = 8;

/// Bytes that a call touches.
#[derive(Clone, Debug)]
pub(crate) struct Use {
    pub block: BlockId,
    pub range: Range<usize>,
    pub access: Access,
}

impl Use {
    /// Fills the unused part of a list.
    pub const NONE: Self = Self {
        block: BlockId(usize::MAX),
        range: 0..0,
        access: Access::Read,
    };
}

/// A call that wants to be a lane's next command.
pub(crate) struct Request<'a> {
    pub lane: LaneId,
    /// The id of the lane's stream.
    pub stream: u64,
    pub waits: Waits,
    /// What it is, for reports.
    pub what: &'static str,
    pub origin: Origin,
    pub uses: &'a [Use],
    /// Whether it runs long enough to be worth a mark on each side, so that nobody who needs only
    /// its neighbours waits for it, nor the other way round.
    pub long: bool,
    /// Whether a lane that is capturing may record it.
    pub capturable: bool,
}

/// A point with all that the program ordered before it: what a thread observes by waiting for it.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub point: Point,
    pub declared: Clock,
}

impl Seen {
    pub fn covers(&self, point: Point) -> bool {
        (point.lane == self.point.lane && point.seq <= self.point.seq)
            || self.declared.covers(point)
    }
}

/// A wait that a request still lacks.
pub(super) struct Need {
    point: Point,
    /// The conflicting access, unless the wait is for the library's own reasons.
    conflict: Option<(BlockId, &'static Location<'static>)>,
}

pub(super) type Needs = SmallVec<[Need; 2]>;

fn need(needs: &mut Needs, new: Need) {
    match needs
        .iter_mut()
        .find(|other| other.point.lane == new.point.lane)
    {
        Some(other) if other.point.seq < new.point.seq => *other = new,
        Some(_) => {}
        None => needs.push(new),
    }
}

impl State {
    #[inline]
    pub(super) fn is_observed(&self, point: Point) -> bool {
        self[point.lane].observed >= point.seq
    }

    /// Whether the program itself has put `point` before the next command of `lane`.
    #[inline]
    pub fn is_declared(&self, point: Point, lane: LaneId) -> bool {
        point.lane == lane || self[lane].declared.covers(point) || self.is_observed(point)
    }

    /// Whether an access at `point` is neither a race nor cause for a wait.
    #[inline(always)]
    fn is_ordered(&self, point: Point, request: &Request<'_>) -> bool {
        match request.waits {
            Waits::Inferred => self.precedes(point, request.lane),
            Waits::Explicit => self.is_declared(point, request.lane),
        }
    }

    /// Examines and commits the commonest request in a fraction of the usual time: one on a free lane,
    /// of whole buffers, that needs no wait and no mark. For any other it queues nothing.
    #[inline(always)]
    pub(super) fn commit_if_plain(&mut self, request: &Request<'_>) -> Option<Point> {
        let lane = &self[request.lane];
        let free = !lane.busy && !lane.is_held() && lane.role == Role::Direct;
        if self.any_failure || request.long || !free {
            return None;
        }
        for used in request.uses {
            let block = &self.memory[used.block];
            let whole = used.range.end - used.range.start == block.bytes;
            if !(whole
                && (block.streak.admits(request.stream, used.access)
                    || self.begin_streak(request, used)))
            {
                return None;
            }
        }
        let lane = &mut self[request.lane];
        lane.queued += 1;
        (lane.last_work, lane.busy) = (lane.queued, true);
        let point = Point {
            lane: request.lane,
            seq: lane.queued,
        };
        for used in request.uses {
            self.memory[used.block].streak.note(
                used.access,
                point.seq,
                request.what,
                request.origin.location,
            );
        }
        Some(point)
    }

    /// Lets the request's stream make this use of a whole block from now on, if it needs nothing for it.
    fn begin_streak(&mut self, request: &Request<'_>, used: &Use) -> bool {
        self.memory[used.block].end_streak();
        let block = &self.memory[used.block];
        let plain = self.captures.open.is_empty()
            && !block.has_guards()
            && !block.wants_mark(used.access)
            && block
                .inherited
                .iter()
                .all(|&point| self.precedes(point, request.lane))
            && block
                .history
                .is_whole_and(used.access, |point| self.is_ordered(point, request));
        if plain {
            self.memory[used.block].streak = Streak::new(request.stream, request.lane, used.access);
        }
        plain
    }

    /// Adds to `needs` the waits that `request` lacks, or refuses it. Queues nothing.
    #[inline]
    pub(super) fn examine(&mut self, request: &Request<'_>, needs: &mut Needs) -> Result<()> {
        self.check_lane(request.lane)?;
        let lane = request.lane;
        let (mut failed, mut race) = (None, None);
        for used in request.uses {
            if !self.captures.open.is_empty() {
                self.check_outside(used, request.what, request.origin)?;
            }
            self.memory[used.block].end_streak();
            let block = &self.memory[used.block];
            let is_ordered = |point| self.is_ordered(point, request);
            let is_clear = used.access == Access::Read
                && !self.any_failure
                && block.history.has_only_writes(is_ordered);
            if !is_clear {
                block
                    .history
                    .conflicts(&used.range, used.access, |earlier, how, common| {
                        let point = earlier.point;
                        if self.any_failure && self.failure_at(point).is_some() {
                            failed = Some(point);
                        } else if point.lane != lane {
                            let declared = self.is_declared(point, lane);
                            if request.waits == Waits::Explicit && !declared && race.is_none() {
                                race = Some(self.race(request, used, earlier, how, common));
                            } else if !self.precedes(point, lane) {
                                need(
                                    needs,
                                    Need {
                                        point,
                                        conflict: Some((used.block, earlier.location)),
                                    },
                                );
                            }
                        }
                    });
            }
            for &point in &block.inherited {
                if !self.precedes(point, lane) {
                    need(
                        needs,
                        Need {
                            point,
                            conflict: None,
                        },
                    );
                }
            }
        }
        if let Some(point) = failed {
            self.check_point(point)?;
        }
        race.map_or(Ok(()), Err)
    }

    /// Refuses what [`examine`](Self::examine) would, for a request that is not yet its lane's next
    /// command. `is_declared` says what the program will have ordered before it by then.
    pub fn examine_ahead(
        &mut self,
        request: &Request<'_>,
        is_declared: impl Fn(&Self, Point) -> bool,
    ) -> Result<()> {
        let explicit = request.waits == Waits::Explicit;
        if !explicit && !self.any_failure && self.captures.open.is_empty() {
            return Ok(());
        }
        let (mut failed, mut race) = (None, None);
        for used in request.uses {
            self.check_outside(used, request.what, request.origin)?;
            self.memory[used.block].end_streak();
            let history = &self.memory[used.block].history;
            history.conflicts(&used.range, used.access, |earlier, how, common| {
                if self.failure_at(earlier.point).is_some() {
                    failed = Some(earlier.point);
                } else if explicit && race.is_none() && !is_declared(self, earlier.point) {
                    race = Some(self.race(request, used, earlier, how, common));
                }
            });
        }
        failed.map_or(Ok(()), |point| self.check_point(point))?;
        race.map_or(Ok(()), Err)
    }

    /// Makes an examined request the lane's next command. Says whether a mark should follow it.
    #[inline]
    pub(super) fn commit(&mut self, request: &Request<'_>) -> (Point, bool) {
        let point = self.next_point(request.lane);
        self[request.lane].last_work = point.seq;
        let mut mark = request.long;
        for used in request.uses {
            let block = &mut self.memory[used.block];
            let declared = if block.has_guards() {
                self.lanes[request.lane.0].declared.clone()
            } else {
                Clock::default()
            };
            let record = Record {
                point,
                what: request.what,
                location: request.origin.location,
                declared,
            };
            block.history.add(&used.range, used.access, record);
            if block.wants_mark(used.access) {
                block.eager_marks -= 1;
                mark = true;
            }
            if block.history.is_overgrown() {
                self.compact(used.block);
            }
        }
        (point, mark)
    }

    /// Notes what other code has queued on a lane that takes no call, as it is busy, is capturing or
    /// has failed. Such a lane still reaches its marks.
    pub fn add_foreign_use(
        &mut self,
        lane: LaneId,
        used: &Use,
        what: &'static str,
        origin: Origin,
    ) {
        let point = self.add_marked_point(lane);
        let block = &mut self.memory[used.block];
        block.end_streak();
        if used.access == Access::Read {
            let record = Record {
                point,
                what,
                location: origin.location,
                declared: Clock::default(),
            };
            return block.history.add(&used.range, Access::Read, record);
        }
        // A write would take the place of accesses that it has not been ordered after.
        block.inherited.retain(|earlier| earlier.lane != lane);
        block.inherited.push(point);
    }

    #[cold]
    fn compact(&mut self, block: BlockId) {
        let mut history = std::mem::take(&mut self.memory[block].history);
        history.compact(|point| {
            let mut captures = self.captures.open.iter();
            self.is_observed(point)
                && self.failure_at(point).is_none()
                && captures.all(|capture| capture.before.covers(point))
        });
        self.memory[block].history = history;
    }

    /// Notes that someone is about to wait for an access to `block` at `point`.
    fn expect_waits(&mut self, block: BlockId, point: Point) {
        let overshoots = self
            .mark_for(point)
            .is_some_and(|mark| mark.point.seq > point.seq);
        let block = &mut self.memory[block];
        if overshoots || block.eager_marks > 0 {
            block.eager_marks = EAGER_MARKS;
        }
    }

    /// The work that the host must wait for before it makes this use of pinned memory.
    pub(super) fn host_conflicts(&mut self, used: &Use) -> SmallVec<[Seen; 2]> {
        let mut latest = SmallVec::<[Seen; 2]>::new();
        let history = &self.memory[used.block].history;
        history.conflicts(&used.range, used.access, |earlier, _, _| {
            let point = earlier.point;
            if self.is_observed(point) && self.failure_at(point).is_none() {
                return;
            }
            let seen = || Seen {
                point,
                declared: earlier.declared.clone(),
            };
            match latest
                .iter_mut()
                .find(|other| other.point.lane == point.lane)
            {
                Some(other) if other.point.seq < point.seq => *other = seen(),
                Some(_) => {}
                None => latest.push(seen()),
            }
        });
        latest
            .iter()
            .for_each(|seen| self.expect_waits(used.block, seen.point));
        latest
    }

    /// The end of `lane`, as an event there would cover it.
    pub fn seen_at_end(&self, lane: LaneId) -> Seen {
        Seen {
            point: self.end_of(lane),
            declared: self[lane].declared.clone(),
        }
    }

    /// Notes that a host thread has seen this complete.
    pub fn observe(&mut self, seen: &Seen) {
        if !self.is_observed(seen.point) {
            for point in seen.declared.points().chain([seen.point]) {
                self[point.lane].observed = self[point.lane].observed.max(point.seq);
            }
        }
    }
}

impl Engine {
    /// Adds the waits that [`State::examine`] found missing.
    pub(super) fn infer(self: &Arc<Self>, state: &mut State, request: &Request<'_>, needs: Needs) {
        for Need { point, conflict } in needs {
            if let Some((block, _)) = conflict {
                // A buffer that crosses between streams again is part of a pipeline.
                if std::mem::replace(&mut state.memory[block].has_crossed, true) {
                    state.memory[block].eager_marks = EAGER_MARKS;
                } else {
                    state.expect_waits(block, point);
                }
            }
            let origin = Origin {
                inferred_after: conflict.map(|(_, location)| location),
                ..request.origin
            };
            self.order_after(state, request.lane, point, origin);
        }
    }

    /// Makes `lane` really wait for `point`, unless it already does.
    fn order_after(
        self: &Arc<Self>,
        state: &mut State,
        lane: LaneId,
        point: Point,
        origin: Origin,
    ) {
        if state.precedes(point, lane) {
            return;
        }
        let Some(mark) = state.mark_for(point) else {
            return;
        };
        // Without this mark, a later wait for the lane's earlier work would take this wait on too.
        state.mark_work(lane);
        crate::profile::waited(self, point, state.next_point(lane), &origin);
        state[lane].actual.join(mark.point, &mark.actual);
        let device = state[lane].device;
        if state[point.lane].device == device
            || self.devices[device].info.supports(Capability::PeerWaits)
        {
            state.hold(lane, Command::Wait(mark, origin));
        } else {
            state.hold(
                lane,
                Command::Gate(Arc::new(PeerWait {
                    point: mark.point,
                    origin,
                })),
            );
        }
    }

    /// The program's own wait of `stream` for an event.
    pub fn wait_on_lane(
        self: &Arc<Self>,
        stream: &Stream,
        event: &Seen,
        origin: Origin,
    ) -> Result<()> {
        let lane = stream.0.lane;
        let mut state = self.take_turn(lane, origin)?;
        state.check_lane(lane)?;
        if state.capture_wait(stream, event, origin)? {
            return Ok(());
        }
        state.check_point(event.point)?;
        let before = state[lane].queued;
        self.order_after(&mut state, lane, event.point, origin);
        if !state.is_declared(event.point, lane) {
            // A point stands for one clock, so a wait that the device does not need still takes a number.
            if state[lane].queued == before {
                state.next_point(lane);
            }
            state[lane].declared.join(event.point, &event.declared);
        }
        self.pump(state);
        Ok(())
    }
}
