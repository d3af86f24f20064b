//! The engine's side of a stream, from its creation to the reuse of its place.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use super::capture::Role;
use super::failure::Failure;
use super::{Clock, Engine, Gate, LaneId, Point, State};
use crate::Result;
use crate::backend::{self, Origin, OwnedOp};

/// How many dropped streams of one device keep their lanes only because no host thread has observed
/// their end. Past that the oldest counts as observed, which bounds the width of every clock.
const UNOBSERVED_LANES: usize = 64;

/// How many marks a lane gathers before it looks for complete ones. A driver records a few events
/// that it has used lately faster than many cold ones.
const UNPOLLED_MARKS: usize = 12;

/// A backend event that is, or will be, recorded at a point.
pub(crate) struct Mark {
    pub point: Point,
    /// All that is really ordered before the point.
    pub actual: Clock,
    /// Set when the lane gets here. `None` if the lane is broken, so that the mark never completes.
    pub raw: OnceLock<Option<Box<dyn backend::Event>>>,
}

impl Mark {
    pub fn event(&self) -> Option<&dyn backend::Event> {
        self.raw.get()?.as_deref()
    }
}

pub(super) enum Command {
    Submit(OwnedOp, Origin),
    Record {
        mark: Arc<Mark>,
        timed: bool,
    },
    Wait(Arc<Mark>, Origin),
    Gate(Arc<dyn Gate>),
    /// The stream's last handle is gone.
    Close,
}

#[derive(Default)]
pub(crate) struct Lane {
    pub name: Arc<str>,
    pub device: usize,
    /// `None` once the lane is closed.
    pub(super) raw: Option<Arc<dyn backend::Stream>>,
    pub(super) role: Role,

    // The last command that has reached each stage.
    pub queued: u64,
    pub issued: u64,
    pub completed: u64,
    /// Seen complete by the program, as opposed to the library.
    pub observed: u64,
    /// The last command that was not a wait.
    pub(super) last_work: u64,

    /// What the program has ordered before the lane's next command.
    pub declared: Clock,
    /// What really is ordered before it, with the library's own waits.
    pub actual: Clock,

    /// Marks not known to be complete, in order.
    pub(super) marks: VecDeque<Arc<Mark>>,
    /// How many marks the last poll left, so that polling costs a constant for each mark.
    pub(super) marks_polled: usize,

    /// Commands that the backend has not been given yet, with their numbers.
    pub(super) held: VecDeque<(u64, Command)>,
    /// A thread is calling the backend's stream.
    pub(super) busy: bool,
    /// The gate that the lane stands at.
    pub(super) gate: Option<Arc<dyn Gate>>,

    /// Threads that wait for `busy` to end.
    pub(super) next_in_turn: Vec<Waker>,
    /// Lanes that stand at a wait for one of `marks`.
    pub(super) dependents: Vec<LaneId>,
    /// Threads and futures that wait for a mark, by its number and a number of their own.
    pub(super) waiters: BTreeMap<(u64, u64), Waker>,

    /// One for each of the lane's streams that failed.
    pub(super) failures: Vec<Failure>,
    /// A wait or an event could not be issued, so later marks would prove nothing.
    pub(super) broken: bool,
}

impl Lane {
    /// Whether a command must go to `held`.
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        self.gate.is_some() || !self.held.is_empty()
    }

    /// Whether it has gathered so many marks that it should look for complete ones by itself.
    #[inline]
    pub(super) fn is_crowded(&self) -> bool {
        self.marks.len() > 2 * self.marks_polled + UNPOLLED_MARKS
    }

    fn is_finished(&self) -> bool {
        self.raw.is_none() && self.completed == self.queued && !self.broken
    }

    fn last_marked(&self) -> u64 {
        self.marks
            .back()
            .map_or(self.completed, |mark| mark.point.seq)
    }
}

impl State {
    /// The point after all that `lane` has queued.
    #[inline]
    pub fn end_of(&self, lane: LaneId) -> Point {
        Point {
            lane,
            seq: self[lane].queued,
        }
    }

    /// Numbers the lane's next command.
    #[inline]
    pub(super) fn next_point(&mut self, lane: LaneId) -> Point {
        self[lane].queued += 1;
        self.end_of(lane)
    }

    /// Puts a command at the end of the lane, for [`Engine::pump`] to issue.
    pub(super) fn hold(&mut self, id: LaneId, command: Command) {
        let lane = &mut self.lanes[id.0];
        if !lane.is_held() && !lane.busy {
            self.runnable.push_back(id);
        }
        lane.held.push_back((lane.queued, command));
    }

