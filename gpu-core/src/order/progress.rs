//! How the host learns that work is complete: by polling, or by blocking.

use std::cell::Cell;
use std::fmt::Write;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::completion::Waiter;
use super::failure::quietly;
use super::lane::Command;
use super::{Clock, Engine, LaneId, Mark, Point, Seen, State};
use crate::Result;
use crate::backend::{Blocked, Origin};
use crate::error::error;

thread_local! {
    /// The engine and the point of the host function that this thread is running.
    static HOLDING: Cell<Option<(*const Engine, Point)>> = const { Cell::new(None) };
}

impl State {
    /// Takes in that `mark` is complete, and with it all that was ordered before it.
    pub(super) fn complete(&mut self, mark: &Mark) {
        if self.is_complete(mark.point) {
            return;
        }
        for point in mark.actual.points().chain([mark.point]) {
            let lane = &mut self[point.lane];
            if lane.completed < point.seq {
                lane.completed = point.seq;
                let done = lane
                    .marks
                    .partition_point(|mark| mark.point.seq <= point.seq);
                lane.marks.drain(..done);
                lane.marks_polled = lane.marks_polled.min(lane.marks.len());
                self.wake_waiters(point.lane, 0..=point.seq);
            }
        }
    }

    pub(super) fn wake_waiters(&mut self, lane: LaneId, seqs: RangeInclusive<u64>) {
        while let Some((&key, _)) = self[lane]
            .waiters
            .range((*seqs.start(), 0)..=(*seqs.end(), u64::MAX))
            .next()
        {
            let waker = self[lane].waiters.remove(&key);
            self.wake(waker);
        }
    }
}

impl Engine {
    /// The mark to wait for to know that `point` is complete, or `None` if that is known.
    pub(super) fn mark_to_await(self: &Arc<Self>, point: Point) -> Result<Option<Arc<Mark>>> {
        let mut state = self.lock();
        state.check_point(point)?;
        let mark = state.mark_for(point);
        self.pump(state);
        Ok(mark)
    }

    /// Takes in the backend's answer about `mark`, and says whether `point` has a good result.
    pub(super) fn conclude(
        self: &Arc<Self>,
        point: Point,
        mark: &Mark,
        done: Result<bool>,
    ) -> Result<bool> {
        let mut state = self.lock();
        match &done {
            Ok(true) => state.complete(mark),
            Err(error) if error.is_fatal() => {
                let device = state[point.lane].device;
                state.lose(device, error);
            }
            _ => {}
        }
        state.check_point(point)?;
        done
    }

    /// Whether `point` is complete. Never blocks.
    pub fn is_done(self: &Arc<Self>, point: Point) -> Result<bool> {
        self.scheduler.checkpoint();
        let Some(mark) = self.mark_to_await(point)? else {
            return Ok(true);
        };
        self.conclude(
            point,
            &mark,
            mark.event().map_or(Ok(false), |event| event.is_done()),
        )
    }

    /// Blocks until `point` is complete. The program learns no order from it.
    pub fn wait_for(self: &Arc<Self>, point: Point, origin: Origin) -> Result<()> {
        self.wait_unless_held(point, origin, None).map(drop)
    }

    /// Blocks until `seen` is complete, on the program's behalf.
    pub fn observe(self: &Arc<Self>, seen: &Seen, origin: Origin) -> Result<()> {
        self.wait_for(seen.point, origin)?;
        self.lock().observe(seen);
        Ok(())
    }

    /// Like [`wait_for`](Self::wait_for), but returns `false` if `point` is still held at `deadline`.
    pub fn wait_unless_held(
        self: &Arc<Self>,
        point: Point,
        origin: Origin,
        deadline: Option<Duration>,
    ) -> Result<bool> {
        self.scheduler.checkpoint();
        let Some(mark) = self.mark_to_await(point)? else {
            return Ok(true);
        };
        let _blocked = crate::profile::blocked(self, point, &origin);
        if mark.raw.get().is_none() && !self.wait_until_recorded(point, &mark, origin, deadline)? {
            return Ok(false);
        }
        let unrecorded = || Err(error!(Other, "the stream has failed"));
        self.conclude(
            point,
            &mark,
            mark.event()
                .map_or_else(unrecorded, |event| event.wait().map(|()| true)),
        )
    }

