//! Threads that take turns, so that a seed decides how they interleave.
//!
//! A *member* is a thread of a `check`, a `scope` or `ranks`, or one that the core started for a
//! member. Only the member that has the turn runs, and it passes the turn on at gpulane calls. Any
//! other thread that uses the simulator is a *visitor*: it runs freely and blocks for real. While
//! there is one it might wake anybody, so no deadlock is reported and deadlines take real time.

mod deadlock;
mod probe;
mod role;
mod scheduler;
mod scope;
mod turns;
mod watch;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpu_core::Error;
use gpu_core::backend::Job;
use gpu_core::internal::lock;

use probe::Probe;
use role::Role;
pub(crate) use scheduler::{TurnScheduler, scheduler_of_this_thread};
pub use scope::{JoinHandle, Scope};
use turns::{Id, Status, Turns};

use crate::Schedule;
use crate::clock::{Clock, Time};
use crate::report::{Line, Source};

/// How many turns others get when a thread leaves its scope. One may be polling for that very thread.
const PARTING_TURNS: usize = 1024;

pub(crate) struct Threads {
    turns: Mutex<Turns>,
    clock: Arc<Clock>,
    /// How many threads are running device work, which may take long with no call.
    working: AtomicUsize,
    has_blocked: Arc<AtomicBool>,
}

type Locked<'a> = MutexGuard<'a, Turns>;

thread_local! {
    static KEEPS_TURN: Cell<bool> = const { Cell::new(false) };
}

/// Keeps the calling thread from being switched out while the result lives.
pub(crate) fn keep_turn(threads: &Threads) -> impl Drop {
    struct Kept<'a>(&'a Threads, bool);
    impl Drop for Kept<'_> {
        fn drop(&mut self) {
            KEEPS_TURN.set(self.1);
            self.0.working.fetch_sub(1, Ordering::Relaxed);
        }
    }
    threads.working.fetch_add(1, Ordering::Relaxed);
    Kept(threads, KEEPS_TURN.replace(true))
}

/// Ends a thread's membership when it is dropped.
pub(crate) struct Membership<'a> {
    threads: &'a Arc<Threads>,
    /// `None` if the thread was a member already, and stays one.
    id: Option<Id>,
    /// Whether the thread goes on, and may use the simulator again.
    goes_on: bool,
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        let threads = self.threads;
        let mut turns = threads.arrive(id);
        // The library's threads get as far as they can first, or they would race with what follows.
        for _ in 0..if self.goes_on { PARTING_TURNS } else { 0 } {
            if !turns.give_way(id) {
                break;
            }
            turns = threads.await_turn(turns, id);
        }
        turns.remove(id);
        turns.visitors += usize::from(self.goes_on);
        role::set(threads, self.goes_on.then_some(Role::Visitor));
        threads.dispatch(&mut turns);
    }
}

impl Threads {
    pub fn new(schedule: Schedule, clock: Arc<Clock>) -> Arc<Self> {
        Arc::new(Self {
            turns: Mutex::new(Turns::new(schedule)),
            clock,
            working: AtomicUsize::new(0),
            has_blocked: watch::has_blocked(),
        })
    }

