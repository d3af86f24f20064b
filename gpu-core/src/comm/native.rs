//! Rounds that the backend runs itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::call::Plan;
use super::communicator::Communicator;
use super::round::Participant;
use crate::backend::{self, ActivityKind, Scheduler, SystemScheduler};
use crate::id::Timepoint;
use crate::sched::{Fence, SubmitGuard, contain};
use crate::sync::lock;
use crate::trace::Measured;
use crate::{Error, Result};

/// How many running rounds a rank gathers before it looks for those that have ended.
const UNPRUNED: usize = 32;

/// Makes `stream` wait for the rank's last round on another one, so that rounds run in the order called.
#[inline]
fn follow(stream: &dyn backend::Stream, last: Option<&Fence>, plan: &Plan) -> Result<()> {
    last.and_then(Fence::event)
        .map_or(Ok(()), |event| contain(|| stream.wait(event, &plan.origin)))
}

impl Communicator {
    /// Launches a round of the communicator's one member that needs no vote. Gives the guard back if
    /// the round needs a gate after all, because an earlier one has not started.
    #[inline]
    pub fn launch_now<'a>(
        self: &Arc<Self>,
        guard: SubmitGuard<'a>,
        plan: &Plan,
        now: Duration,
    ) -> Result<Result<()>, SubmitGuard<'a>> {
        let (point, mut state) = (guard.point(), self.lock());
        let can_start = state.failure.is_none() && state.members[0].rounds.next().is_none();
        let Some(raw) = state.raw.first().filter(|_| can_start).cloned() else {
            return Err(guard);
        };
        let (watched, rounds) = (state.is_watched(), &mut state.members[0].rounds);
        rounds.add(self.first_rank, plan, point, now);
        let before = rounds.predecessor(point);
        drop(state);

        let fence = self.runtime.fence_for(point);
        let launched = guard.run(|stream| {
            // The backend may keep this thread until the deadline aborts it.
            if !watched {
                self.watch_deadlines();
            }
            let launched = follow(stream, before.as_deref(), plan).and_then(|()| {
                let _measured = self.measure(point, stream, plan);
                // SAFETY: the plan's regions are the command's accesses, and it follows the last round.
                // The user has vouched for the other ranks' calls, if there are other ranks.
                self.in_group(&mut || unsafe { plan.submit(&*raw, stream) })
            });
            launched.map_err(|error| self.launch_failed(0, error))
        });
        let fence = launched.and_then(|_| {
            let recorded = fence.filter(|fence| fence.event().is_some());
            recorded.ok_or_else(|| {
                self.runtime
                    .check(point)
                    .err()
                    .unwrap_or_else(|| Error::other("the stream has failed"))
            })
        });
        Ok(fence
            .inspect_err(|error| self.blame(0, error.clone()))
            .and_then(|fence| self.launched_now(fence)))
    }

    fn launched_now(self: &Arc<Self>, fence: Arc<Fence>) -> Result<()> {
        let mut state = self.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let rounds = &mut state.members[0].rounds;
        let (running, followed) = (rounds.launched(fence), rounds.next().is_some());
        drop(state);
        // Another thread has queued a round meanwhile, which had to wait for this one.
        if followed {
            self.advance(0);
        }
        if running.is_multiple_of(UNPRUNED) {
            self.prune();
        }
        Ok(())
    }

    /// Runs `submit`, which only gives calls to the backend's ranks, inside the backend's group.
    fn in_group(&self, submit: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        // SAFETY: no group is open, and `Plan::submit` uses no handle and does not unwind.
        contain(|| unsafe { self.runtime.platform.backend.group(submit) })
    }

    fn measure<'a>(
        &self,
        point: Timepoint,
        stream: &'a dyn backend::Stream,
        plan: &Plan,
    ) -> Option<Measured<'a>> {
        // A backend has nothing to report on a call with no elements.
        let bytes = plan
            .origin
            .is_profiled()
            .then(|| plan.bytes())
            .filter(|&bytes| bytes > 0)?;
        self.runtime.measure(
            point,
            stream,
            (ActivityKind::Collective, bytes),
            &plan.origin,
        )
    }

    /// For ranks in other processes, whose first call blocks until they have all connected. Neither
    /// the caller nor the thread that reads their messages may wait for that.
    pub fn run_native_on_thread(self: &Arc<Self>, party: Vec<Participant>) {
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
    pub fn run_native(self: &Arc<Self>, party: Vec<Participant>) {
        let fences = self
            .launch(&party)
            .map_err(|(member, error)| self.launch_failed(member, error));
        let (mut state, mut crowded) = (self.lock(), false);
        // A failure has taken the rounds, and failed their streams.
        if let (Ok(fences), None) = (fences, &state.failure) {
            for (participant, fence) in party.iter().zip(fences) {
                let running = state.members[participant.member].rounds.launched(fence);
                crowded |= running.is_multiple_of(UNPRUNED);
            }
        }
        let abandoned = !state.kept && state.members.iter().all(|member| member.handles == 0);
        drop(state);
        drop(party);
        if crowded {
            self.prune();
        }
        if abandoned {
            self.outlive_running();
        }
    }

    /// Gives the fence after each member's round, or the member at fault.
    fn launch(&self, party: &[Participant]) -> Result<Vec<Arc<Fence>>, (usize, Error)> {
        let Some(first) = party.first() else {
            return Ok(Vec::new());
        };
        let mut ranks = Vec::new();
        for participant in party {
            let (member, gate) = (participant.member, &participant.gate);
            let state = self.lock();
            let raw = state.raw.get(member).cloned();
            let last = state.members[member].rounds.predecessor(gate.point);
            drop(state);
            follow(&*gate.raw, last.as_deref(), &participant.plan)
                .map_err(|error| (member, error))?;
            ranks.push(raw.ok_or_else(|| (member, Error::other("the communicator is closed")))?);
        }

        let measured: Vec<_> = (party.iter())
            .filter_map(|it| self.measure(it.gate.point, &*it.gate.raw, &it.plan))
            .collect();
        let mut current = first.member;
        let mut submit = || {
            party.iter().zip(&ranks).try_for_each(|(participant, raw)| {
                current = participant.member;
                // SAFETY: the plan's regions are the uses of the gate, at which the stream stands,
                // and it follows the last round. The ranks have agreed on the calls, or the user has
                // vouched for that.
                unsafe { participant.plan.submit(&**raw, &*participant.gate.raw) }
            })
        };
        let submitted = self.in_group(&mut submit);
        drop(measured);
        submitted.map_err(|error| (current, error))?;
        let fence = |it: &Participant| it.gate.record_fence().map_err(|error| (it.member, error));
        party.iter().map(fence).collect()
    }

    /// Fails the communicator for the backend's refusal of a round of `member`, and gives its error.
    #[cold]
    pub fn launch_failed(self: &Arc<Self>, member: usize, error: Error) -> Error {
        let cause = self
            .runtime
            .reporting(self.pools[member].device, Err::<(), _>(error.clone()))
            .err()
            .unwrap_or(error);
        match self.session {
            Some(_) => self.blame_network(cause.clone()),
            None => self.blame(member, cause.clone()),
        }
        self.check().err().unwrap_or(cause)
    }

    /// Forgets the running rounds that have ended.
    pub fn prune(&self) {
        (0..self.pools.len()).for_each(|member| drop(self.prune_member(member)));
    }

    /// Prunes, and fails the communicator if a member's device has died under a running round. The
    /// other ranks would wait for it until the deadline.
    pub fn check_devices(self: &Arc<Self>) {
        for member in 0..self.pools.len() {
            if let Err(cause) = self.prune_member(member) {
                self.blame(member, cause);
            }
        }
    }

    fn prune_member(&self, member: usize) -> Result<()> {
        let oldest = || {
            self.lock().members[member]
                .rounds
                .running()
                .next()
                .map(|round| round.point)
        };
        while let Some(point) = oldest() {
            if !self.runtime.is_complete(point) {
                self.runtime
                    .try_poll(point.queue)
                    .or_else(|error| if error.is_fatal() { Err(error) } else { Ok(()) })?;
            }
            // An abort completes events too, but the failure has then taken the rounds already.
            let (now, mut state) = (self.clock.now(), self.lock());
            let rounds = &mut state.members[member].rounds;
            let ended = rounds
                .running()
                .take_while(|round| self.runtime.is_complete(round.point));
            let Some(serial) = ended.last().map(|round| round.serial) else {
                break;
            };
            rounds.end_through(serial, now);
        }
        Ok(())
    }

    /// Keeps a local communicator that nobody holds alive until its running rounds have ended.
    pub fn outlive_running(self: &Arc<Self>) {
        if self.session.is_some() || self.lock().members.iter().any(|member| member.handles > 0) {
            return;
        }
        self.prune();
        let last: Vec<_> = (self.lock().round_queues())
            .filter_map(|rounds| rounds.running().next_back()?.fence().cloned())
            .collect();
        if last.is_empty() {
            return;
        }
        let this = self.clone();
        let job = move || {
            // An error goes to whoever waits for the round itself.
            let events = last.iter().filter_map(|fence| fence.event());
            events.for_each(|event| drop(event.wait()));
            this.prune();
        };
        if let Err(error) = self.clock.spawn("the end of a communicator", Box::new(job)) {
            self.fail(error, &[]);
        }
    }
}
