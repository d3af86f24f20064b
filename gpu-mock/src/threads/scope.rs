//! Scoped threads that the schedule interleaves.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::thread;

use gpu_core::backend::Scheduler;
use gpu_core::internal::lock;

use super::turns::Id;
use super::{Threads, TurnScheduler};
use crate::report::Line;

/// Starts threads that may borrow from the caller. See [`Mock::scope`](crate::Mock::scope).
pub struct Scope<'scope, 'env> {
    scope: &'scope thread::Scope<'scope, 'env>,
    threads: Arc<Threads>,
    /// Each thread, and where its panic is kept until someone takes it.
    started: Mutex<Vec<(Id, Panic)>>,
}

type Panic = Arc<Mutex<Option<Box<dyn std::any::Any + Send>>>>;

/// A thread of a [`Scope`].
pub struct JoinHandle<'scope, T> {
    /// `None` if the thread could not start.
    handle: Option<thread::ScopedJoinHandle<'scope, Option<T>>>,
    threads: Arc<Threads>,
    id: Id,
    panic: Panic,
}

impl<'scope, 'env> Scope<'scope, 'env> {
    #[track_caller]
    pub(crate) fn run<T>(
        threads: &Arc<Threads>,
        body: impl for<'any> FnOnce(&Scope<'any, 'env>) -> T,
    ) -> T {
        let _membership = threads.enter(Location::caller());
        thread::scope(|scope| {
            let scope = Scope {
                scope,
                threads: threads.clone(),
                started: Mutex::default(),
            };
            // Even after a panic the threads need their turns, or they would never end.
            let mut outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
            let started = std::mem::take(&mut *lock(&scope.started));
            for (id, panic) in started {
                threads.join(id);
                if let Some(payload) = lock(&panic).take() {
                    outcome = outcome.and(Err(payload));
                }
            }
            outcome
        })
        .unwrap_or_else(|payload| resume_unwind(payload))
    }

    /// Runs `body` on a new thread. If it panics, so does the scope or the one who joins it.
    #[track_caller]
    pub fn spawn<T: Send + 'scope>(
        &self,
        body: impl FnOnce() -> T + Send + 'scope,
    ) -> JoinHandle<'scope, T> {
        let number = lock(&self.started).len() + 1;
        let handle = self.start(
            format!("thread {number}, spawned at {},", Line(Location::caller())),
            body,
        );
        TurnScheduler(self.threads.clone()).checkpoint();
        handle
    }

    pub(crate) fn start<T: Send + 'scope>(
        &self,
        name: String,
        body: impl FnOnce() -> T + Send + 'scope,
    ) -> JoinHandle<'scope, T> {
        let (threads, panic) = (self.threads.clone(), Panic::default());
        let mut turns = lock(&self.threads.turns);
        let id = threads.enlist(&mut turns, name);
        drop(turns);
        let kept = panic.clone();
        let run = move || {
            let _membership = threads.begin(id, false);
            catch_unwind(AssertUnwindSafe(body))
                .map_err(|payload| *lock(&kept) = Some(payload))
                .ok()
        };
        let handle = thread::Builder::new()
            .name("simulated".into())
            .spawn_scoped(self.scope, run);
        let mut turns = lock(&self.threads.turns);
        if let Err(cause) = &handle {
            turns.remove(id);
            *lock(&panic) = Some(Box::new(format!("cannot start a thread: {cause}")));
        }
        self.threads.dispatch(&mut turns);
        drop(turns);
        lock(&self.started).push((id, panic.clone()));
        JoinHandle {
            handle: handle.ok(),
            threads: self.threads.clone(),
            id,
            panic,
        }
    }
}

impl<T> JoinHandle<'_, T> {
    /// Waits for the thread's result.
    ///
    /// # Panics
    ///
    /// If the thread did, with the same payload.
    pub fn join(self) -> T {
        self.threads.join(self.id);
        // The thread is past its last turn, so this wait is short, and no reason to switch.
        let turn = self
            .threads
            .member()
            .map(|_| super::keep_turn(&self.threads));
        let value = self.handle.and_then(|handle| handle.join().ok().flatten());
        drop(turn);
        value.unwrap_or_else(|| {
            let payload = lock(&self.panic).take();
            resume_unwind(payload.unwrap_or_else(|| Box::new("a simulated thread panicked")))
        })
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for JoinHandle<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}
