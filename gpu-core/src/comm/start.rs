//! Queuing a round, voting on it, and starting it once its stream has got there and the ranks agree.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::call::Plan;
use super::communicator::{Communicator, State};
use super::remote::{Message, Recipient, Session};
use super::round::{Participant, Round, Stage};
use crate::Result;
use crate::access::{Fences, Submission};
use crate::agree::report::Ranks;
use crate::agree::votes::{End, Votes};
use crate::id::Timepoint;
use crate::sched::{GateGuard, HostGate};
use crate::submit::{Admitted, admit};

/// How many rounds may set each other off on one thread's stack, as sends along a chain of ranks do.
const NESTING: u32 = 8;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

impl Communicator {
    /// Queues the next round of `member`. With `checked` it waits for the ranks to agree.
    pub fn submit(
        self: &Arc<Self>,
        member: usize,
        submission: &Submission<'_>,
        plan: &Plan,
        checked: bool,
    ) -> Result<()> {
        let (staged, now) = (self.is_staged()?, self.clock.now());
        // With the data on the control channel too, checking costs nothing.
        let checked = checked || staged;
        // The fence after a round also tells the communicator when the round has ended.
        let submission = submission.with_fences(if staged {
            Fences::JustBefore
        } else {
            Fences::Around
        });
        let admitted = admit(&submission).inspect_err(|error| {
            if error.is_fatal() {
                self.blame(member, error.clone());
            }
        })?;
        // The stream takes no other call until the round is added, so both have the same order.
        let slot = match admitted {
            Admitted::Now(guard) if !checked => match self.launch_now(guard, plan, now) {
                Ok(outcome) => return outcome,
                Err(guard) => guard.into_held(),
            },
            other => other.into_slot(&submission)?,
        };
        let (serial, outcome) = self.enrol(member, plan.clone(), checked, slot.point(), now);
        slot.hold_gate(Arc::new(RoundGate {
            communicator: self.clone(),
            member,
            serial,
        }));

        let state = self.lock();
        let failure = outcome.err().or_else(|| state.failure.clone());
        let watched = state.is_watched();
        drop(state);
        match failure {
            Some(error) => self.fail(error, &[]),
            None if watched => return Ok(()),
            None => self.watch_deadlines(),
        }
        self.check()
    }

    /// Whether the data goes through the host, unless the communicator has failed.
    fn is_staged(&self) -> Result<bool> {
        let state = self.lock();
        state.failure.clone().map_or(Ok(state.raw.is_empty()), Err)
    }

    /// Adds a round and announces it. Gives its serial, and any mismatch that this brings to light.
    fn enrol(
        &self,
        member: usize,
        plan: Plan,
        checked: bool,
        point: Timepoint,
        now: Duration,
    ) -> (u64, Result<()>) {
        let rank = self.first_rank + member;
        let state = &mut *self.lock();
        let round = state.members[member].rounds.add(rank, &plan, point, now);
        let (serial, number, mut outcome) = (round.serial, round.number, Ok(()));
        let (posted, collective): (Vec<_>, Vec<_>) =
            plan.shapes().partition(|shape| shape.pair(rank).is_some());
        let posts = round.posts.iter_mut().zip(posted);
        for ((pair, place), shape) in posts.filter(|_| checked) {
            let end = if pair.from == rank {
                End::Sender
            } else {
                End::Receiver
            };
            let signature = plan.signature([shape]);
            if self.session.is_some() {
                state.outbox.push((
                    Recipient::Rank(pair.other(rank)),
                    Message::Post(end, signature.clone()),
                ));
            }
            let placed = state.agreement.post(*pair, end, signature);
            outcome = outcome.and(placed.map(|number| *place = number));
        }
        let votes = Votes::of(rank, plan.signature(collective));
        (round.checked, round.stage) = (checked, Stage::Queued(Box::new(plan)));
        if let Some(number) = number.filter(|_| checked) {
            outcome = self.count(state, number, votes).and(outcome);
        }
        (serial, outcome)
    }

    /// Counts some ranks' calls. A full count goes up the tree of ranks, and its verdict comes down.
    pub fn count(&self, state: &mut State, number: u64, votes: Votes) -> Result<()> {
        let needed = self
            .session
            .as_ref()
            .map_or(self.size, Session::subtree_size);
        let Some(votes) = state.agreement.count(number, votes, needed) else {
            return Ok(());
        };
        if let Some(parent) = self.session.as_ref().and_then(Session::parent) {
            state
                .outbox
                .push((Recipient::Rank(parent), Message::Votes(number, votes)));
            return Ok(());
        }
        let verdict = votes.verdict(number);
        state.agreement.refused |= verdict.is_err();
        verdict.map(|()| self.agree(state, number))
    }

    pub fn agree(&self, state: &mut State, number: u64) {
        // Nothing after a round that was not agreed may run.
        if !state.agreement.refused {
            state.agreement.agreed = state.agreement.agreed.max(number);
            if self.session.is_some() {
                state
                    .outbox
                    .push((Recipient::Children, Message::Agreed(number)));
            }
        }
    }

