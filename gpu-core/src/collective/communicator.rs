//! The state that a communicator's ranks in this process share, and the life of a round.
//!
//! The engine's lock may be held while this one is taken, never the other way round. So nothing that
//! reaches the engine, such as a `Passage`, is dropped under this lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;

use super::agreement::{Agreement, End, Tally};
use super::call::{Pair, Plan, Signature};
use super::remote::{Message, Remote, Session};
use super::report::Progress;
use super::split::Offspring;
use super::staged::Mail;
use crate::backend::{self, CommunicatorOptions, Scheduler, SystemScheduler};
use crate::lock::lock;
use crate::order::{Engine, Gate, Mark, Passage, Point};
use crate::{Error, Result};

/// How many of each rank's calls are kept for reports.
const LAST_CALLS: usize = 3;

/// Has all ranks as members, or just one and a [`Session`] that reaches the others.
pub(super) struct Communicator {
    /// Weak, because the engine caches communicators.
    pub engine: Weak<Engine>,
    /// Tells the time for deadlines. Other processes keep real time, even beside a simulator.
    pub clock: Arc<dyn Scheduler>,
    pub size: usize,
    /// The rank of member 0.
    pub first_rank: usize,
    /// Each member's device.
    pub devices: Vec<usize>,
    pub options: CommunicatorOptions,
    pub session: Option<Session>,
    pub offspring: Offspring,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub members: Vec<Member>,
    /// The backend's rank for each member, or none if the data goes through the host.
    pub raw: Vec<Arc<dyn backend::Collective>>,
    pub agreement: Agreement,
    pub mail: Mail,
    pub failure: Option<Error>,
    /// The ranks that the failure blames.
    pub blamed: BTreeSet<usize>,
    /// The ranks that will make no more calls.
    pub gone: BTreeMap<usize, Departure>,
    /// Whether `Collective::local` hands out more seats in it.
    pub kept: bool,
    /// Whether a timer will look at the deadlines.
    pub timer_set: bool,
    pub remote: Remote,
    /// Threads that wait for mail, for a failure or for a new round.
    pub sleepers: Vec<Waker>,
}

#[derive(Clone, Copy)]
pub(super) struct Departure {
    pub at: Duration,
    /// The collective rounds that it had called, if it left in good order.
    pub called: Option<u64>,
}

#[derive(Default)]
pub(super) struct Member {
    pub seats: usize,
    /// How many rounds it has called, and how many of them were collective.
    serial: u64,
    pub called: u64,
    /// Rounds that the backend has not taken yet, in order.
    pub rounds: VecDeque<Round>,
    /// Rounds on the device that are not known to have ended, each with the mark after it.
    pub running: VecDeque<(Round, Arc<Mark>)>,
    /// When one of its rounds was last seen to have ended.
    pub progressed_at: Duration,
    recent: VecDeque<(Option<u64>, Signature)>,
}

pub(super) struct Round {
    pub serial: u64,
    /// Its place among the collective rounds, if it has more than sends and receives.
    pub number: Option<u64>,
    /// Its sends and receives, each with its place in its channel.
    pub posts: SmallVec<[(Pair, u64); 2]>,
    pub checked: bool,
    signature: Signature,
    /// Given up when the round starts, so that a round which has ended keeps no memory from the pool.
    plan: Option<Plan>,
    pub point: Point,
    pub called_at: Duration,
    /// Present from when the stream reaches the round until it starts.
    pub passage: Option<Passage>,
}

impl Round {
    pub fn is_agreed(&self, agreement: &Agreement) -> bool {
        let collective = self.number.is_none_or(|number| agreement.agreed >= number);
        !self.checked
            || (collective
                && self
                    .posts
                    .iter()
                    .all(|&(pair, number)| agreement.is_matched(pair, number)))
    }

    /// Whether its stream has yet to get to it.
    fn is_held(&self) -> bool {
        self.passage.is_none() && self.plan.is_some()
    }

    pub fn describe(&self) -> String {
        describe(self.number, &self.signature)
    }
}

fn describe(number: Option<u64>, signature: &Signature) -> String {
    number
        .map(|number| format!("call {number}, "))
        .unwrap_or_default()
        + &signature.describe(0)
}

impl Member {
    /// The rounds that are not known to have ended, oldest first.
    pub fn unfinished(&self) -> impl Iterator<Item = &Round> {
        self.running
            .iter()
            .map(|(round, _)| round)
            .chain(&self.rounds)
    }

    fn round(&mut self, serial: u64) -> Option<&mut Round> {
        let at = serial.checked_sub(self.rounds.front()?.serial)?;
        self.rounds.get_mut(at as usize)
    }

