//! Mutexes that ignore poison. Debug builds check the order in which they are taken.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;

use super::{primitives, thread_local};

/// The order of the core's locks. A thread takes a lock only if all that it holds rank lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rank {
    /// A backend's open captures.
    Captures,
    /// A communicator's rounds and votes.
    Communicator,
    /// A buffer's history. A thread may hold several, which it takes by rising id.
    Buffer,
    /// A pool's free lists.
    Pool,
    /// Held while a failure spreads from queue to queue.
    Failures,
    /// A stream's queue.
    Queue,
    /// No other lock is taken under it.
    Leaf,
}

const RANKS: usize = Rank::Leaf as usize + 1;

thread_local! {
    /// How many locks of each rank this thread holds.
    static HELD: Cell<[usize; RANKS]> = const { Cell::new([0; RANKS]) };
}

pub(crate) struct Mutex<T> {
    rank: Rank,
    inner: primitives::Mutex<T>,
}

impl<T> Mutex<T> {
    pub fn new(rank: Rank, value: T) -> Self {
        Self {
            rank,
            inner: primitives::Mutex::new(value),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard {
            _held: Held::new(self.rank),
            inner: self.inner.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }
}

pub(crate) struct MutexGuard<'a, T> {
    inner: primitives::MutexGuard<'a, T>,
    _held: Held,
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// A lock's entry in `HELD`. Release builds keep none.
struct Held(#[cfg(debug_assertions)] Rank);

#[cfg(not(debug_assertions))]
impl Held {
    #[inline(always)]
    fn new(_: Rank) -> Self {
        Self()
    }
}

#[cfg(debug_assertions)]
impl Held {
    fn new(rank: Rank) -> Self {
        HELD.with(|cell| {
            let mut held = cell.get();
            let forbidden = &held[rank as usize + usize::from(rank == Rank::Buffer)..];
            assert!(
                forbidden == &[0; RANKS][..forbidden.len()],
                "a lock of rank {rank:?} is taken out of order; the thread holds {held:?} by rank"
            );
            held[rank as usize] += 1;
            cell.set(held);
        });
        Self(rank)
    }
}

#[cfg(debug_assertions)]
impl Drop for Held {
    fn drop(&mut self) {
        HELD.with(|cell| {
            let mut held = cell.get();
            held[self.0 as usize] -= 1;
            cell.set(held);
        });
    }
}

/// Checks, in debug builds, that this thread holds no ranked lock. It goes before each call of code
/// that is not the core's.
#[inline(always)]
pub(crate) fn assert_unlocked() {
    debug_assert_eq!(HELD.with(Cell::get), [0; RANKS], "locks are held, by rank");
}

/// Locks a mutex that has no rank. No user code runs under gpulane's locks, and `Drop` must work
/// while unwinding, so poison tells nothing.
#[inline(always)]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