    /// A mark at the lane's end, which the caller has recorded before the lane goes on.
    #[inline]
    pub(super) fn new_mark(&mut self, lane: LaneId) -> Arc<Mark> {
        let mark = Arc::new(Mark {
            point: self.end_of(lane),
            actual: self[lane].actual.clone(),
            raw: OnceLock::new(),
        });
        self[lane].marks.push_back(mark.clone());
        mark
    }

    fn add_mark(&mut self, lane: LaneId, timed: bool) -> Arc<Mark> {
        let mark = self.new_mark(lane);
        self.hold(
            lane,
            Command::Record {
                mark: mark.clone(),
                timed,
            },
        );
        mark
    }

    /// The first mark at or after `point`, made now if there is none. `None` if `point` is complete.
    pub fn mark_for(&mut self, point: Point) -> Option<Arc<Mark>> {
        if self.is_complete(point) {
            return None;
        }
        let marks = &self[point.lane].marks;
        // A pipeline waits for one of the last few, and a search would visit many cold ones.
        let is_earlier = |mark: &Arc<Mark>| mark.point.seq < point.seq;
        let at = match marks.iter().rev().take(4).position(is_earlier) {
            Some(later) => marks.len() - later,
            None => marks.partition_point(is_earlier),
        };
        let first = marks.get(at).cloned();
        Some(first.unwrap_or_else(|| self.add_mark(point.lane, false)))
    }

    /// Makes sure of a mark between the lane's work so far and its next command.
    pub(super) fn mark_work(&mut self, lane: LaneId) {
        if self[lane].last_marked() < self[lane].last_work {
            self.add_mark(lane, false);
        }
    }

    /// A mark as a command of its own, which also covers what other code has queued on the stream.
    pub(super) fn add_marked_point(&mut self, lane: LaneId) -> Point {
        self.next_point(lane);
        self.add_mark(lane, false).point
    }

    /// A timed mark, as a command of its own.
    pub fn add_timestamp(&mut self, lane: LaneId) -> Arc<Mark> {
        self.next_point(lane);
        self.add_mark(lane, true)
    }

    fn take_lane(&mut self, device: usize) -> LaneId {
        let closed = &self.devices[device].closed;
        let forgotten = closed.len().saturating_sub(UNOBSERVED_LANES);
        let free = |(at, &id): (usize, &LaneId)| {
            self[id].is_finished() && (at < forgotten || self[id].observed == self[id].queued)
        };
        closed
            .iter()
            .enumerate()
            .position(free)
            .and_then(|at| self.devices[device].closed.remove(at))
            .unwrap_or_else(|| {
                self.lanes.push(Lane {
                    device,
                    ..Lane::default()
                });
                LaneId(self.lanes.len() - 1)
            })
    }
}

impl Engine {
    pub fn open_lane(
        self: &Arc<Self>,
        device: usize,
        name: Arc<str>,
        raw: Arc<dyn backend::Stream>,
    ) -> Result<LaneId> {
        // A few at a time is enough: each stream that is opened closes at most once.
        let unfinished: Vec<_> = {
            let state = self.lock();
            let closed = state.devices[device].closed.iter().copied();
            closed
                .filter(|&id| !state[id].is_finished() && !state[id].is_held() && !state[id].broken)
                .take(4)
                .collect()
        };
        unfinished
            .into_iter()
            .for_each(|lane| self.poll_quietly(lane));

        let mut state = self.lock();
        state.check_device(device)?;
        let id = state.take_lane(device);
        // Waits for an observed event are skipped, so all that the last stream's events cover must
        // count as observed along with them.
        let last = state.seen_at_end(id);
        state.observe(&last);
        let lane = &mut state[id];
        if let Some(failure) = lane.failures.last_mut() {
            failure.until = failure.until.min(lane.queued);
        }
        // The new stream starts at a point of its own, which has no part in the last one's failure.
        let start = lane.queued + 1;
        (lane.queued, lane.issued, lane.completed, lane.observed) = (start, start, start, start);
        (lane.name, lane.raw) = (name, Some(raw));
        (lane.declared, lane.actual, lane.role) = Default::default();
        Ok(id)
    }

    pub fn close_lane(self: &Arc<Self>, lane: LaneId) {
        let mut state = self.lock();
        let end = state.end_of(lane);
        state.mark_for(end);
        state.hold(lane, Command::Close);
        let device = state[lane].device;
        state.devices[device].closed.push_back(lane);
        self.pump(state);
    }
}
