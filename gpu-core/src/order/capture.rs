//! Which streams are capturing, and the rules between a capture and the work outside it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::history::Record;
use super::recording::Recording;
use super::{Engine, LaneId, Point, Request, Seen, State, Use, Waits};
use crate::backend::{Access, Origin};
use crate::error::error;
use crate::graph::script::{Call, Script, Work};
use crate::memory::allocation::Allocation;
use crate::{Error, Result, Stream};

/// Points from this number on stand for captured calls and events, which never come to run.
const CAPTURED: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaptureId(u64);

/// What becomes of a lane's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    #[default]
    Direct,
    /// They are recorded, as this branch.
    Captured(CaptureId, LaneId),
    /// They are refused: the stream was lent to a capture that has ended.
    Spent,
}

#[derive(Default)]
pub(super) struct Captures {
    pub open: Vec<Recording>,
    /// How many captures and captured events there have been.
    made: u64,
}

impl Point {
    #[inline]
    pub(super) fn is_captured(self) -> bool {
        self.seq >= CAPTURED
    }
}

#[cold]
pub(super) fn awaited_in_capture() -> Error {
    error!(
        Capture,
        "the host cannot wait for captured work, which runs only when its graph is replayed\n\
         help: sync, or record an event, after `replay`"
    )
}

impl State {
    /// The place among the open captures of the one that `lane` is in, and its branch there.
    fn branch_of(&self, lane: LaneId) -> Option<(usize, LaneId)> {
        let Role::Captured(id, branch) = self[lane].role else {
            return None;
        };
        let at = self.captures.open.iter().position(|open| open.id == id)?;
        Some((at, branch))
    }

    fn captured_point(&mut self, lane: LaneId) -> Point {
        self.captures.made += 1;
        let seq = CAPTURED + self.captures.made;
        Point { lane, seq }
    }

    #[cold]
    pub(super) fn spent(&self, lane: LaneId) -> Error {
        error!(
            Capture,
            "this handle to stream {:?} was lent to a capture that has ended\n\
             help: use the stream that `capture` was called on",
            self[lane].name
        )
    }

    /// The refusal of a call that a capturing stream cannot record.
    #[cold]
    pub(super) fn uncapturable(&self, lane: LaneId, what: &str, origin: Origin) -> Error {
        error!(
            Capture,
            "the {what} at {} cannot be part of a graph, and stream {:?} is capturing\n\
             help: make this call before or after `replay`; to bring values back, capture a `copy` to `Pinned` memory",
            origin.location,
            self[lane].name,
        )
    }

    /// Checks that `lane` is in no capture but that of `leader`.
    pub fn check_may_follow(&self, lane: LaneId, leader: LaneId, origin: Origin) -> Result<()> {
        let capture = |lane| self.branch_of(lane).map(|(at, _)| at);
        match capture(lane).filter(|&at| Some(at) != capture(leader)) {
            Some(at) => Err(self.taken(lane, at, origin)),
            None => Ok(()),
        }
    }

    fn taken(&self, lane: LaneId, capture: usize, origin: Origin) -> Error {
        error!(
            Capture,
            "the call at {} needs stream {:?}, which is in the capture that began at {}\n\
             help: let that capture end first, or use another stream",
            origin.location,
            self[lane].name,
            self.captures.open[capture].origin.location,
        )
    }

    /// Refuses a use that runs now, if it conflicts with a call that has been captured.
    pub(super) fn check_outside(&self, used: &Use, what: &str, origin: Origin) -> Result<()> {
        for capture in &self.captures.open {
            let mut found = None;
            capture.conflicts(used, |inside, _, _| {
                found = Some((inside.what, inside.location));
            });
            if let Some(inside) = found {
                return Err(self.crossing(used, inside, (what, origin.location)));
            }
        }
        Ok(())
    }

    /// Refuses a call for the capture that `member` is in, if it conflicts with work that has been
    /// queued outside since that began.
    pub fn examine_for_capture(&mut self, member: LaneId, request: &Request<'_>) -> Result<()> {
        let Some((at, _)) = self.branch_of(member) else {
            return Err(self.spent(member));
        };
        for used in request.uses {
            self.memory[used.block].end_streak();
            let (before, mut found) = (&self.captures.open[at].before, None);
            let history = &self.memory[used.block].history;
            history.conflicts(&used.range, used.access, |outside, _, _| {
                if !before.covers(outside.point) {
                    found = Some((outside.what, outside.location));
                }
            });
            if let Some(outside) = found {
                let inside = (request.what, request.origin.location);
                return Err(self.crossing(used, inside, outside));
            }
        }
        Ok(())
    }

