//! The short way of a round that needs no agreement and has nothing to wait for on the host: it goes
//! to the backend at once, with no gate.

use std::sync::Arc;

use super::call::Plan;
use super::communicator::Communicator;
use super::native::{UNPRUNED, follow};
use crate::order::Request;
use crate::{Result, Stream};

impl Communicator {
    /// Launches the next round of the communicator's one member, or says that it needs a gate.
    #[inline]
    pub fn queue_direct(
        self: &Arc<Self>,
        stream: &Stream,
        request: &Request<'_>,
        plan: &Plan,
    ) -> Result<bool> {
        let (engine, raw_stream) = (&stream.device().engine, &*stream.0.raw);
        let (now, mut enrolled) = (self.clock.now(), false);
        let enrol = |point| {
            let state = &mut *self.lock();
            let (raw, minded) = (state.raw.first()?, state.is_minded());
            let ledger = &mut state.members[0].ledger;
            if state.failure.is_some() || ledger.next().is_some() {
                return None;
            }
            enrolled = true;
            ledger.add(self.first_rank, plan, point, now);
            Some((raw.clone(), ledger.predecessor(point), minded))
        };
        let launched =
            engine.submit_if_free(raw_stream, request, enrol, |(raw, before, minded)| {
                // The backend may keep this thread until the deadline aborts it.
                if !minded {
                    self.mind_deadlines();
                }
                // SAFETY: the plan's regions are the request's uses, this thread has the stream's turn,
                // and `follow` orders it after the last round. The user has vouched for the other ranks'
                // calls, if there are other ranks.
                let mut submit = || unsafe { plan.submit(&*raw, raw_stream) };
                follow(raw_stream, before.as_deref(), plan)
                    // SAFETY: no group is open, and the closure only submits calls to the backend.
                    .and_then(|()| unsafe { engine.backend.group(&mut submit) })
                    .map_err(|error| self.launch_failed(0, error))
            });
        let mark = match launched {
            Ok(Some(mark)) => mark,
            Ok(None) => return Ok(false),
            Err(error) => {
                if enrolled || error.is_fatal() {
                    self.blame(0, error.clone());
                }
                return Err(error);
            }
        };

        let mut state = self.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let ledger = &mut state.members[0].ledger;
        let (running, followed) = (ledger.launched(mark), ledger.next().is_some());
        drop(state);
        // Another thread has queued a round meanwhile, which had to wait for this one.
        if followed {
            self.advance(0);
        }
        if running.is_multiple_of(UNPRUNED) {
            self.prune();
        }
        Ok(true)
    }
}
