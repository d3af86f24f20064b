//! Work that its caller gives the backend itself, on a lane that need not be held for it.

use std::sync::Arc;

use super::capture::Role;
use super::{Engine, Mark, Point, Request};
use crate::Result;
use crate::backend;
use crate::error::error;

impl Engine {
    /// Does in one turn what a gate that opens at once would, and gives the mark after the work.
    ///
    /// `accept` runs under the lock, and learns the point that the request would have. If it gives a
    /// value, `queue` puts the work on `raw`, the lane's stream. If it does not, or the lane is held
    /// or capturing, this gives `None` and the request has not been queued.
    #[inline]
    pub fn submit_if_free<T>(
        self: &Arc<Self>,
        raw: &dyn backend::Stream,
        request: &Request<'_>,
        accept: impl FnOnce(Point) -> Option<T>,
        queue: impl FnOnce(T) -> Result<()>,
    ) -> Result<Option<Arc<Mark>>> {
        // Nobody who needs only the earlier work must be made to wait for this.
        let request = &Request {
            long: true,
            ..*request
        };
        let (lane, mut state) = (request.lane, self.admit(request)?);
        while !state.runnable.is_empty() {
            self.pump(state);
            state = self.admit(request)?;
        }
        if state[lane].role != Role::Direct || state[lane].is_held() {
            return Ok(None);
        }
        let seq = state[lane].queued + 1;
        let Some(accepted) = accept(Point { lane, seq }) else {
            return Ok(None);
        };
        let (point, _) = state.commit(request);
        state[lane].busy = true;
        let (mark, crowded) = (state.new_mark(lane), state[lane].is_crowded());
        drop(state);

        let queued = queue(accepted);
        let event = raw.record();
        if crowded {
            self.thin_marks(lane);
        }

        let mut state = self.lock();
        state[lane].issued = point.seq;
        if let Err(error) = &queued {
            state.backend_failed(point, error);
        }
        state.publish(&mark, event.map(Some), crowded);
        let recorded =
            (mark.event().map(drop)).ok_or_else(|| error!(Other, "the stream has failed"));
        self.leave_turn(state, point, queued.and(recorded))?;
        Ok(Some(mark))
    }
}
