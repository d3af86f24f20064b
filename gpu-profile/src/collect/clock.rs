//! The host's time. A range reads it twice, which is most of its cost, so ranges count the
//! processor's ticks where those are steady, and get nanoseconds only when the profile is read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_core::backend::Scheduler;

/// A moment or a length, in the unit of one [`Clock`].
pub(super) type Ticks = i64;

pub(super) enum Clock {
    Cycles {
        start: Instant,
        first: Ticks,
    },
    System {
        start: Instant,
    },
    Backend {
        clock: Arc<dyn Scheduler>,
        start: Duration,
    },
}

/// Turns ticks into time.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    nanoseconds_per_tick: f64,
}

impl Clock {
    pub fn system() -> Self {
        if has_steady_cycles() {
            let (start, first) = both();
            Self::Cycles { start, first }
        } else {
            Self::System {
                start: Instant::now(),
            }
        }
    }

    pub fn of(clock: Arc<dyn Scheduler>) -> Self {
        let start = clock.now();
        Self::Backend { clock, start }
    }

    /// The time since the clock was made.
    pub fn now(&self) -> Duration {
        match self {
            Self::Cycles { start, .. } | Self::System { start } => start.elapsed(),
            Self::Backend { clock, start } => clock.now().saturating_sub(*start),
        }
    }

    /// The ticks since the clock was made.
    #[inline]
    pub fn ticks(&self) -> Ticks {
        match self {
            Self::Cycles { first, .. } => cycles().wrapping_sub(*first),
            _ => self.nanoseconds(),
        }
    }

    #[inline(never)]
    fn nanoseconds(&self) -> Ticks {
        self.now().as_nanos() as Ticks
    }

    pub fn scale(&self) -> Scale {
        let nanoseconds_per_tick = match self {
            Self::Cycles { start, first } => {
                let (now, ticks) = both();
                (now - *start).as_nanos() as f64 / ticks.wrapping_sub(*first).max(1) as f64
            }
            _ => 1.0,
        };
        Scale {
            nanoseconds_per_tick,
        }
    }
}

impl Scale {
    pub fn time(self, ticks: Ticks) -> Duration {
        Duration::from_nanos((ticks as f64 * self.nanoseconds_per_tick) as u64)
    }
}

/// Both clocks at one moment: the closest of a few tries, since a thread can be paused in between.
fn both() -> (Instant, Ticks) {
    let read = || {
        let (before, now) = (cycles(), Instant::now());
        (cycles().wrapping_sub(before), now, before)
    };
    let (_, now, ticks) = read().min(read()).min(read());
    (now, ticks)
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
#[inline]
fn cycles() -> Ticks {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }.cast_signed()
}

/// Linux checks that the counter runs at one rate and agrees between cores before it uses it.
#[cfg(all(target_arch = "x86_64", not(miri)))]
fn has_steady_cycles() -> bool {
    std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource")
        .is_ok_and(|source| source.trim() == "tsc")
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
fn cycles() -> Ticks {
    0
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
fn has_steady_cycles() -> bool {
    false
}
