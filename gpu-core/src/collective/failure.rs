//! The end of a communicator.

use std::sync::Arc;

use super::communicator::Communicator;
use crate::{Error, ErrorKind};

impl Communicator {
    /// Fails the communicator, every round that has not ended, and all that is ordered after them.
    /// Only the first error counts.
    pub fn fail(self: &Arc<Self>, error: Error, blamed: &[usize]) {
        self.prune();
        // After an abort the rounds' events complete over garbage, and any thread that sees the
        // failure may abort. So the engine learns of it in the same step.
        let engine = self.engine.upgrade();
        let mut order = engine.as_ref().map(|engine| engine.lock());
        let mut state = self.lock();
        if state.failure.is_none() {
            state.blamed.extend(blamed);
            if let Some(session) = &self.session {
                session.announce_failure(&error, blamed);
            }
        }
        // Local rounds that are running have all their ranks, so a later mismatch leaves them be.
        let stop_running = self.session.is_some() || error.kind() != ErrorKind::Mismatch;
        let error = state.failure.get_or_insert(error).clone();
        let rounds: Vec<_> = (state.members.iter_mut())
            .flat_map(|member| member.ledger.take_unfinished(stop_running))
            .collect();
        if let Some(order) = &mut order {
            for round in &rounds {
                if !order.is_complete(round.point) {
                    order.fail(round.point, &error);
                }
            }
        }
        let raw = state.raw.clone();
        drop(state);
        drop(order);
        Self::wake_sleepers(self.lock());
        drop(rounds);
        // With other processes, the watchdog aborts once they too have heard of the failure.
        if stop_running && self.session.is_none() {
            raw.iter().for_each(|raw| raw.abort());
        }
    }

    /// Fails the communicator because `member` cannot do its part.
    pub fn blame(self: &Arc<Self>, member: usize, cause: Error) {
        let rank = self.first_rank + member;
        if let Err(earlier) = self.check() {
            return self.fail(earlier, &[]);
        }
        self.fail(
            Error::caused_by(
                ErrorKind::PeerLost,
                format_args!("rank {rank} has failed"),
                cause,
            ),
            &[rank],
        );
    }
}
