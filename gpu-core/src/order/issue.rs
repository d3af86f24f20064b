//! Hands commands to the backend: at once if their lane is free, and else when it becomes so.

use std::sync::Arc;

use super::capture::Role;
use super::lane::Command;
use super::tracker::Needs;
use super::{Engine, Gate, LaneId, Locked, Mark, Passage, Point, Request, State};
use crate::backend::{self, Blocked, Op, Origin};
use crate::error::error;
use crate::graph::script::Work;
use crate::lock::lock;
use crate::{Result, profile};

impl Engine {
    /// Locks the state at a moment when no other thread is calling the lane's stream.
    #[inline]
    pub fn take_turn(&self, lane: LaneId, origin: Origin) -> Result<Locked<'_>> {
        self.scheduler.checkpoint();
        let state = self.lock();
        if state[lane].busy {
            self.wait_for_turn(state, lane, origin)
        } else {
            Ok(state)
        }
    }

    #[cold]
    fn wait_for_turn<'a>(
        &'a self,
        mut state: Locked<'a>,
        lane: LaneId,
        origin: Origin,
    ) -> Result<Locked<'a>> {
        while state[lane].busy {
            let name = state[lane].name.clone();
            drop(state);
            let explain = || format!("its turn on stream {name:?}");
            self.scheduler
                .block(&Blocked::new(origin, &explain), &mut |waker| {
                    let mut state = self.lock();
                    let lane = &mut state[lane];
                    if lane.busy {
                        lane.next_in_turn.push(waker.clone());
                    }
                    !lane.busy
                })?;
            state = self.lock();
        }
        Ok(state)
    }

    /// Checks `request` and gives its lane the waits that it lacks. The caller commits it before it
    /// releases the lock, and issues any waits that are left. A lane that is capturing is left to it.
    #[inline]
    pub(super) fn admit(self: &Arc<Self>, request: &Request<'_>) -> Result<Locked<'_>> {
        loop {
            let mut state = self.take_turn(request.lane, request.origin)?;
            if matches!(state[request.lane].role, Role::Captured(..)) {
                return Ok(state);
            }
            let mut needs = Needs::new();
            state.examine(request, &mut needs)?;
            if !needs.is_empty() {
                self.infer(&mut state, request, needs);
            }
            if request.long {
                state.mark_work(request.lane);
            }
            if state.runnable.is_empty() || state.lacks_only_free_waits(request.lane) {
                return Ok(state);
            }
            // Issuing these first leaves the lane free, so the request need not be copied and held.
            self.pump(state);
        }
    }

    /// Queues `ops` as one command on the lane whose stream is `raw`.
    ///
    /// # Safety
    ///
    /// `ops` are valid for `raw` as [`backend::Stream::submit`] demands, order and lifetime aside,
    /// and `request.uses` covers every byte that they touch.
    #[inline(always)]
    pub unsafe fn submit(
        self: &Arc<Self>,
        raw: &dyn backend::Stream,
        request: &Request<'_>,
        ops: &[Op<'_>],
    ) -> Result<Point> {
        self.scheduler.checkpoint();
        // The short path defers nothing, so it does without the engine's own guard.
        let plain = lock(&self.state).commit_if_plain(request);
        let Some(point) = plain else {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.submit_or_hold(raw, request, ops) };
        };
        // SAFETY: the caller vouches for the operations. The lane has issued the waits that order
        // them, their uses are on record so that the pool keeps the memory, and `busy` keeps other
        // threads off the stream.
        let outcome = ops
            .iter()
            .try_for_each(|op| unsafe { profile::submit(self, point, raw, op, &request.origin) });

        let mut state = lock(&self.state);
        let lane = &mut state[point.lane];
        lane.issued = point.seq;
        if outcome.is_ok() && lane.held.is_empty() && lane.next_in_turn.is_empty() {
            lane.busy = false;
            return Ok(point);
        }
        drop(state);
        self.hand_on(point, outcome)
    }

    /// Issues any request, or keeps it for later.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline(never)]
    unsafe fn submit_or_hold(
        self: &Arc<Self>,
        raw: &dyn backend::Stream,
        request: &Request<'_>,
        ops: &[Op<'_>],
    ) -> Result<Point> {
        let lane = request.lane;
        let mut state = self.admit(request)?;
        if state[lane].role != Role::Direct {
            let work = || Work::Ops(ops.iter().map(Into::into).collect());
            return self.capture_call(&mut state, request, work);
        }
        if !state[lane].is_held() || !state.runnable.is_empty() {
            // SAFETY: the caller's promise is the same, and `admit` leaves only free waits runnable.
            return unsafe { self.submit_in_turn(state, raw, request, ops) };
        }
        let (point, mark) = state.commit(request);
        for op in ops {
            state.hold(lane, Command::Submit(op.into(), request.origin));
        }
        if mark {
            state.mark_work(lane);
        }
        Ok(point)
    }

    /// Ends a turn that has failed, or behind which commands or threads are waiting.
    #[inline(never)]
    fn hand_on(self: &Arc<Self>, point: Point, outcome: Result<()>) -> Result<Point> {
        let mut state = self.lock();
        if let Err(error) = &outcome {
            state.backend_failed(point, error);
        }
        self.leave_turn(state, point, outcome)
    }

    /// Ends the turn that issued `point`, whose `outcome` the state has taken in.
    #[inline]
    pub(super) fn leave_turn<'a>(
        self: &'a Arc<Self>,
        mut state: Locked<'a>,
        point: Point,
        outcome: Result<()>,
    ) -> Result<Point> {
        let outcome = outcome.map_err(|error| state.check_point(point).err().unwrap_or(error));
        if state[point.lane].is_held() {
            state.runnable.push_back(point.lane);
        }
        state.end_turn(point.lane);
        self.pump(state);
        outcome.map(|()| point)
    }

    /// Queues a gate. `gate` learns the point just before it, for which there is a mark if it asks
    /// to `settle`, and runs under the lock: once it is called, the request has been accepted.
    pub fn submit_gate(
        self: &Arc<Self>,
        request: &Request<'_>,
        settle: bool,
        gate: impl FnOnce(Point) -> Arc<dyn Gate>,
    ) -> Result<Point> {
        let mut state = self.admit(request)?;
        if state[request.lane].role != Role::Direct {
            return Err(state.uncapturable(request.lane, request.what, request.origin));
        }
        let before = state.end_of(request.lane);
        // Nobody who needs only the earlier work must be made to wait for the gate.
        state.mark_work(request.lane);
        if settle {
            state.mark_for(before);
        }
        let (point, mark) = state.commit(request);
        state.hold(request.lane, Command::Gate(gate(before)));
        if mark {
            state.mark_work(request.lane);
        }
        self.pump(state);
        Ok(point)
    }

    /// Issues every held command that has become free to run, and releases the lock.
    #[inline]
    pub fn pump<'a>(self: &'a Arc<Self>, mut state: Locked<'a>) {
        while let Some(lane) = state.runnable.pop_front() {
            // The thread that is busy with a lane looks at it again before it leaves.
            if !state[lane].busy {
                state = self.drain(state, lane);
            }
        }
    }

    fn drain<'a>(self: &'a Arc<Self>, mut state: Locked<'a>, lane: LaneId) -> Locked<'a> {
        let Some(raw) = state[lane].raw.clone() else {
            return state;
        };
        state[lane].busy = true;
        while let Some((point, command)) = state.next_free_command(lane) {
            let failure = state.failure_at(point).cloned();
            match command {
                Command::Submit(op, origin) => {
                    drop(state);
                    let outcome = failure.is_none().then(|| {
                        // SAFETY: the caller of `submit` vouched for the operation, all commands before
                        // it have been issued, and `busy` keeps other threads off the stream.
                        op.with(|op| unsafe { profile::submit(self, point, &*raw, op, &origin) })
                    });
                    drop(op);
                    state = self.lock();
                    if let Some(Err(error)) = outcome {
                        state.backend_failed(point, &error);
                    }
                }
                Command::Record { mark, timed } => state = self.record(state, &*raw, &mark, timed),
                // A failed lane still waits and records, so that the pool learns when its memory is free.
                Command::Wait(mark, origin) => {
                    drop(state);
                    let unrecorded =
                        || Err(error!(Other, "the stream that was waited for has failed"));
                    let outcome = mark
                        .event()
                        .map_or_else(unrecorded, |event| raw.wait(event, &origin));
                    state = self.lock();
                    if let Err(error) = outcome {
                        state.break_lane(point, &error);
                    }
                }
                Command::Gate(gate) => {
                    state[lane].gate = Some(gate.clone());
                    drop(state);
                    gate.reached(Passage::new(self.clone(), point, raw.clone(), failure));
                    state = self.lock();
                    continue;
                }
                Command::Close => state[lane].raw = None,
            }
            // The operations of one request share a number.
            if !matches!(state[lane].held.front(), Some((seq, Command::Submit(..))) if *seq == point.seq)
            {
                state[lane].issued = point.seq;
            }
        }
        if state[lane].raw.is_none() {
            state.discard(raw);
        }
        state.end_turn(lane);
        state
    }

    fn record<'a>(
        self: &'a Arc<Self>,
        state: Locked<'a>,
        raw: &dyn backend::Stream,
        mark: &Mark,
        timed: bool,
    ) -> Locked<'a> {
        let id = mark.point.lane;
        let (broken, crowded) = (state[id].broken, state[id].is_crowded());
        drop(state);
        if crowded {
            self.thin_marks(id);
        }
        let outcome = (!broken)
            .then(|| if timed { raw.timestamp() } else { raw.record() })
            .transpose();

        let mut state = self.lock();
        state.publish(mark, outcome, crowded);
        state
    }
}

