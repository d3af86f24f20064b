//! Rounds that the backend runs itself.

use std::sync::Arc;

use smallvec::SmallVec;

use super::communicator::{Communicator, Started};
use crate::backend::{Scheduler, SystemScheduler};
use crate::order::Mark;
use crate::{Error, Result};

/// How many running rounds a rank gathers before it looks for those that have ended.
const UNPRUNED: usize = 32;

type Marks = SmallVec<[Arc<Mark>; 1]>;

impl Communicator {
    /// For ranks in other processes, whose first call blocks until they have all connected. Neither
    /// the caller nor the thread that reads their messages may wait for that.
    pub fn run_native_on_thread(self: &Arc<Self>, party: SmallVec<[Started; 1]>) {
        // The gates must not open before the communicator has failed, if the thread cannot start.
        let party = Arc::new(std::sync::Mutex::new(party));
        let (this, theirs) = (self.clone(), party.clone());
        let job = move || {
            let party = std::mem::take(&mut *crate::lock::lock(&theirs));
            this.run_native(party);
            this.advance(0);
        };
        if let Err(error) = SystemScheduler.spawn("a collective", Box::new(job)) {
            self.blame(0, error);
        }
    }

    /// Puts the rounds of `party` on their streams, and lets the streams go on.
    pub fn run_native(self: &Arc<Self>, party: SmallVec<[Started; 1]>) {
        let outcome = self.submit(&party);
        let mut state = self.lock();
        let (mut crowded, mut failure) = (false, state.failure.clone());
        match outcome {
            Ok(marks) if failure.is_none() => {
                for (started, mark) in party.iter().zip(marks) {
                    let member = &mut state.members[started.member];
                    member
                        .running
                        .extend(member.rounds.pop_front().map(|round| (round, mark)));
                    crowded |= member.running.len().is_multiple_of(UNPRUNED);
                }
            }
            Ok(_) => {}
            Err((member, error)) => {
                drop(state);
                if let Some(engine) = self.engine.upgrade() {
                    let cause = engine.report(self.devices[member], error);
                    if self.session.is_some() {
                        self.blame_network(cause)
                    } else {
                        self.blame(member, cause)
                    }
                }
                state = self.lock();
                failure = state.failure.clone();
            }
        }
        let abandoned = state.members.iter().all(|member| member.seats == 0);
        drop(state);
        // The thread that has failed the communicator may not have told the engine yet.
        party
            .into_iter()
            .map(|Started { passage, .. }| passage)
            .for_each(|passage| passage.finish(failure.clone().map_or(Ok(()), Err)));
        if crowded {
            self.prune();
        }
        if abandoned {
            self.outlive_running();
        }
    }

    /// Gives the mark after each member's round, or the member at fault.
    fn submit(&self, party: &[Started]) -> Result<Marks, (usize, Error)> {
        let Some(first) = party.first() else {
            return Ok(Marks::new());
        };
        let mut ranks = SmallVec::<[_; 1]>::new();
        for started in party {
            let state = self.lock();
            let raw = state
                .raw
                .get(started.member)
                .cloned()
                .ok_or_else(|| (started.member, Error::other("the communicator is closed")))?;
            let last = state.members[started.member].running.back();
            let elsewhere = last
                .filter(|(round, _)| round.point.lane != started.passage.point.lane)
                .map(|(_, mark)| mark.clone());
            drop(state);
            // One rank's rounds run in the order called, whichever streams they are on.
            if let Some(event) = elsewhere.as_deref().and_then(Mark::event) {
                started
                    .passage
                    .raw
                    .wait(event, &started.plan.origin)
                    .map_err(|error| (started.member, error))?;
            }
            ranks.push(raw);
        }

        let measured: Vec<_> = (party.iter())
            .filter_map(|it| {
                crate::profile::collective(&it.passage, it.plan.bytes(), &it.plan.origin)
            })
            .collect();
        let mut current = first.member;
        let submitted = first.passage.engine.backend.group(&mut || {
            party.iter().zip(&ranks).try_for_each(
                |(
                    Started {
                        member,
                        plan,
                        passage,
                    },
                    raw,
                )| {
                    current = *member;
                    plan.calls
                        .iter()
                        .filter_map(|call| call.raw())
                        .try_for_each(|call| {
                            // SAFETY: the regions were checked against the call and are the uses of the
                            // gate, at which the stream stands. The ranks have agreed on the call, or the
                            // user has vouched for that.
                            unsafe { raw.submit(&*passage.raw, &call, &plan.origin) }
                        })
                },
            )
        });
        drop(measured);
        submitted.map_err(|error| (current, error))?;
        party
            .iter()
            .map(|started| {
                started
                    .passage
                    .record_mark()
                    .map_err(|error| (started.member, error))
            })
            .collect()
    }

    /// Forgets the running rounds that have ended. They end in order, so few need to be asked.
    pub fn prune(&self) {
        for member in 0..self.devices.len() {
            let mut stride = 0;
            loop {
                let state = self.lock();
                let running = &state.members[member].running;
                let Some((round, mark)) = running.get(stride).or(running.back()) else {
                    break;
                };
                let (serial, mark) = (round.serial, mark.clone());
                drop(state);
                if mark
                    .event()
                    .is_some_and(|event| event.is_done().unwrap_or(false))
                {
                    // If the communicator has failed since, which may be why the event is done, the
                    // rounds have been taken and failed already.
                    let (now, mut state) = (self.clock.now(), self.lock());
                    state.members[member].progressed_at = now;
                    let running = &mut state.members[member].running;
                    running.drain(..running.partition_point(|(round, _)| round.serial <= serial));
                    stride = 2 * stride + 1;
                } else if std::mem::take(&mut stride) == 0 {
                    break;
                }
            }
        }
    }

    /// Keeps a local communicator that nobody holds alive until its running rounds have ended.
    pub fn outlive_running(self: &Arc<Self>) {
        if self.session.is_some() || self.lock().members.iter().any(|member| member.seats > 0) {
            return;
        }
        self.prune();
        let last: Vec<_> = self
            .lock()
            .members
            .iter()
            .filter_map(|member| member.running.back().map(|(_, mark)| mark.clone()))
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
