//! A call's waits, its operations and the mark after them, issued in one turn on the stream.
//!
//! A pipeline across streams has all three in every call. Passing each through the held queue would
//! take the lock ten times, and this takes it twice.

use std::sync::Arc;

use smallvec::SmallVec;

use super::lane::Command;
use super::{Engine, LaneId, Locked, Mark, Point, Request, State, Use};
use crate::backend::{self, Op, Origin};
use crate::{Result, profile};

/// Waits for recorded marks, with their numbers, which a lane issues next.
type FreeWaits = SmallVec<[(u64, Arc<Mark>, Origin); 2]>;

impl State {
    /// Whether all that is left to issue anywhere is waits of `lane` that are free to go.
    #[inline]
    pub(super) fn lacks_only_free_waits(&self, lane: LaneId) -> bool {
        let is_free = |(_, command): &(u64, Command)| match command {
            Command::Wait(mark, _) => mark.event().is_some(),
            _ => false,
        };
        self.runnable.len() == 1
            && self.runnable[0] == lane
            && self[lane].gate.is_none()
            && self[lane].held.iter().all(is_free)
    }
}

impl Engine {
    /// Commits an admitted request and issues it, on a lane that holds at most free waits.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline]
    pub(super) unsafe fn submit_in_turn<'a>(
        self: &'a Arc<Self>,
        mut state: Locked<'a>,
        raw: &dyn backend::Stream,
        request: &Request<'_>,
        ops: &[Op<'_>],
    ) -> Result<Point> {
        let (lane, mut waits) = (request.lane, FreeWaits::new());
        state.runnable.clear();
        while let Some((seq, Command::Wait(mark, origin))) = state[lane].held.pop_front() {
            waits.push((seq, mark, origin));
        }
        let (point, mut wants_mark) = state.commit(request);
        // Whoever reads a pipeline's buffer is waited for in turn, before its next write.
        let is_piped = |used: &Use| state.memory[used.block].eager_marks > 0;
        wants_mark |= !waits.is_empty() && request.uses.iter().any(is_piped);
        state[lane].busy = true;
        let mark = wants_mark.then(|| state.new_mark(lane));
        let crowded = wants_mark && state[lane].is_crowded();
        drop(state);

        let waited = waits.iter().try_for_each(|(seq, mark, origin)| {
            let waited = mark.event().map_or(Ok(()), |event| raw.wait(event, origin));
            waited.map_err(|error| (Point { lane, seq: *seq }, error))
        });
        let mut submitted = Ok(());
        if waited.is_ok() {
            // SAFETY: the caller vouches for the operations. The waits that order them have just been
            // issued, their uses are on record, and `busy` keeps other threads off the stream.
            submitted = ops.iter().try_for_each(|op| unsafe {
                profile::submit(self, point, raw, op, &request.origin)
            });
        }
        let event = (mark.is_some() && waited.is_ok()).then(|| raw.record());
        if crowded {
            self.thin_marks(lane);
        }

        let mut state = self.lock();
        state[lane].issued = point.seq;
        if let Err((at, error)) = &waited {
            state.break_lane(*at, error);
        } else if let Err(error) = &submitted {
            state.backend_failed(point, error);
        }
        if let Some(mark) = &mark {
            state.publish(mark, event.transpose(), crowded);
        }
        let outcome = waited.map_err(|(_, error)| error).and(submitted);
        self.leave_turn(state, point, outcome)
    }
}