    fn crossing(
        &self,
        used: &Use,
        inside: (&str, impl std::fmt::Display),
        outside: (&str, impl std::fmt::Display),
    ) -> Error {
        error!(
            Capture,
            "work inside and outside a capture conflicts on {}\n  \
             captured:     {} at {}\n  \
             not captured: {} at {}\n\
             only the first would be part of each replay\n\
             help: make the second before or after the capture, or on a stream that has joined it",
            self.memory[used.block],
            inside.0,
            inside.1,
            outside.0,
            outside.1,
        )
    }

    /// The branches whose calls `request` conflicts with but is not ordered after, with how far.
    fn unordered(&self, at: usize, branch: LaneId, request: &Request<'_>) -> Result<Vec<Point>> {
        let capture = &self.captures.open[at];
        let (mut points, mut race) = (Vec::new(), None);
        for used in request.uses {
            capture.conflicts(used, |earlier, how, common| {
                if capture.is_declared(earlier.point, branch) {
                    return;
                }
                points.push(earlier.point);
                if request.waits == Waits::Explicit && race.is_none() {
                    let lane = capture.stream(earlier.point.lane).0.lane;
                    let point = Point { lane, seq: 0 };
                    let earlier = Record {
                        point,
                        ..earlier.clone()
                    };
                    race = Some(self.race(request, used, &earlier, how, common));
                }
            });
        }
        race.map_or(Ok(points), Err)
    }

    /// The event that `lane` records, if it is capturing.
    pub fn capture_event(
        &mut self,
        lane: LaneId,
        timed: bool,
        origin: Origin,
    ) -> Result<Option<Seen>> {
        let Some((at, branch)) = self.branch_of(lane) else {
            return Ok(None);
        };
        if timed {
            return Err(self.uncapturable(lane, "timestamp", origin));
        }
        let point = self.captured_point(lane);
        self.captures.open[at].record(branch, point.seq, origin);
        Ok(Some(Seen {
            point,
            declared: Default::default(),
        }))
    }

    /// Records the wait of `stream` for `event`, and says so, if either belongs to a capture.
    pub(super) fn capture_wait(
        &mut self,
        stream: &Stream,
        event: &Seen,
        origin: Origin,
    ) -> Result<bool> {
        let lane = stream.0.lane;
        let member = self.branch_of(lane);
        if !event.point.is_captured() {
            let Some((at, branch)) = member else {
                return Ok(false);
            };
            self.check_point(event.point)?;
            if !self.is_observed(event.point) {
                self.captures.open[at].wait(branch, event, origin);
            }
            return Ok(true);
        }
        let mut open = self.captures.open.iter();
        let Some(at) = open.position(|open| open.has_event(event.point.seq)) else {
            return Err(error!(
                Capture,
                "the wait at {} is for an event of a capture that has ended\n\
                 help: record an event after `replay`",
                origin.location
            ));
        };
        let branch = match member {
            Some((theirs, _)) if theirs != at => return Err(self.taken(lane, theirs, origin)),
            Some((_, branch)) => branch,
            None => self.captures.open[at].add_branch(stream, origin),
        };
        self[lane].role = Role::Captured(self.captures.open[at].id, branch);
        self.captures.open[at].join(branch, event.point.seq, origin);
        Ok(true)
    }
}

impl Engine {
    #[inline]
    pub fn is_capturing(&self, lane: LaneId) -> bool {
        self.open_captures.load(Ordering::Relaxed) > 0
            && matches!(self.lock()[lane].role, Role::Captured(..))
    }

    /// Begins a capture on `lent`, a new stream that stands in for the one on `lane`.
    pub fn begin_capture(&self, lane: LaneId, lent: &Stream, origin: Origin) -> Result<CaptureId> {
        let mut state = self.lock();
        state.check_lane(lane)?;
        if let Some((at, _)) = state.branch_of(lane) {
            return Err(state.taken(lane, at, origin));
        }
        state.captures.made += 1;
        let id = CaptureId(state.captures.made);
        let before = state.lanes.iter().map(|lane| lane.queued).collect();
        let mut capture = Recording::new(id, origin, before, state.end_of(lane));
        state[lent.0.lane].role = Role::Captured(id, capture.add_branch(lent, origin));
        state.captures.open.push(capture);
        self.open_captures.fetch_add(1, Ordering::Relaxed);
        Ok(id)
    }