    fn wait_until_recorded(
        self: &Arc<Self>,
        point: Point,
        mark: &Mark,
        origin: Origin,
        deadline: Option<Duration>,
    ) -> Result<bool> {
        self.check_not_holding(point, &mark.actual, origin)?;
        let mut waiter = Waiter::new(self.clone(), point.lane);
        let explain = || self.explain(point);
        let recorded = self.scheduler.block(
            &Blocked::new(origin, &explain).until(deadline),
            &mut |waker| {
                let mut state = self.lock();
                let ready = mark.raw.get().is_some() || state.failure_at(point).is_some();
                if !ready {
                    waiter.enlist(&mut state, mark, waker);
                }
                ready
            },
        )?;
        self.lock().check_point(point)?;
        Ok(recorded)
    }

    /// Refuses a wait for `point`, which comes after `actual`, by a host function that holds it back.
    pub fn check_not_holding(&self, point: Point, actual: &Clock, origin: Origin) -> Result<()> {
        if let Some((engine, held)) = HOLDING.get()
            && std::ptr::eq(engine, self)
            && (actual.covers(held) || (held.lane == point.lane && held.seq <= point.seq))
        {
            return Err(error!(
                Deadlock,
                "a host function waits at {} for work that is queued behind it\n\
                 help: wait outside the function, or reach pinned memory through `host_fn_with`",
                origin.location,
            ));
        }
        Ok(())
    }

    /// Runs a host function that holds its lane at `point`, so that waits for later work are refused.
    pub fn holding<R>(&self, point: Point, function: impl FnOnce() -> R) -> R {
        let outer = HOLDING.replace(Some((self, point)));
        let result = quietly(function);
        HOLDING.set(outer);
        result
    }

    /// Learns how far `lane` has got, in a number of queries that is logarithmic in its marks.
    pub(super) fn poll(self: &Arc<Self>, lane: LaneId) -> Result<()> {
        let mut stride = 0;
        loop {
            let state = self.lock();
            let marks = &state[lane].marks;
            let Some(mark) = marks.get(stride).or(marks.back()).cloned() else {
                return Ok(());
            };
            let device = state[lane].device;
            drop(state);
            match mark.event().map_or(Ok(false), |event| event.is_done()) {
                Ok(true) => {
                    self.lock().complete(&mark);
                    stride = 2 * stride + 1;
                }
                Ok(false) if stride == 0 => return Ok(()),
                Ok(false) => stride = 0,
                Err(error) => {
                    if error.is_fatal() {
                        self.lock().lose(device, &error);
                    }
                    return Err(error);
                }
            }
        }
    }

    /// Lets go of a crowded lane's complete marks. A device that keeps up has passed all but the last
    /// few, and one query then settles those of the lanes that it waited for as well.
    pub(super) fn thin_marks(self: &Arc<Self>, lane: LaneId) {
        const IN_FLIGHT: usize = 4;
        // Otherwise this is a binary search among the first `unknown`, from which complete ones go.
        let mut unknown = self.lock()[lane].marks.len().saturating_sub(IN_FLIGHT);
        let mut count = unknown;
        while count > 0 {
            let Some(mark) = self.lock()[lane].marks.get(count - 1).cloned() else {
                return;
            };
            match mark.event().map_or(Ok(false), |event| event.is_done()) {
                Ok(true) => {
                    self.lock().complete(&mark);
                    unknown -= count;
                }
                Ok(false) => unknown = count - 1,
                Err(_) => return self.poll_quietly(lane),
            }
            count = unknown.div_ceil(2);
        }
    }

    /// Polls for the library's own ends. An error comes again when the program asks.
    pub fn poll_quietly(self: &Arc<Self>, lane: LaneId) {
        let _ = self.poll(lane);
    }

    /// The chain of waits that keeps `point` from completing.
    pub fn explain(&self, point: Point) -> String {
        let mut text = String::new();
        let mut visited = Vec::new();
        let mut next = Some(point);
        while let Some(Point { lane: id, .. }) = next.take() {
            let state = self.lock();
            let lane = &state[id];
            let _ = write!(text, "stream {:?} of device {}", lane.name, lane.device);
            if visited.contains(&id) {
                break;
            }
            visited.push(id);
            let reason;
            (reason, next) = match (lane.gate.clone(), lane.held.front()) {
                (Some(gate), _) => {
                    drop(state);
                    gate.explain()
                }
                (None, Some((_, Command::Wait(mark, origin)))) => {
                    let inferred = if origin.inferred_after.is_some() {
                        "inferred "
                    } else {
                        ""
                    };
                    (
                        format!("the {inferred}wait at {}", origin.location),
                        Some(mark.point),
                    )
                }
                (None, _) => break,
            };
            let _ = write!(text, "\n  which is held by {reason}");
            if next.is_some() {
                text.push_str("\n  which waits for ");
            }
        }
        text
    }
}
