//! Ranked locks, lists of waiting threads, work that is put off until no lock is held, and the
//! library's own threads.

mod defer;
mod exit;
mod forks;
mod mutex;
pub(crate) mod threads;
mod wait_list;

pub(crate) use defer::{CriticalSection, defer};
pub use exit::{at_exit, run_exit_handlers};
pub use forks::Forks;
pub use mutex::lock;
pub(crate) use mutex::{Mutex, MutexGuard, Rank, assert_unlocked};
pub(crate) use wait_list::{WaitList, Wakeups};

// The unit tests run the core's locks and atomics under shuttle, which picks each interleaving.
#[cfg(test)]
pub(crate) use shuttle::{
    sync::{self as primitives, atomic},
    thread_local,
};
#[cfg(not(test))]
pub(crate) use std::{
    sync::{self as primitives, atomic},
    thread_local,
};

/// A number that no other live thread has.
pub(crate) fn thread_id() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}
