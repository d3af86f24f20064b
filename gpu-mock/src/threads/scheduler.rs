//! The core's way to block, start threads and tell time, on the simulator's turns and clock.

use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use gpu_core::backend::{Blocked, Job, Scheduler, SystemScheduler};
use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use super::Threads;
use super::role::{self, Role};
use super::turns::{Id, Status, Testimony};
use crate::clock::{Time, nanoseconds};
use crate::reentry::check_outside_kernel;
use crate::report::Line;

/// How much longer a member's timeout takes in real time when only members run. It ends a loop that
/// polls for ever, and is long enough that a busy machine changes no outcome.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) struct TurnScheduler(pub Arc<Threads>);

/// The scheduler of the simulator whose member the calling thread is, or else the system's.
pub(crate) fn scheduler_of_this_thread() -> Box<dyn Scheduler> {
    match role::membership() {
        Some(threads) => Box::new(TurnScheduler(threads)),
        None => Box::new(SystemScheduler),
    }
}

struct MemberWaker(Weak<Threads>, Id);

impl Wake for MemberWaker {
    fn wake(self: Arc<Self>) {
        let Some(threads) = self.0.upgrade() else {
            return;
        };
        let mut turns = lock(&threads.turns);
        let Some(member) = turns.members.get_mut(&self.1) else {
            return;
        };
        member.woken = true;
        if matches!(member.status, Status::Blocked { .. }) {
            turns.set_status(self.1, Status::Ready);
            threads.dispatch(&mut turns);
        }
    }
}

impl TurnScheduler {
    /// The moment on the real clock that is as far away as `deadline` is on the virtual one.
    fn in_real_time(&self, deadline: Duration) -> Duration {
        SystemScheduler
            .now()
            .saturating_add(deadline.saturating_sub(self.now()))
    }

    fn block_member(
        &self,
        id: Id,
        blocked: &Blocked<'_>,
        ready: &mut dyn FnMut(&Waker) -> bool,
    ) -> Result<bool> {
        let threads = &self.0;
        let waker = Waker::from(Arc::new(MemberWaker(Arc::downgrade(threads), id)));
        let deadline = blocked.deadline.map(just_past);
        while !ready(&waker) {
            let mut turns = threads.arrive(id);
            turns.epoch += 1;
            loop {
                match std::mem::take(&mut turns[id].testimony) {
                    Testimony::Verdict(error) => return Err(error),
                    _ if std::mem::take(&mut turns[id].woken) => {
                        turns.epoch += 1;
                        break;
                    }
                    _ if deadline.is_some_and(|deadline| deadline <= threads.clock.now()) => {
                        return Ok(false);
                    }
                    Testimony::Asked => {
                        drop(turns);
                        let text = format!(
                            "waits at {} for {}",
                            Line(blocked.origin.location),
                            (blocked.explain)()
                        );
                        turns = threads.arrive(id);
                        turns[id].testimony = Testimony::Given(turns.epoch, text);
                    }
                    given => {
                        turns[id].testimony = given;
                        turns = threads.pause(turns, id, Status::Blocked { deadline });
                    }
                }
            }
        }
        Ok(true)
    }

    /// Runs `job` as a visitor that has been counted already.
    fn visit(threads: &Arc<Threads>, job: Job) {
        struct Visit<'a>(&'a Arc<Threads>);
        impl Drop for Visit<'_> {
            fn drop(&mut self) {
                // The thread is one of a pool, and lives on.
                role::set(self.0, None);
                self.0.visitor_left();
            }
        }
        if matches!(role::get(threads), Some(Role::Visitor)) {
            threads.visitor_left();
        }
        role::set(threads, Some(Role::Visitor));
        let _visit = Visit(threads);
        job();
    }

    /// Runs a member's timeout if the virtual clock has not come to it by the real time `when`.
    fn back_up(
        threads: Weak<Threads>,
        timer: (Time, u64),
        when: Duration,
        last: bool,
    ) -> Result<()> {
        let job = move || {
            let Some(strong) = threads.upgrade() else {
                return;
            };
            let mut turns = lock(&strong.turns);
            if !turns.timers.contains_key(&timer) {
                return;
            }
            if last || turns.is_open() {
                strong.clock.advance_to(timer.0.saturating_add(1));
                while let Some(job) = turns.take_due_timer(strong.clock.now()) {
                    let _ = strong.start(&mut turns, "a timeout", job);
                }
                strong.dispatch(&mut turns);
            } else {
                drop(turns);
                let _ = Self::back_up(threads, timer, when.saturating_add(GRACE), true);
            }
        };
        SystemScheduler.at(when, Box::new(job))
    }
}

fn just_past(deadline: Duration) -> Time {
    nanoseconds(deadline).saturating_add(1)
}

impl Scheduler for TurnScheduler {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.0.clock.now())
    }

    fn block(&self, blocked: &Blocked<'_>, ready: &mut dyn FnMut(&Waker) -> bool) -> Result<bool> {
        check_outside_kernel()?;
        if let Some(id) = self.0.member() {
            return self.block_member(id, blocked, ready);
        }
        let real = blocked.until(blocked.deadline.map(|deadline| self.in_real_time(deadline)));
        let in_time = SystemScheduler.block(&real, ready)?;
        if let Some(deadline) = blocked.deadline.filter(|_| !in_time) {
            self.0.clock.advance_to(just_past(deadline));
        }
        Ok(in_time)
    }

    fn spawn(&self, name: &str, job: Job) -> Result<()> {
        let threads = self.0.clone();
        let is_member = threads.member().is_some();
        let mut turns = lock(&self.0.turns);
        if !is_member {
            turns.visitors += 1;
            drop(turns);
            let started = SystemScheduler.spawn(name, Box::new(move || Self::visit(&threads, job)));
            return started.inspect_err(|_| self.0.visitor_left());
        }
        let started = threads.start(&mut turns, name, job);
        threads.dispatch(&mut turns);
        let unstarted = std::mem::take(&mut turns.unstarted);
        drop(turns);
        drop(unstarted);
        started.map_err(|cause| {
            Error::caused_by(
                ErrorKind::Other,
                format_args!("cannot start a thread for {name}"),
                cause,
            )
        })
    }

    fn at(&self, deadline: Duration, job: Job) -> Result<()> {
        let (when, weak) = (self.in_real_time(deadline), Arc::downgrade(&self.0));
        if self.0.member().is_some() {
            let mut turns = lock(&self.0.turns);
            let timer = (nanoseconds(deadline), turns.next_number());
            turns.timers.insert(timer, job);
            drop(turns);
            return Self::back_up(weak, timer, when, false);
        }
        let job = move || {
            let Some(threads) = weak.upgrade() else {
                return;
            };
            threads.clock.advance_to(just_past(deadline));
            lock(&threads.turns).visitors += 1;
            Self::visit(&threads, job);
        };
        SystemScheduler.at(when, Box::new(job))
    }

    fn checkpoint(&self) {
        let threads = &self.0;
        let Some(id) = threads.member() else { return };
        let mut turns = threads.arrive(id);
        if let Some(time) = turns.checkpoint(id, threads.clock.now()) {
            threads.clock.advance_to(time);
        }
        while let Some(job) = turns.take_due_timer(threads.clock.now()) {
            let _ = threads.start(&mut turns, "a timeout", job);
        }
        if turns.running != Some(id) {
            drop(threads.await_turn(turns, id));
        }
    }
}

impl fmt::Debug for TurnScheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TurnScheduler({:?})", self.now())
    }
}