    /// Starts the next round of `member` if it can start, and then any that this sets free.
    pub fn advance(self: &Arc<Self>, member: usize) {
        let depth = DEPTH.get();
        if depth < NESTING {
            DEPTH.set(depth + 1);
            self.start_all_that_can(member);
            return DEPTH.set(depth);
        }
        let this = self.clone();
        let job = Box::new(move || this.advance(member));
        if let Err(error) = self.clock.spawn("a collective", job) {
            self.blame(member, error);
        }
    }

    fn start_all_that_can(self: &Arc<Self>, member: usize) {
        let mut candidates = vec![member];
        while let Some(member) = candidates.pop() {
            let mut state = self.lock();
            let Some(party) = self.party(&state, member) else {
                continue;
            };
            let (staged, watched) = (state.raw.is_empty(), state.timer_set);
            let next = state.members[member].rounds.next();
            let checked = next.is_some_and(|round| round.checked);
            let start = |&member: &usize| {
                let round = state.members[member].rounds.next_mut()?;
                Some((round.serial, round.start()?))
            };
            let participants: Vec<_> = party.iter().filter_map(start).collect();
            drop(state);
            // The backend may keep this thread until the deadline aborts it.
            if !watched {
                self.watch_deadlines();
            }
            if staged {
                for (serial, participant) in participants {
                    self.run_staged(serial, participant);
                }
                continue;
            }
            let participants = participants
                .into_iter()
                .map(|(_, participant)| participant)
                .collect();
            if self.session.is_some() && checked {
                self.run_native_on_thread(participants);
            } else {
                self.run_native(participants);
                candidates.extend(party);
            }
        }
    }

    /// The members whose next rounds must start together with that of `member`, if all of them can.
    ///
    /// A backend is given nothing that waits for what it will be given later, so the party takes in
    /// every local rank that it exchanges data with, at any remove.
    fn party(&self, state: &State, member: usize) -> Option<Vec<usize>> {
        let ready = |member: usize| {
            state.members[member].rounds.next().filter(|round| {
                state.failure.is_none()
                    && matches!(round.stage, Stage::Reached(_))
                    && round.is_agreed(&state.agreement)
            })
        };
        ready(member)?;
        let mut party = vec![member];
        if self.session.is_some() {
            return Some(party);
        }
        let mut joined = BTreeSet::from([member]);
        let mut all_joined = false;
        let mut at = 0;
        while let Some(&member) = party.get(at) {
            let round = ready(member)?;
            if round.number.is_some() && !std::mem::replace(&mut all_joined, true) {
                for other in (member + 1..self.size).chain(0..member) {
                    ready(other).filter(|theirs| theirs.number == round.number)?;
                    party.extend(joined.insert(other).then_some(other));
                }
            }
            for post in &round.posts {
                let other = post.0.other(member);
                ready(other).filter(|theirs| theirs.posts.contains(post))?;
                party.extend(joined.insert(other).then_some(other));
            }
            at += 1;
        }
        party.sort_unstable();
        Some(party)
    }
}

struct RoundGate {
    communicator: Arc<Communicator>,
    member: usize,
    serial: u64,
}

impl HostGate for RoundGate {
    fn reached(self: Arc<Self>, gate: GateGuard) {
        let (communicator, member) = (&self.communicator, self.member);
        if let Some(cause) = gate.failure.clone() {
            return communicator.blame(member, cause);
        }
        let mut state = communicator.lock();
        // A round that is not there has been failed.
        if let Some(round) = state.members[member].rounds.find(self.serial)
            && let Stage::Queued(plan) = std::mem::replace(&mut round.stage, Stage::Starting)
        {
            round.stage = Stage::Reached(Box::new(Participant {
                member,
                plan: *plan,
                gate,
            }));
            drop(state);
            communicator.advance(member);
        }
    }

    fn explain(&self) -> (String, Option<Timepoint>) {
        let communicator = &self.communicator;
        let state = communicator.lock();
        let rank = communicator.first_rank + self.member;
        let rounds = &state.members[self.member].rounds;
        let is_this = |round: &&Round| round.serial == self.serial;
        let Some(round) = rounds.waiting().find(is_this) else {
            return ("a failed collective".into(), None);
        };
        let text = format!("rank {rank}'s {}", round.describe());
        if let Some(earlier) = rounds.next().filter(|next| !is_this(next)) {
            return (text, Some(earlier.point));
        }
        let absent = communicator.absent(&state, self.member, round);
        if !absent.is_empty() {
            let absent = Ranks::from_iter(absent);
            return (format!("{text}, which {absent} has not called"), None);
        }
        let mut fronts = state.round_queues().filter_map(|other| other.next());
        let held = fronts.find(|theirs| theirs.is_held());
        (text, held.map(|theirs| theirs.point))
    }
}
