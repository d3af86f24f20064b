//! A lock, a barrier and a channel that the simulator schedules.
//!
//! They are used as those of [`std::sync`] are. The simulator notices that a thread blocks on one of
//! those only after some real time, so a seed may not replay. It is told of each use of these, so a
//! seed replays on every system, and a deadlock is reported at once. On any other thread than the
//! simulator's they simply block.
//!
//! ```
//! use gpu_mock::{Mock, sync};
//!
//! Mock::builder().check(|mock| {
//!     let stream = mock.device(0)?.stream("main")?;
//!     let (sender, receiver) = sync::channel();
//!     mock.scope(|scope| {
//!         scope.spawn(|| sender.send(stream.upload(&[7])).unwrap());
//!         assert_eq!(stream.download(&receiver.recv().unwrap()?)?.wait()?, [7]);
//!         Ok(())
//!     })
//! });
//! ```
//!
//! # Panics
//!
//! A wait that is part of a deadlock panics with each thread's chain of waits.

use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::mpsc::{self, RecvError, SendError, TryRecvError};
use std::sync::{Arc, LockResult, PoisonError, TryLockError};
use std::task::Waker;

use gpu_core::backend::{Blocked, Origin};
use gpu_core::internal::lock;

use crate::report::{Line, Source};
use crate::threads::scheduler_of_this_thread;

/// The threads that wait for something to change.
#[derive(Debug, Default)]
struct Waiters(std::sync::Mutex<Vec<Waker>>);

impl Waiters {
    /// Lets other threads run, and then waits until `attempt` succeeds.
    #[track_caller]
    fn wait<T>(
        &self,
        what: impl Fn() -> String + Sync,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> T {
        let scheduler = scheduler_of_this_thread();
        scheduler.checkpoint();
        let mut outcome = attempt();
        loop {
            if let Some(outcome) = outcome {
                return outcome;
            }
            let blocked = Blocked::new(Origin::caller(), &what);
            let waited = scheduler.block(&blocked, &mut |waker| {
                if outcome.is_none() {
                    lock(&self.0).push(waker.clone());
                    outcome = attempt();
                }
                outcome.is_some()
            });
            if let Err(error) = waited {
                panic!("{error}");
            }
        }
    }

    fn wake(&self) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// Wakes the waiters when it is dropped. As a struct's last field, that is after the others.
#[derive(Clone, Debug)]
struct WakeOnDrop<W: Deref<Target = Waiters>>(W);

impl<W: Deref<Target = Waiters>> Drop for WakeOnDrop<W> {
    fn drop(&mut self) {
        self.0.wake();
    }
}

/// Like [`std::sync::Mutex`].
#[derive(Debug, Default)]
pub struct Mutex<T> {
    inner: std::sync::Mutex<T>,
    /// Where it was last locked.
    holder: std::sync::Mutex<Option<Source>>,
    waiters: Waiters,
}

/// Holds a [`Mutex`] until it is dropped.
#[derive(Debug)]
#[must_use = "the mutex is unlocked when this is dropped"]
pub struct MutexGuard<'a, T> {
    inner: std::sync::MutexGuard<'a, T>,
    _waiters: WakeOnDrop<&'a Waiters>,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self {
            inner: std::sync::Mutex::new(value),
            holder: std::sync::Mutex::new(None),
            waiters: Waiters(std::sync::Mutex::new(Vec::new())),
        }
    }

    /// Waits for the lock. It is an error if a thread panicked while it held it.
    #[track_caller]
    pub fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        let holder = &self.holder;
        let what = || match *lock(holder) {
            Some(source) => format!("a mutex that was locked at {}", Line(source)),
            None => "a mutex".to_owned(),
        };
        let guard = |inner| MutexGuard {
            inner,
            _waiters: WakeOnDrop(&self.waiters),
        };
        let locked = self.waiters.wait(what, || match self.inner.try_lock() {
            Ok(inner) => Some(Ok(guard(inner))),
            Err(TryLockError::Poisoned(error)) => {
                Some(Err(PoisonError::new(guard(error.into_inner()))))
            }
            Err(TryLockError::WouldBlock) => None,
        });
        *lock(holder) = Some(Location::caller());
        locked
    }

    /// The value. It is an error if a thread panicked while it held the lock.
    pub fn into_inner(self) -> LockResult<T> {
        self.inner.into_inner()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// Like [`std::sync::Barrier`].
#[derive(Debug)]
pub struct Barrier {
    threads: u64,
    /// How many calls of `wait` there have been.
    arrivals: std::sync::Mutex<u64>,
    waiters: Waiters,
}

/// What [`Barrier::wait`] gives.
#[derive(Clone, Copy, Debug)]
pub struct BarrierWaitResult(bool);

impl BarrierWaitResult {
    /// True for one thread of each round: the last to arrive.
    pub fn is_leader(&self) -> bool {
        self.0
    }
}

impl Barrier {
    /// A barrier for so many `threads`. It can be used any number of times.
    pub fn new(threads: usize) -> Self {
        Self {
            threads: threads.max(1) as u64,
            arrivals: std::sync::Mutex::new(0),
            waiters: Waiters::default(),
        }
    }

    /// Waits until all the threads have called this.
    #[track_caller]
    pub fn wait(&self) -> BarrierWaitResult {
        let what = || {
            let (arrived, threads) = (*lock(&self.arrivals) % self.threads, self.threads);
            format!("a barrier that {arrived} of {threads} threads have reached")
        };
        let mut place = None;
        let is_leader = self.waiters.wait(what, || {
            let mut arrivals = lock(&self.arrivals);
            let place = *place.get_or_insert_with(|| {
                *arrivals += 1;
                *arrivals
            });
            let last = place.next_multiple_of(self.threads);
            (*arrivals >= last).then_some(place == last)
        });
        if is_leader {
            self.waiters.wake();
        }
        BarrierWaitResult(is_leader)
    }
}

/// Like [`std::sync::mpsc::channel`].
pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let ((sender, receiver), waiters) = (mpsc::channel(), Arc::<Waiters>::default());
    (
        Sender {
            inner: sender,
            waiters: WakeOnDrop(waiters.clone()),
        },
        Receiver {
            inner: receiver,
            waiters,
        },
    )
}

