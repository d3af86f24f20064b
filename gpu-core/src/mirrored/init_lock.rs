//! Lets one thread at a time make a value that others wait for, and finds cycles among such waits.

use std::sync::Mutex;
use std::task::Waker;
use std::thread::{self, ThreadId};

use crate::Result;
use crate::backend::{Blocked, Origin, Scheduler};
use crate::error::error;
use crate::sync::lock;

/// A value that is being made.
struct Running {
    /// The address of the slot that it fills.
    slot: usize,
    thread: ThreadId,
    waiters: Vec<(ThreadId, Waker)>,
}

/// One list for all products, so that a cycle through several products and threads shows.
static RUNNING: Mutex<Vec<Running>> = Mutex::new(Vec::new());

/// A thread's sole right to fill one slot. It ends on drop, so also on an error or a panic.
pub(crate) struct InitLock(usize);

impl InitLock {
    /// `slot` is the address of what will hold the value, and `what` names it.
    pub fn take(
        slot: usize,
        what: &(dyn Fn() -> String + Sync),
        scheduler: &dyn Scheduler,
        origin: Origin,
    ) -> Result<Self> {
        let me = thread::current().id();
        let mut cycle = false;
        let explain = || format!("another thread to make {}", what());
        scheduler.checkpoint();
        let outcome = scheduler.block(&Blocked::new(origin, &explain), &mut |waker| {
            let mut running = lock(&RUNNING);
            running
                .iter_mut()
                .for_each(|other| other.waiters.retain(|(thread, _)| *thread != me));
            let Some(at) = running.iter().position(|other| other.slot == slot) else {
                running.push(Running {
                    slot,
                    thread: me,
                    waiters: Vec::new(),
                });
                return true;
            };
            let awaited_by = |waiter: &ThreadId| {
                running
                    .iter()
                    .find(|other| other.waiters.iter().any(|(thread, _)| thread == waiter))
                    .map(|other| other.thread)
            };
            cycle = std::iter::successors(Some(running[at].thread), awaited_by)
                .any(|thread| thread == me);
            if !cycle {
                running[at].waiters.push((me, waker.clone()));
            }
            cycle
        });
        if let Err(error) = outcome {
            lock(&RUNNING)
                .iter_mut()
                .for_each(|other| other.waiters.retain(|(thread, _)| *thread != me));
            return Err(error);
        }
        if cycle {
            return Err(error!(
                Deadlock,
                "the call at {} asks for {}, whose own making is waiting for the answer\n\
                 help: a product cannot depend on itself, directly or through others",
                origin.location,
                what(),
            ));
        }
        Ok(Self(slot))
    }
}

impl Drop for InitLock {
    fn drop(&mut self) {
        let ended: Vec<_> = lock(&RUNNING)
            .extract_if(.., |other| other.slot == self.0)
            .collect();
        ended
            .into_iter()
            .flat_map(|ended| ended.waiters)
            .for_each(|(_, waker)| waker.wake());
    }
}
