//! Rounds that the backend runs itself.

use std::sync::{Arc, Mutex};

use super::call::Plan;
use super::communicator::Communicator;
use super::round::{Entrant, Round};
use crate::backend::{self, Scheduler, SystemScheduler};
use crate::lock::lock;
use crate::order::Mark;
use crate::{Error, Result};

/// How many running rounds a rank gathers before it looks for those that have ended.
pub(super) const UNPRUNED: usize = 32;

/// Makes `stream` wait for the rank's last round on another one, so that rounds run in the order called.
#[inline]
pub(super) fn follow(stream: &dyn backend::Stream, last: Option<&Mark>, plan: &Plan) -> Result<()> {
    last.and_then(Mark::event)
        .map_or(Ok(()), |event| stream.wait(event, &plan.origin))
}

impl Communicator {
    /// For ranks in other processes, whose first call blocks until they have all connected. Neither
    /// the caller nor the thread that reads their messages may wait for that.
    pub fn run_native_on_thread(self: &Arc<Self>, party: Vec<Entrant>) {
        // The gates must not open before the communicator has failed, if the thread cannot start.
        let party = Arc::new(Mutex::new(party));
        let (this, theirs) = (self.clone(), party.clone());
        let job = move || {
            let party = std::mem::take(&mut *lock(&theirs));
            this.run_native(party);
            this.advance(0);
        };
        if let Err(error) = SystemScheduler.spawn("a collective", Box::new(job)) {
            self.blame(0, error);
        }
    }

    /// Puts the rounds of `party` on their streams, and lets the streams go on.
    pub fn run_native(self: &Arc<Self>, party: Vec<Entrant>) {
        let marks = self
            .submit(&party)
            .map_err(|(member, error)| self.launch_failed(member, error));
        let (mut state, mut crowded) = (self.lock(), false);
        // A failure has taken the rounds, and failed their streams.
        if let (Ok(marks), None) = (marks, &state.failure) {
            for (entrant, mark) in party.iter().zip(marks) {
                let running = state.members[entrant.member].ledger.launched(mark);
                crowded |= running.is_multiple_of(UNPRUNED);
            }
        }
        let abandoned = !state.kept && state.members.iter().all(|member| member.seats == 0);
        drop(state);
        drop(party);
        if crowded {
            self.prune();
        }
        if abandoned {
            self.outlive_running();
        }
    }

    /// Gives the mark after each member's round, or the member at fault.
    fn submit(&self, party: &[Entrant]) -> Result<Vec<Arc<Mark>>, (usize, Error)> {
        let Some(first) = party.first() else {
            return Ok(Vec::new());
        };
        let mut ranks = Vec::new();
        for entrant in party {
            let (member, passage) = (entrant.member, &entrant.passage);
            let state = self.lock();
            let raw = state.raw.get(member).cloned();
            let last = state.members[member].ledger.predecessor(passage.point);
            drop(state);
            follow(&*passage.raw, last.as_deref(), &entrant.plan)
                .map_err(|error| (member, error))?;
            ranks.push(raw.ok_or_else(|| (member, Error::other("the communicator is closed")))?);
        }

        let measured: Vec<_> = (party.iter())
            .filter_map(|it| {
                crate::profile::collective(&it.passage, it.plan.bytes(), &it.plan.origin)
            })
            .collect();
        let mut current = first.member;
        let mut submit = || {
            party.iter().zip(&ranks).try_for_each(|(entrant, raw)| {
                current = entrant.member;
                // SAFETY: the plan's regions are the uses of the gate, at which the stream stands,
                // and it follows the last round. The ranks have agreed on the calls, or the user has
                // vouched for that.
                unsafe { entrant.plan.submit(&**raw, &*entrant.passage.raw) }
            })
        };
        // SAFETY: no group is open, and the closure only submits calls to the backend.
        let submitted = unsafe { first.passage.engine.backend.group(&mut submit) };
        drop(measured);
        submitted.map_err(|error| (current, error))?;
        let mark = |it: &Entrant| it.passage.record_mark().map_err(|error| (it.member, error));
        party.iter().map(mark).collect()
    }

    /// Fails the communicator for the backend's refusal of a round of `member`, and gives its error.
    #[cold]
    pub fn launch_failed(self: &Arc<Self>, member: usize, error: Error) -> Error {
        let cause = match self.engine.upgrade() {
            Some(engine) => engine.report(self.devices[member], error),
            None => error,
        };
        match self.session {
            Some(_) => self.blame_network(cause.clone()),
            None => self.blame(member, cause.clone()),
        }
        self.check().err().unwrap_or(cause)
    }

    /// Forgets the running rounds that have ended. They end in order, so few need to be asked.
    pub fn prune(&self) {
        (0..self.devices.len()).for_each(|member| drop(self.prune_member(member)));
    }

    /// Prunes, and fails the communicator if a member's device has died under a running round. The
    /// other ranks would wait for it until the deadline.
    pub fn mind_devices(self: &Arc<Self>) {
        for member in 0..self.devices.len() {
            if let Err(cause) = self.prune_member(member) {
                self.blame(member, cause);
            }
        }
    }

    fn prune_member(&self, member: usize) -> Result<()> {
        let mut stride = 0;
        loop {
            let state = self.lock();
            let running = || state.members[member].ledger.running();
            let round = running().nth(stride).or(running().next_back());
            let Some((round, mark)) = round.zip(round.and_then(Round::mark).cloned()) else {
                return Ok(());
            };
            let serial = round.serial;
            drop(state);
            match mark.event().map_or(Ok(false), |event| event.is_done()) {
                Ok(true) => {
                    // If the communicator has failed since, which may be why the event is done, the
                    // rounds have been taken and failed already.
                    let (now, mut state) = (self.clock.now(), self.lock());
                    state.members[member].ledger.end_through(serial, now);
                    stride = 2 * stride + 1;
                }
                Err(error) if error.is_fatal() => {
                    // The device's own users are to get its error, and not the communicator's.
                    if let Some(engine) = self.engine.upgrade() {
                        engine.poll_quietly(mark.point.lane);
                    }
                    return Err(error);
                }
                _ if stride == 0 => return Ok(()),
                _ => stride = 0,
            }
        }
    }

    /// Keeps a local communicator that nobody holds alive until its running rounds have ended.
    pub fn outlive_running(self: &Arc<Self>) {
        if self.session.is_some() || self.lock().members.iter().any(|member| member.seats > 0) {
            return;
        }
        self.prune();
        let last: Vec<_> = (self.lock().ledgers())
            .filter_map(|ledger| ledger.running().next_back()?.mark().cloned())
            .collect();
        if last.is_empty() {
            return;
        }
        let this = self.clone();
        let job = move || {
            // An error goes to whoever waits for the round itself.
            let events = last.iter().filter_map(|mark| mark.event());
            events.for_each(|event| drop(event.wait()));
            this.prune();
        };
        if let Err(error) = self.clock.spawn("the end of a communicator", Box::new(job)) {
            self.fail(error, &[]);
        }
    }
}