    pub fn progress(&self) -> Progress {
        let lines: Vec<_> = self
            .recent
            .iter()
            .map(|(number, signature)| describe(*number, signature))
            .collect();
        let held = self.rounds.front().filter(|round| round.is_held());
        Progress {
            called: self.called,
            held_at: held.and_then(|round| round.number),
            last_calls: lines.join("\n"),
        }
    }
}

impl Communicator {
    /// Each member starts with one seat, for the caller to take.
    pub fn new(
        engine: &Arc<Engine>,
        devices: Vec<usize>,
        options: CommunicatorOptions,
        session: Option<Session>,
    ) -> Arc<Self> {
        let members = devices
            .iter()
            .map(|_| Member {
                seats: 1,
                ..Member::default()
            })
            .collect();
        Arc::new(Self {
            engine: Arc::downgrade(engine),
            clock: if session.is_some() {
                Arc::new(SystemScheduler)
            } else {
                engine.scheduler.clone()
            },
            size: session.as_ref().map_or(devices.len(), Session::size),
            first_rank: session.as_ref().map_or(0, Session::rank),
            devices,
            options,
            session,
            offspring: Offspring::default(),
            state: Mutex::new(State {
                members,
                ..State::default()
            }),
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn check(&self) -> Result<()> {
        self.lock().failure.clone().map_or(Ok(()), Err)
    }

    pub fn lost_ranks(&self) -> Vec<usize> {
        let state = self.lock();
        let died = state
            .gone
            .iter()
            .filter(|(_, departure)| departure.called.is_none())
            .map(|(&rank, _)| rank);
        died.chain(state.blamed.iter().copied())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    pub fn wake_sleepers(mut state: MutexGuard<'_, State>) {
        let sleepers = std::mem::take(&mut state.sleepers);
        drop(state);
        sleepers.into_iter().for_each(Waker::wake);
    }

    /// Numbers a member's next round and announces it. This runs under the engine's lock, so that
    /// rounds have the same order here as on their streams. [`accepted`](Self::accepted) follows.
    pub fn enrol(
        self: &Arc<Self>,
        member: usize,
        plan: Plan,
        checked: bool,
        point: Point,
        now: Duration,
    ) -> (Arc<dyn Gate>, Result<()>) {
        let rank = self.first_rank + member;
        let mut state = self.lock();
        // Without a network between the ranks, or with the data on it too, checking costs nothing.
        let checked = checked || self.session.is_none() || state.raw.is_empty();
        let collective = plan.signature(plan.shapes().filter(|shape| shape.pair(rank).is_none()));
        let caller = &mut state.members[member];
        caller.serial += 1;
        caller.called += u64::from(!collective.shapes.is_empty());
        let (serial, number) = (
            caller.serial,
            (!collective.shapes.is_empty()).then_some(caller.called),
        );
        if caller.recent.len() == LAST_CALLS {
            caller.recent.pop_front();
        }
        let signature = plan.signature(plan.shapes());
        caller.recent.push_back((number, signature.clone()));

        let mut outcome = match number.filter(|_| checked) {
            Some(number) => self.count(&mut state, number, Tally::of(rank, collective)),
            None => Ok(()),
        };
        let mut posts = SmallVec::new();
        for (shape, pair) in plan
            .shapes()
            .filter_map(|shape| Some((shape, shape.pair(rank)?)))
        {
            let (end, peer) = if pair.from == rank {
                (End::Sender, pair.to)
            } else {
                (End::Receiver, pair.from)
            };
            let mut place = 0;
            if checked {
                if let Some(session) = &self.session {
                    session.send(peer, &Message::Post(end, plan.signature([shape])));
                }
                outcome = outcome.and(
                    state
                        .agreement
                        .post(pair, end, plan.signature([shape]))
                        .map(|number| place = number),
                );
            }
            posts.push((pair, place));
        }
        let round = Round {
            serial,
            number,
            posts,
            checked,
            signature,
            plan: Some(plan),
            point,
            called_at: now,
            passage: None,
        };
        state.members[member].rounds.push_back(round);
        (
            Arc::new(RoundGate {
                communicator: self.clone(),
                member,
                serial,
            }),
            outcome,
        )
    }

    /// Acts on what [`enrol`](Self::enrol) found, now that the engine's lock is free.
    pub fn accepted(self: &Arc<Self>, outcome: Result<()>) -> Result<()> {
        let state = self.lock();
        let (failure, minded) = (
            outcome.err().or_else(|| state.failure.clone()),
            state.timer_set && state.gone.is_empty(),
        );
        drop(state);
        if let Some(error) = failure {
            self.fail(error, &[]);
            return self.check();
        }
        if minded {
            return Ok(());
        }
        self.mind_deadlines();
        self.check()
    }

    /// Counts some ranks' calls. A full count goes up the tree of ranks, and its verdict comes down.
    pub fn count(&self, state: &mut State, number: u64, tally: Tally) -> Result<()> {
        let needed = self
            .session
            .as_ref()
            .map_or(self.size, Session::subtree_size);
        let Some(tally) = state.agreement.count(number, tally, needed) else {
            return Ok(());
        };
        if let Some((session, parent)) = self
            .session
            .as_ref()
            .and_then(|session| Some((session, session.parent()?)))
        {
            session.send(parent, &Message::Tally(number, tally));
            return Ok(());
        }
        let verdict = tally.verdict(number);
        state.agreement.refused |= verdict.is_err();
        verdict.map(|()| self.agree(state, number))
    }

    pub fn agree(&self, state: &mut State, number: u64) {
        // Nothing after a round that was not agreed may run.
        if !state.agreement.refused {
            state.agreement.agreed = state.agreement.agreed.max(number);
            if let Some(session) = &self.session {
                session
                    .children()
                    .for_each(|child| session.send(child, &Message::Agreed(number)));
            }
        }
    }

    /// Starts the next round of `member` if it can start, and then any that this sets free.
    pub fn advance(self: &Arc<Self>, member: usize) {
        let mut candidates: SmallVec<[usize; 8]> = [member].into_iter().collect();
        while let Some(member) = candidates.pop() {
            let mut state = self.lock();
            let Some(party) = self.party(&state, member) else {
                continue;
            };
            let staged = state.raw.is_empty();
            let checked = state.members[member].rounds[0].checked;
            let start = |&member: &usize| {
                let round = &mut state.members[member].rounds[0];
                Some(Started {
                    member,
                    plan: round.plan.take()?,
                    passage: round.passage.take()?,
                })
            };
            let started: SmallVec<[Started; 1]> = party.iter().filter_map(start).collect();
            drop(state);
            if staged {
                started
                    .into_iter()
                    .for_each(|started| self.run_staged(started));
            } else if self.session.is_some() && checked {
                self.run_native_on_thread(started);
            } else {
                self.run_native(started);
                candidates.extend(party);
            }
        }
    }

    /// The members whose next rounds must start together with that of `member`, if all of them can.
    ///
    /// A backend is given nothing that waits for what it will be given later, so the party takes in
    /// every local rank that it exchanges data with, at any remove.
    fn party(&self, state: &State, member: usize) -> Option<SmallVec<[usize; 8]>> {
        let ready = |member: usize| {
            let round = state.members[member].rounds.front()?;
            (state.failure.is_none()
                && round.passage.is_some()
                && round.is_agreed(&state.agreement))
            .then_some(round)
        };
        let mut party: SmallVec<[usize; 8]> = [member].into_iter().collect();
        ready(member)?;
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
                let other = if post.0.from == member {
                    post.0.to
                } else {
                    post.0.from
                };
                ready(other).filter(|theirs| theirs.posts.contains(post))?;
                party.extend(joined.insert(other).then_some(other));
            }
            at += 1;
        }
        party.sort_unstable();
        Some(party)
    }
}

/// A round whose stream stands still for it.
pub(super) struct Started {
    pub member: usize,
    pub plan: Plan,
    pub passage: Passage,
}

struct RoundGate {
    communicator: Arc<Communicator>,
    member: usize,
    serial: u64,
}

impl Gate for RoundGate {
    fn reached(self: Arc<Self>, passage: Passage) {
        let communicator = &self.communicator;
        if let Some(cause) = passage.failure.clone() {
            return communicator.blame(self.member, cause);
        }
        let mut state = communicator.lock();
        let failure = state.failure.clone();
        match state.members[self.member].round(self.serial) {
            Some(round) => round.passage = Some(passage),
            None => {
                drop(state);
                return passage.finish(failure.map_or(Ok(()), Err));
            }
        }
        drop(state);
        communicator.advance(self.member);
    }

    fn explain(&self) -> (String, Option<Point>) {
        let communicator = &self.communicator;
        let state = communicator.lock();
        let rank = communicator.first_rank + self.member;
        let rounds = &state.members[self.member].rounds;
        let Some(round) = rounds.iter().find(|round| round.serial == self.serial) else {
            return ("a failed collective".into(), None);
        };
        let text = format!("rank {rank}'s {}", round.describe());
        if rounds[0].serial != self.serial {
            return (text, Some(rounds[0].point));
        }
        let absent = communicator.absent(&state, self.member, round);
        if !absent.is_empty() {
            return (
                format!(
                    "{text}, which {} has not called",
                    super::report::Ranks::from_iter(absent)
                ),
                None,
            );
        }
        let mut fronts = state
            .members
            .iter()
            .filter_map(|other| other.rounds.front());
        (
            text,
            fronts
                .find(|theirs| theirs.is_held())
                .map(|theirs| theirs.point),
        )
    }
}

/// Keeps a member in its communicator.
pub(super) struct Seat {
    pub communicator: Arc<Communicator>,
    pub member: usize,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.communicator.vacate(self.member);
    }
}