    /// Frees the capture's streams, and gives what it recorded.
    pub fn end_capture(&self, id: CaptureId) -> Result<Script> {
        let mut state = self.lock();
        let Some(at) = state.captures.open.iter().position(|open| open.id == id) else {
            return Err(error!(Capture, "the capture has ended"));
        };
        let capture = state.captures.open.remove(at);
        self.open_captures.fetch_sub(1, Ordering::Relaxed);
        for (branch, stream) in capture.streams().enumerate() {
            state[stream.0.lane].role = if branch == 0 {
                Role::Spent
            } else {
                Role::Direct
            };
        }
        let bypassed = state[capture.original.lane].last_work > capture.original.seq;
        drop(state);
        capture.finish(bypassed)
    }

    /// Scratch memory of at least `bytes`, other than `taken`, that an earlier captured launch of
    /// `lane` has used.
    pub fn captured_scratch(
        self: &Arc<Self>,
        lane: LaneId,
        bytes: usize,
        taken: &[Allocation],
    ) -> Option<Allocation> {
        let mut state = self.lock();
        let (at, branch) = state.branch_of(lane)?;
        let blocks = state.captures.open[at].scratch(branch).clone();
        let is_free = |id: &_| taken.iter().all(|other| other.id != *id);
        let fits = |&id: &_| state.memory[id].bytes >= bytes;
        let id = blocks.into_iter().filter(is_free).find(fits)?;
        Some(Allocation::sharing(self, &mut state, id))
    }

    /// Offers the scratch memory of a captured launch to the later launches of `lane`.
    pub fn share_scratch(&self, lane: LaneId, memory: &[Allocation]) {
        let mut state = self.lock();
        let Some((at, branch)) = state.branch_of(lane) else {
            return;
        };
        let capture = &mut state.captures.open[at];
        for id in memory.iter().map(|memory| memory.id) {
            if capture.keeps(id) && !capture.scratch(branch).contains(&id) {
                capture.scratch(branch).push(id);
            }
        }
    }

    /// Makes the capture that `lane` is in end with `error`, as it holds only part of a call.
    pub fn spoil_capture(&self, lane: LaneId, error: &Error) {
        let mut state = self.lock();
        if let Some((at, _)) = state.branch_of(lane) {
            state.captures.open[at].spoiled.get_or_insert(error.clone());
        }
    }

    /// Records a call of a capturing stream. The point that it gives is never issued.
    pub fn capture_call(
        self: &Arc<Self>,
        state: &mut State,
        request: &Request<'_>,
        work: impl FnOnce() -> Work,
    ) -> Result<Point> {
        let lane = request.lane;
        state.check_lane(lane)?;
        let Some((at, branch)) = state.branch_of(lane) else {
            return Err(state.spent(lane));
        };
        if !request.capturable {
            return Err(state.taken(lane, at, request.origin));
        }
        let blocks = || {
            request
                .uses
                .iter()
                .map(|used| (used, &state.memory[used.block]))
        };
        // The library's own pinned memory is written only for the host to read at once.
        if blocks().any(|(used, block)| block.is_staging() && used.access == Access::Write) {
            return Err(state.uncapturable(lane, request.what, request.origin));
        }
        let guarded = blocks().filter(|(_, block)| block.has_guards());
        let guarded: Vec<_> = guarded.map(|(used, _)| used.clone()).collect();
        let crosses =
            blocks().any(|(_, block)| !block.is_pinned() && block.device() != state[lane].device);
        state.examine_for_capture(lane, request)?;
        let unordered = state.unordered(at, branch, request)?;

        for used in request.uses {
            if !state.captures.open[at].keeps(used.block) {
                let kept = self.keep(state, used.block);
                state.captures.open[at].keep(kept);
            }
        }
        let call = Call {
            what: request.what,
            origin: request.origin.captured(),
            long: request.long,
            uses: request.uses.to_vec(),
            work: work(),
        };
        state.captures.open[at].add(branch, call, &unordered, guarded, crosses);
        Ok(state.captured_point(lane))
    }

    /// Lets open captures use what `made` covers, as if it had been queued before they began. This
    /// is for data that never changes again.
    pub fn predate_captures(&self, made: &Seen) {
        for capture in &mut self.lock().captures.open {
            capture.before.join(made.point, &made.declared);
        }
    }
}
