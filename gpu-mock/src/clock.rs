//! Virtual time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

/// Nanoseconds since the simulator was built. Sums saturate.
pub(crate) type Time = u64;

pub(crate) fn nanoseconds(duration: Duration) -> Time {
    duration.as_nanos().try_into().unwrap_or(Time::MAX)
}

/// The host's time. Calls take none: it moves only when the host waits.
#[derive(Debug, Default)]
pub(crate) struct Clock {
    now: AtomicU64,
    strict: AtomicBool,
}

impl Clock {
    /// Whether the test cares about times, so that no schedule may move the clock of its own accord.
    pub fn is_strict(&self) -> bool {
        self.strict.load(Ordering::Relaxed)
    }

    pub fn make_strict(&self) {
        self.strict.store(true, Ordering::Relaxed);
    }

    pub fn now(&self) -> Time {
        self.now.load(Ordering::Relaxed)
    }

    pub fn advance_to(&self, time: Time) {
        self.now.fetch_max(time, Ordering::Relaxed);
    }
}
