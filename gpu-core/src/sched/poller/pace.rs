//! When to poll next. Nothing here takes a lock, calls a backend or reads a clock.
//!
//! A sleep costs a few microseconds of CPU, so polling often enough to be on time would take a good
//! part of a core, and waking the waiter takes tens more. But programs repeat their steps. The poller
//! therefore expects a wait to last as long as the last one, and sleeps through most of it. Just before
//! the expected end it wakes the waiter, which polls for itself with no pause.

use std::ops::Range;
use std::time::Duration;

const fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

/// What a sleep costs in CPU time, which is also about how late it ends.
const SLEEP: Duration = micros(6);

/// Polling may use one part in this many of a core.
const SHARE: u32 = 16;

/// The most CPU time that it can save up.
const SAVINGS: Duration = micros(500);

/// What is known of one queue's waits.
#[derive(Default)]
pub(super) struct Forecast {
    /// The number of the fence that the current wait is for.
    pub awaited: Option<u64>,
    /// When that began.
    since: Duration,
    /// How long it had lasted at the last poll.
    polled: Duration,
    /// How long the last one lasted.
    expected: Option<Duration>,
    /// Whether that was much like the one before.
    is_steady: bool,
    /// Whether the waiter has been woken to poll for itself.
    is_handed_over: bool,
}

impl Forecast {
    pub fn begin(&mut self, awaited: u64, now: Duration) {
        (self.awaited, self.is_handed_over) = (Some(awaited), false);
        (self.since, self.polled) = (now, Duration::ZERO);
    }

    /// A poll has found the work unfinished. Gives the time since the last one.
    pub fn missed(&mut self, now: Duration) -> Duration {
        let before = std::mem::replace(&mut self.polled, now.saturating_sub(self.since));
        self.polled.saturating_sub(before)
    }

    /// A poll has found the work complete.
    pub fn ended(&mut self, now: Duration) {
        let lasted = (self.polled + now.saturating_sub(self.since)) / 2;
        let last = self.expected.replace(lasted);
        self.is_steady = last.is_some_and(|last| last.abs_diff(lasted) < lasted / 4);
        self.awaited = None;
    }

    /// The part of the wait in which the waiter polls.
    fn last_stretch(&self) -> Option<Range<Duration>> {
        let expected = self.expected.filter(|_| self.is_steady)?;
        let lead = (expected / 32).clamp(micros(45), micros(250));
        Some(expected.saturating_sub(lead)..expected + lead / 2)
    }

    /// Whether the last poll was so near the expected end that the waiter should poll again at once.
    pub fn is_due(&self) -> bool {
        self.last_stretch()
            .is_some_and(|it| it.contains(&self.polled))
    }

    /// Like [`is_due`](Self::is_due), but only once in a wait.
    pub fn hand_over(&mut self) -> bool {
        self.is_due() && !std::mem::replace(&mut self.is_handed_over, true)
    }

    /// When the poller should poll next.
    pub fn next_poll(&self) -> Duration {
        self.since + self.polled + self.pause()
    }

    /// How long the poller should sleep after the last poll.
    pub fn pause(&self) -> Duration {
        let waited = self.polled;
        let blind = (waited / 128).clamp(micros(100), micros(1000));
        let growing = |from: Duration| blind.min(micros(10) + (waited - from) / 2);
        match (self.last_stretch(), self.expected) {
            (Some(last), _) if waited < last.start => {
                (last.start - waited).min(blind.max(micros(500)))
            }
            (Some(last), _) if waited < last.end => last.end - waited,
            (_, Some(expected)) if waited < expected => blind.min(expected - waited),
            (_, expected) => growing(expected.unwrap_or_default()),
        }
    }
}

/// Keeps polling to its share of a core, however many queues there are.
#[derive(Default)]
pub(super) struct Budget {
    /// The time by which the polls so far are paid for.
    paid_at: Duration,
}

impl Budget {
    /// Takes in polls of so many `queues`.
    pub fn poll(&mut self, now: Duration, queues: usize, took: Duration) {
        // Longer ones have woken futures, or have lost their core.
        let most = micros(5 * queues.max(1) as u64);
        self.spend(now, took.clamp(Duration::from_nanos(250), most));
    }

    pub fn sleep(&mut self, now: Duration) {
        self.spend(now, SLEEP);
    }

    fn spend(&mut self, now: Duration, cost: Duration) {
        self.paid_at = self.paid_at.max(now) + cost * SHARE;
    }

    /// How long it cannot afford another poll.
    pub fn debt(&self, now: Duration) -> Duration {
        self.paid_at.saturating_sub(now + SAVINGS * SHARE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lateness of the last of `steps` on a model clock, and the share of a core that all took.
    fn play(steps: impl Iterator<Item = u64>, queues: u32) -> (Duration, f64) {
        let (mut forecast, mut budget) = (Forecast::default(), Budget::default());
        let (mut now, mut busy, mut late) = (Duration::ZERO, Duration::ZERO, Duration::ZERO);
        for step in steps {
            let end = now + micros(step);
            forecast.begin(0, now);
            while now < end {
                forecast.missed(now);
                let spins = forecast.is_due() && budget.debt(now).is_zero();
                let polled = if spins { 1 } else { queues };
                budget.poll(now, polled as usize, micros(1) * polled);
                (now, busy) = (now + micros(1) * polled, busy + micros(1) * polled);
                if !spins {
                    budget.sleep(now);
                    now += forecast.pause().max(budget.debt(now)) + SLEEP;
                    busy += SLEEP;
                }
            }
            forecast.ended(now);
            late = now - end;
        }
        (late, busy.div_duration_f64(now))
    }

    #[test]
    fn a_repeated_step_is_seen_to_end_at_once() {
        for step in [1_000, 2_000, 10_000, 500_000] {
            let (late, _) = play([100, 20_000].into_iter().chain([step; 12]), 1);
            assert!(late <= micros(10), "{late:?} late after {step}");
        }
    }

    #[test]
    fn polling_takes_under_a_tenth_of_a_core_whatever_the_steps_and_queues() {
        for queues in [1, 12, 1000] {
            for (shortest, spread) in [(5, 1), (50, 100), (500, 1), (1, 20_000)] {
                let steps = (0..3000).map(|n| shortest + n * 7919 % spread);
                let (_, share) = play(steps, queues);
                assert!(share < 0.1, "{share} for {queues} queues, from {shortest}");
            }
        }
    }
}
