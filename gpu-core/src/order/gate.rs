//! Commands that keep a lane on the host until some condition holds.

use std::sync::Arc;

use super::{Engine, Point, quietly};
use crate::backend::{self, Origin};
use crate::{Error, Result};

/// A command at which a lane stops. All that is ordered after it stays on the host meanwhile.
pub(crate) trait Gate: Send + Sync {
    /// All commands before the gate have been issued. The lane goes on when `passage` is dropped.
    ///
    /// This runs on whichever thread issued them, with no lock held, and must not wait for the
    /// device or for the user.
    fn reached(self: Arc<Self>, passage: Passage);

    /// What the lane waits for here, for deadlock reports, and the point that this waits for in turn.
    fn explain(&self) -> (String, Option<Point>);
}

/// The right to use a stopped lane's stream, and to let the lane go on.
pub(crate) struct Passage {
    pub engine: Arc<Engine>,
    pub point: Point,
    pub raw: Arc<dyn backend::Stream>,
    /// Set if the gate is ordered after a failure. It should then do no work.
    pub failure: Option<Error>,
}

impl Passage {
    pub(super) fn new(
        engine: Arc<Engine>,
        point: Point,
        raw: Arc<dyn backend::Stream>,
        failure: Option<Error>,
    ) -> Self {
        Self {
            engine,
            point,
            raw,
            failure,
        }
    }

    /// Lets the lane go on, after failing the gate's command if `outcome` is an error.
    pub fn finish(self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.engine.lock().fail(self.point, &error);
        }
    }

    /// Does `work` on a thread of the library, and finishes with its outcome.
    pub fn finish_on_thread(
        self,
        name: &str,
        work: impl FnOnce(&Passage) -> Result<()> + Send + 'static,
    ) {
        // A job that is dropped unrun must fail the gate before it lets the lane go on.
        struct Unrun(Option<Passage>);
        impl Drop for Unrun {
            fn drop(&mut self) {
                if let Some(passage) = self.0.take() {
                    let error = Error::other("the system would not start another thread");
                    passage.engine.lock().break_lane(passage.point, &error);
                }
            }
        }
        let scheduler = self.engine.scheduler.clone();
        let mut unrun = Unrun(Some(self));
        let job = move || {
            let unrun = &mut unrun;
            if let Some(passage) = unrun.0.take() {
                let outcome = work(&passage);
                passage.finish(outcome);
            }
        };
        let _ = scheduler.spawn(name, Box::new(job));
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        let mut state = self.engine.lock();
        let lane = &mut state[self.point.lane];
        lane.issued = self.point.seq;
        let gate = lane.gate.take();
        state.discard(gate);
        state.runnable.push_back(self.point.lane);
        self.engine.pump(state);
    }
}

/// A wait for another device, on a backend that has none of its own.
pub(super) struct PeerWait {
    pub point: Point,
    pub origin: Origin,
}

impl Gate for PeerWait {
    fn reached(self: Arc<Self>, passage: Passage) {
        passage.finish_on_thread("a wait for another device", move |passage| {
            if let Err(error) = quietly(|| passage.engine.wait_for(self.point, self.origin)) {
                // The other device's work may still run, so this lane's marks no longer cover it.
                let mut state = passage.engine.lock();
                state[passage.point.lane].broken = true;
                return Err(error);
            }
            Ok(())
        });
    }

    fn explain(&self) -> (String, Option<Point>) {
        (
            format!("the wait at {}", self.origin.location),
            Some(self.point),
        )
    }
}
