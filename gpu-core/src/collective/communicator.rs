//! The state that a communicator's ranks in this process share.
//!
//! The engine's lock may be held while this one is taken, never the other way round. So nothing that
//! reaches the engine, such as a `Passage`, is dropped under this lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;

use super::agreement::Agreement;
use super::departure::Departure;
use super::remote::{Remote, Session};
use super::round::Ledger;
use super::split::Offspring;
use super::staged::Mail;
use crate::backend::{self, CommunicatorOptions, Scheduler, SystemScheduler};
use crate::lock::lock;
use crate::order::Engine;
use crate::{Error, Result};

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

pub(super) struct Member {
    pub seats: usize,
    pub ledger: Ledger,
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

impl State {
    /// Whether a new round needs nothing done to have its deadline and its ranks watched.
    #[inline]
    pub fn is_minded(&self) -> bool {
        self.timer_set && self.gone.is_empty()
    }

    pub fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        self.members.iter().map(|member| &member.ledger)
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
                ledger: Ledger::default(),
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

    #[inline]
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
}
