//! How often a range was open, and for how long.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use gpu_core::backend::RangeInfo;

use super::clock::Ticks;

/// The calls of one range.
#[derive(Clone, Default)]
pub(super) struct Totals {
    pub calls: u64,
    pub ticks: Ticks,
    /// The part of `ticks` that went on measuring.
    pub overhead: Duration,
    /// The calls that the timeline lacks.
    pub unlisted: u64,
    /// The latest of each, with when it was given.
    pub color: Option<(Ticks, i64)>,
    pub value: Option<(Ticks, i64)>,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.ticks = self.ticks.saturating_add(other.ticks);
        self.overhead += other.overhead;
        self.unlisted += other.unlisted;
        self.color = self.color.max(other.color);
        self.value = self.value.max(other.value);
    }
}

/// [`Totals`] that one thread writes and any may read.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Tally {
    calls: AtomicU64,
    /// Twice the sum of all ends less all starts, plus one while a call is open. It is one word so
    /// that a reader never sees half of a call's end.
    balance: AtomicI64,
    overhead: AtomicU64,
    unlisted: AtomicU64,
    color: Latest,
    value: Latest,
}

#[derive(Default)]
struct Latest {
    /// One more than when it was given, or zero.
    when: AtomicI64,
    what: AtomicI64,
}

impl Latest {
    #[inline]
    fn set(&self, now: Ticks, what: Option<i64>) {
        if let Some(what) = what {
            self.what.store(what, Relaxed);
            self.when.store(now.max(0) + 1, Relaxed);
        }
    }

    fn get(&self) -> Option<(Ticks, i64)> {
        let when = self.when.load(Relaxed);
        (when > 0).then(|| (when - 1, self.what.load(Relaxed)))
    }
}

/// With one writer, this needs no locked instruction.
#[inline]
fn raise(counter: &AtomicU64, by: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}

impl Tally {
    #[inline]
    fn shift(&self, by: Ticks) {
        let balance = self.balance.load(Relaxed);
        self.balance.store(balance.wrapping_add(by), Relaxed);
    }

    #[inline]
    pub fn open(&self, now: Ticks, info: &RangeInfo<'_>) {
        raise(&self.calls, 1);
        self.shift(1 - 2 * now);
        self.color.set(now, info.color.map(i64::from));
        self.value.set(now, info.value);
    }

    #[inline]
    pub fn close(&self, now: Ticks) {
        self.shift(2 * now - 1);
    }

    /// The timeline lacks a call.
    #[inline]
    pub fn unlist(&self) {
        raise(&self.unlisted, 1);
    }

    /// Part of the open call went on measuring.
    pub fn discount(&self, time: Duration) {
        raise(&self.overhead, time.as_nanos() as u64);
    }

    pub fn read(&self, now: Ticks) -> Totals {
        let balance = self.balance.load(Relaxed);
        Totals {
            calls: self.calls.load(Relaxed),
            ticks: ((balance >> 1) + (balance & 1) * now).max(0),
            overhead: Duration::from_nanos(self.overhead.load(Relaxed)),
            unlisted: self.unlisted.load(Relaxed),
            color: self.color.get(),
            value: self.value.get(),
        }
    }
}
