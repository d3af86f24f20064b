//! What a profiler sees of a program's ranges.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use gpu_core::backend::{self, RangeInfo, RangeSubscription, subscribe_to_ranges};

use crate::host::lock;

/// A call that a sink gets.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Seen {
    Push(String),
    Pop,
}

impl Seen {
    /// The push of the range `r{r}`.
    pub fn push(r: usize) -> Self {
        Self::Push(format!("r{r}"))
    }
}

impl fmt::Debug for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Push(name) => write!(f, "push {name}"),
            Self::Pop => f.write_str("pop"),
        }
    }
}

struct Log {
    /// A sink hears the whole process, in which other programs run too.
    thread: ThreadId,
    seen: Mutex<Vec<Seen>>,
}

impl Log {
    fn add(&self, seen: Seen) {
        if thread::current().id() == self.thread {
            lock(&self.seen).push(seen);
        }
    }
}

impl backend::Range for Log {
    fn push(&self, range: &RangeInfo<'_>) {
        self.add(Seen::Push(range.name.into()));
    }

    fn pop(&self) {
        self.add(Seen::Pop);
    }

    // Programs open no spans.
    fn start(&self, _: &RangeInfo<'_>) -> u64 {
        0
    }

    fn end(&self, _: u64) {}
}

/// Follows the ranges of the thread that made it.
pub(super) struct Sink {
    log: Arc<Log>,
    _subscription: RangeSubscription,
}

impl Sink {
    pub fn subscribe() -> Self {
        let log = Arc::new(Log {
            thread: thread::current().id(),
            seen: Mutex::default(),
        });
        Self {
            _subscription: subscribe_to_ranges(log.clone()),
            log,
        }
    }

    /// What it has seen since it was last asked.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut *lock(&self.log.seen))
    }
}
