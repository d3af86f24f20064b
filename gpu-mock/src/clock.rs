//! Virtual time.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Nanoseconds since the simulator was built. Sums saturate.
pub(crate) type Time = u64;

pub(crate) fn nanoseconds(duration: Duration) -> Time {
    duration.as_nanos().try_into().unwrap_or(Time::MAX)
}

/// The host's time. Calls take none: it moves only when the host waits.
#[derive(Debug, Default)]
pub(crate) struct Clock(AtomicU64);

impl Clock {
    pub fn now(&self) -> Time {
        self.0.load(Ordering::Relaxed)
    }

    pub fn advance_to(&self, time: Time) {
        self.0.fetch_max(time, Ordering::Relaxed);
    }
}
