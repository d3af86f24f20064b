//! The one thread that polls for all who wait on a backend whose events wake nobody: futures, and
//! threads of the library.

mod pace;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use pace::{Budget, Forecast};

use super::Runtime;
use crate::backend::{Blocked, Origin};
use crate::error::Result;
use crate::id::{QueueId, Timepoint};

#[derive(Default)]
pub(super) struct Poller {
    /// The queues that have been asked about since the thread last looked.
    asked: BTreeSet<QueueId>,
    /// Ends the thread's sleep, which would otherwise last until this time.
    sleep: Option<(Waker, Duration)>,
    is_running: bool,
    forecasts: BTreeMap<QueueId, Forecast>,
    budget: Budget,
}

impl Runtime {
    /// Sees to it that `fence`, which a poll has just found unfinished, is polled again: soon by its
    /// waiter, whose `waker` this then wakes, or else by the thread, for as long as anyone waits for
    /// one of the queue's recorded fences.
    pub(super) fn watch(self: &Arc<Self>, fence: Timepoint, waker: &Waker) -> Result<()> {
        let (now, mut locked) = (self.scheduler().now(), self.poller.lock());
        let poller = &mut *locked;
        let forecast = poller.forecasts.entry(fence.queue).or_default();
        let is_earlier = |seq| seq <= fence.seq && !self.is_complete(Timepoint { seq, ..fence });
        if !forecast.awaited.is_some_and(is_earlier) {
            forecast.begin(fence.seq, now);
        }
        if forecast.awaited == Some(fence.seq) {
            let since_last = forecast.missed(now);
            if forecast.is_due() && poller.budget.debt(now).is_zero() {
                poller.budget.poll(now, 1, since_last);
                drop(locked);
                waker.wake_by_ref();
                return Ok(());
            }
        }
        poller.asked.insert(fence.queue);
        if std::mem::replace(&mut poller.is_running, true) {
            let next = now + forecast.pause().max(poller.budget.debt(now));
            let too_long = poller.sleep.take_if(|(_, until)| *until > next);
            drop(locked);
            too_long.into_iter().for_each(|(thread, _)| thread.wake());
            return Ok(());
        }
        drop(locked);
        let runtime = self.clone();
        let started = (self.scheduler()).spawn("polling", Box::new(move || runtime.keep_polling()));
        started.inspect_err(|_| {
            // Others may have counted on this thread meanwhile.
            let Poller { asked, .. } = std::mem::take(&mut *self.poller.lock());
            asked.into_iter().for_each(|queue| self.wake_all(queue));
        })
    }

    /// A waiter that was [watching](Self::watch) `fence` has found it complete.
    pub(super) fn watch_ended(&self, fence: Timepoint) {
        let (now, mut poller) = (self.scheduler().now(), self.poller.lock());
        let forecast = poller.forecasts.get_mut(&fence.queue);
        if let Some(forecast) = forecast.filter(|it| it.awaited == Some(fence.seq)) {
            forecast.ended(now);
        }
    }

    fn wake_all(&self, queue: QueueId) {
        let _wakeups = self.queue(queue).lock().take_fence_waiters(..);
    }

    /// The first timepoint of `queue` that someone waits for, if polling can bring it nearer.
    fn first_awaited(&self, queue: QueueId) -> Option<Timepoint> {
        let queue = self.queue(queue).lock();
        queue.fences.front()?.event()?;
        let (&(seq, _), _) = queue.fence_waiters.first_key_value()?;
        Some(queue.queue.at(seq))
    }

    fn keep_polling(&self) {
        let mut watched = BTreeSet::new();
        loop {
            let (began, queues) = (self.scheduler().now(), watched.len());
            watched.retain(|&queue| self.poll_for_waiters(queue));

            let (now, mut locked) = (self.scheduler().now(), self.poller.lock());
            let poller = &mut *locked;
            poller.budget.poll(now, queues, now.saturating_sub(began));
            watched.append(&mut poller.asked);
            let forecasts = watched.iter().filter_map(|it| poller.forecasts.get(it));
            let Some(next) = forecasts.map(Forecast::next_poll).min() else {
                poller.is_running = false;
                return;
            };
            poller.budget.sleep(now);
            let next = next.max(now + poller.budget.debt(now));
            drop(locked);
            self.sleep_until(next);
        }
    }

    /// Says whether `queue` needs more polls.
    fn poll_for_waiters(&self, queue: QueueId) -> bool {
        let Some(awaited) = self.first_awaited(queue) else {
            return false;
        };
        let now = self.scheduler().now();
        if self.try_poll(queue).is_err() {
            self.wake_all(queue);
            return false;
        }
        let (next, mut locked) = (self.first_awaited(queue), self.poller.lock());
        let poller = &mut *locked;
        let forecast = poller.forecasts.entry(queue).or_default();
        if forecast.awaited == Some(awaited.seq) && self.is_complete(awaited) {
            forecast.ended(now);
        }
        let Some(next) = next else {
            return false;
        };
        if forecast.awaited != Some(next.seq) {
            forecast.begin(next.seq, now);
        }
        forecast.missed(now);
        if !(poller.budget.debt(now).is_zero() && forecast.hand_over()) {
            return true;
        }
        drop(locked);
        let mut locked = self.queue(queue).lock();
        let (first, has_more) = (
            locked.fence_waiters.pop_first(),
            !locked.fence_waiters.is_empty(),
        );
        drop(locked);
        first.into_iter().for_each(|(_, waker)| waker.wake());
        has_more
    }

    /// It ends early if a new wait needs a poll before `deadline`.
    fn sleep_until(&self, deadline: Duration) {
        let (explain, mut is_woken) = (|| "the next poll of the devices".to_owned(), false);
        let sleep = Blocked::new(Origin::caller(), &explain).until(Some(deadline));
        let _ = self.scheduler().block(&sleep.idly(), &mut |waker| {
            let (now, mut poller) = (self.scheduler().now(), self.poller.lock());
            poller.sleep = Some((waker.clone(), deadline));
            let has_news = !poller.asked.is_empty() && poller.budget.debt(now).is_zero();
            std::mem::replace(&mut is_woken, true) || has_news
        });
    }
}