/// The sending half of a [`channel`].
#[derive(Debug)]
pub struct Sender<T> {
    inner: mpsc::Sender<T>,
    waiters: WakeOnDrop<Arc<Waiters>>,
}

impl<T> Sender<T> {
    /// Sends `value` with no wait. It is an error if the receiver is gone.
    pub fn send(&self, value: T) -> Result<(), SendError<T>> {
        scheduler_of_this_thread().checkpoint();
        self.inner.send(value)?;
        self.waiters.0.wake();
        Ok(())
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            waiters: self.waiters.clone(),
        }
    }
}

/// The receiving half of a [`channel`].
#[derive(Debug)]
pub struct Receiver<T> {
    inner: mpsc::Receiver<T>,
    waiters: Arc<Waiters>,
}

impl<T> Receiver<T> {
    /// Waits for a value. It is an error if there is none and all the senders are gone.
    #[track_caller]
    pub fn recv(&self) -> Result<T, RecvError> {
        let what = || "a message on a channel".to_owned();
        self.waiters.wait(what, || match self.inner.try_recv() {
            Err(TryRecvError::Empty) => None,
            outcome => Some(outcome.map_err(|_| RecvError)),
        })
    }

    /// A value, if one has been sent.
    pub fn try_recv(&self) -> Result<T, TryRecvError> {
        scheduler_of_this_thread().checkpoint();
        self.inner.try_recv()
    }

    /// The values, until all the senders are gone.
    pub fn iter(&self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.recv().ok())
    }
}