    /// Makes the calling thread a member.
    pub fn enter(self: &Arc<Self>, source: Source) -> Membership<'_> {
        let role = role::get(self);
        if matches!(role, Some(Role::Member(_))) {
            return Membership {
                threads: self,
                id: None,
                goes_on: true,
            };
        }
        let mut turns = lock(&self.turns);
        turns.visitors -= usize::from(role.is_some());
        let id = turns.add(format!("the thread that entered at {}", Line(source)));
        self.dispatch(&mut turns);
        drop(turns);
        self.begin(id, true)
    }

    /// Makes the calling thread the member `id`, and waits for its first turn.
    fn begin(self: &Arc<Self>, id: Id, goes_on: bool) -> Membership<'_> {
        role::set(self, Some(Role::Member(id)));
        let probe = Probe::of_this_thread();
        let mut turns = lock(&self.turns);
        turns[id].probe = probe;
        drop(self.await_turn(turns, id));
        Membership {
            threads: self,
            id: Some(id),
            goes_on,
        }
    }

    /// The calling thread's id if it is a member. Any other thread becomes a visitor.
    fn member(self: &Arc<Self>) -> Option<Id> {
        match role::get(self) {
            Some(Role::Member(id)) => return Some(id).filter(|_| !KEEPS_TURN.get()),
            Some(Role::Visitor) => {}
            None => {
                if role::set(self, Some(Role::Visitor)) {
                    let mut turns = lock(&self.turns);
                    turns.visitors += 1;
                    turns.strayed = true;
                }
            }
        }
        None
    }

    fn visitor_left(self: &Arc<Self>) {
        let mut turns = lock(&self.turns);
        turns.visitors -= 1;
        self.dispatch(&mut turns);
    }

    /// Locks the turns for the member `id`, once it has the turn. It lacks it only after it strayed.
    fn arrive(self: &Arc<Self>, id: Id) -> Locked<'_> {
        let mut turns = lock(&self.turns);
        if turns[id].status == Status::Astray {
            turns.set_status(id, Status::Ready);
            self.dispatch(&mut turns);
            turns = self.await_turn(turns, id);
        }
        turns.calls += 1;
        watch::let_strays_settle(self, turns, id)
    }

    /// Gives up the turn with this `status`, and waits to get it back.
    fn pause<'a>(self: &'a Arc<Self>, mut turns: Locked<'a>, id: Id, status: Status) -> Locked<'a> {
        turns.set_status(id, status);
        self.dispatch(&mut turns);
        self.await_turn(turns, id)
    }

    fn await_turn<'a>(self: &'a Arc<Self>, mut turns: Locked<'a>, id: Id) -> Locked<'a> {
        let bell = turns[id].bell.clone();
        let mut patience = match turns[id].status {
            Status::Blocked {
                deadline: Some(deadline),
            } => Instant::now().checked_add(Duration::from_nanos(
                deadline.saturating_sub(self.clock.now()),
            )),
            _ => None,
        };
        turns[id].parked = true;
        while turns.running != Some(id) {
            let Some(limit) = patience else {
                turns = bell.wait(turns).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let left = limit.saturating_duration_since(Instant::now());
            (turns, _) = bell
                .wait_timeout(turns, left)
                .unwrap_or_else(PoisonError::into_inner);
            match turns[id].status {
                Status::Blocked {
                    deadline: Some(deadline),
                } if left.is_zero() && turns.is_open() => {
                    self.clock.advance_to(deadline);
                    turns.set_status(id, Status::Ready);
                    self.dispatch(&mut turns);
                }
                Status::Blocked { .. } if left.is_zero() => {
                    patience = Some(Instant::now() + Duration::from_millis(10))
                }
                Status::Blocked { .. } => {}
                _ => patience = None,
            }
        }
        turns[id].parked = false;
        turns.calls += 1;
        turns
    }

    /// If nobody has the turn, gives it to a member that can use it. To find one it moves the clock,
    /// and as a last resort reports a deadlock.
    fn dispatch(self: &Arc<Self>, turns: &mut Turns) {
        while turns.running.is_none() {
            let now = self.clock.now();
            turns.wake_due(now);
            while let Some(job) = turns.take_due_timer(now) {
                // With no thread to run it on, the timeout is lost, and a deadlock is reported instead.
                let _ = self.start(turns, "a timeout", job);
            }
            if turns.hand_on() {
                return;
            }
            match turns.next_alarm() {
                Some(time) => self.clock.advance_to(time),
                None if !turns.is_open() && deadlock::report(turns) => {}
                None => return,
            }
        }
    }

    /// Adds a member that has no thread yet.
    fn enlist(self: &Arc<Self>, turns: &mut Turns, name: String) -> Id {
        let id = turns.add(name);
        watch::ensure(self, turns);
        id
    }

    /// Runs `job` on a new member.
    fn start(self: &Arc<Self>, turns: &mut Turns, name: &str, job: Job) -> std::io::Result<()> {
        let (id, threads) = (
            self.enlist(turns, format!("gpulane's thread ({name})")),
            self.clone(),
        );
        // Dropping a job runs the core's code, so one that cannot start must not be dropped under the lock.
        let job = Arc::new(Mutex::new(Some(job)));
        let shared = job.clone();
        let started = std::thread::Builder::new()
            .name("simulated".into())
            .spawn(move || {
                let _membership = threads.begin(id, false);
                let job = lock(&shared).take();
                job.into_iter().for_each(|job| job());
            });
        started.map(drop).inspect_err(|_| {
            turns.remove(id);
            turns.unstarted.extend(lock(&job).take());
        })
    }

    /// Lets other members run until the clock says `time`.
    pub fn sleep_until(self: &Arc<Self>, time: Time) {
        match self.member() {
            Some(id) if time > self.clock.now() => {
                drop(self.pause(self.arrive(id), id, Status::Sleeping { until: time }))
            }
            _ => self.clock.advance_to(time),
        }
    }

    /// Waits until the member `other` has ended.
    fn join(self: &Arc<Self>, other: Id) {
        let Some(id) = self.member() else { return };
        let mut turns = self.arrive(id);
        while let Some(joined) = turns.members.get_mut(&other) {
            joined.joiners.push(id);
            turns = self.pause(turns, id, Status::Joining);
        }
    }

    /// Waits until the calling member is the only one. Returns the deadlock that others ran into
    /// meanwhile, if any.
    pub fn outlast_others(self: &Arc<Self>) -> Option<Error> {
        let id = self.member()?;
        self.arrive(id).deadlock = None;
        loop {
            let turns = self.arrive(id);
            let Some(&other) = turns.members.keys().find(|&&other| other != id) else {
                return turns.deadlock.clone();
            };
            drop(turns);
            self.join(other);
        }
    }

    /// Drops the timeouts that have not come, and says whether anything escaped the schedule.
    pub fn close(&self) -> bool {
        let mut turns = lock(&self.turns);
        let (timers, strayed) = (std::mem::take(&mut turns.timers), turns.strayed);
        drop(turns);
        drop(timers);
        strayed
    }
}