impl Passage {
    /// Records the mark that follows a gate whose request was `long`, for a gate that has put work on
    /// the stream and wants to know when that ends.
    pub fn record_mark(&self) -> Result<Arc<Mark>> {
        let mut state = self.engine.lock();
        let held = &mut state[self.point.lane].held;
        if let Some((_, Command::Record { mark, timed: false })) = held.front()
            && mark.point == self.point
        {
            let mark = mark.clone();
            held.pop_front();
            state = self.engine.record(state, &*self.raw, &mark, false);
            if mark.event().is_some() {
                return Ok(mark);
            }
        }
        state.check_point(self.point)?;
        Err(error!(Other, "the stream has failed"))
    }
}

impl State {
    /// Takes in the backend's event for `mark`, and frees those who wait for one. `polled` says that
    /// the lane has just been.
    #[inline]
    pub(super) fn publish(
        &mut self,
        mark: &Mark,
        event: Result<Option<Box<dyn backend::Event>>>,
        polled: bool,
    ) {
        let id = mark.point.lane;
        if polled {
            self[id].marks_polled = self[id].marks.len();
        }
        let event = event.unwrap_or_else(|error| {
            let seq = self[id].completed + 1;
            self.break_lane(Point { lane: id, seq }, &error);
            None
        });
        mark.raw.get_or_init(|| event);
        if !self[id].dependents.is_empty() {
            let dependents = std::mem::take(&mut self[id].dependents);
            self.runnable.extend(dependents);
        }
        if !self[id].waiters.is_empty() {
            self.wake_waiters(id, mark.point.seq..=mark.point.seq);
        }
    }

    fn next_free_command(&mut self, lane: LaneId) -> Option<(Point, Command)> {
        if self[lane].gate.is_some() {
            return None;
        }
        if let (_, Command::Wait(mark, _)) = self[lane].held.front()?
            && mark.raw.get().is_none()
        {
            let other = mark.point.lane;
            if !self[other].dependents.contains(&lane) {
                self[other].dependents.push(lane);
            }
            return None;
        }
        self[lane]
            .held
            .pop_front()
            .map(|(seq, command)| (Point { lane, seq }, command))
    }

    #[inline]
    fn end_turn(&mut self, lane: LaneId) {
        self[lane].busy = false;
        if !self[lane].next_in_turn.is_empty() {
            let next = std::mem::take(&mut self[lane].next_in_turn);
            self.wake(next);
        }
    }

    pub(super) fn break_lane(&mut self, point: Point, error: &crate::Error) {
        self[point.lane].broken = true;
        self.backend_failed(point, error);
    }
}
