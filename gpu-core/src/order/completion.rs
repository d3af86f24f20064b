//! Waiting for work as a future.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::{Engine, LaneId, Mark, Seen, State};
use crate::Result;
use crate::backend::{self, Blocked, Origin};
use crate::lock::lock;

/// A place among a lane's waiters, given up when this is dropped.
pub(super) struct Waiter {
    engine: Arc<Engine>,
    lane: LaneId,
    key: Option<(u64, u64)>,
}

impl Waiter {
    pub fn new(engine: Arc<Engine>, lane: LaneId) -> Self {
        Self {
            engine,
            lane,
            key: None,
        }
    }

    /// Has `waker` woken when `mark` is recorded or known to be complete, or the lane fails.
    pub fn enlist(&mut self, state: &mut State, mark: &Mark, waker: &Waker) {
        state.waiters_made += 1;
        let key = *self.key.get_or_insert((mark.point.seq, state.waiters_made));
        if let Some(old) = state[self.lane].waiters.insert(key, waker.clone()) {
            state.discard(old);
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let mut state = self.engine.lock();
            if let Some(waker) = state[self.lane].waiters.remove(&key) {
                state.discard(waker);
            }
        }
    }
}

/// What a backend's event is given in place of a future's waker. A backend cannot give a waker
/// back, so it would gather one for each poll, and keep the tasks of dropped futures alive.
///
/// It has a waker exactly while the backend has yet to wake it.
#[derive(Default)]
struct Relay(Mutex<Option<Waker>>);

impl Relay {
    fn replace(&self, waker: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut lock(&self.0), waker)
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.replace(None).into_iter().for_each(Waker::wake);
    }
}

/// A future that observes a point.
pub(crate) struct Completion {
    seen: Seen,
    waiter: Waiter,
    relay: Option<Arc<Relay>>,
}

impl Completion {
    pub fn new(engine: Arc<Engine>, seen: Seen) -> Self {
        Self {
            waiter: Waiter::new(engine, seen.point.lane),
            seen,
            relay: None,
        }
    }

    fn is_done(&mut self, waker: &Waker) -> Result<bool> {
        let (engine, point) = (self.waiter.engine.clone(), self.seen.point);
        if engine.is_done(point)? {
            return Ok(true);
        }
        let mut state = engine.lock();
        state.check_point(point)?;
        // `is_done` has made the mark, so there is nothing to pump.
        let Some(mark) = state.mark_for(point) else {
            return Ok(true);
        };
        self.waiter.enlist(&mut state, &mark, waker);
        drop(state);
        if mark.event().is_some_and(|event| !self.notify(event, waker)) {
            engine.watch()?;
        }
        Ok(false)
    }

    /// Has the backend wake `waker` when `event` is complete, and says whether it can.
    fn notify(&mut self, event: &dyn backend::Event, waker: &Waker) -> bool {
        let relay = self.relay.get_or_insert_default();
        let is_enlisted = relay.replace(Some(waker.clone())).is_some();
        if !is_enlisted && !event.notify(&relay.clone().into()) {
            self.relay = None;
        }
        self.relay.is_some()
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some(relay) = &self.relay {
            relay.replace(None);
        }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.is_done(context.waker())? {
            return Poll::Pending;
        }
        self.waiter.engine.lock().observe(&self.seen);
        Poll::Ready(Ok(()))
    }
}

impl Engine {
    /// Makes sure that one thread polls for all futures, for as long as there are any.
    fn watch(self: &Arc<Self>) -> Result<()> {
        if std::mem::replace(&mut self.lock().watching, true) {
            return Ok(());
        }
        let engine = self.clone();
        let started = self
            .scheduler
            .spawn("futures", Box::new(move || engine.poll_for_futures()));
        started.inspect_err(|_| {
            // Other futures may have counted on this thread meanwhile.
            let mut state = self.lock();
            state.watching = false;
            for lane in (0..state.lanes.len()).map(LaneId) {
                state.wake_waiters(lane, 0..=u64::MAX);
            }
        })
    }

    fn poll_for_futures(self: &Arc<Self>) {
        const SHORTEST: Duration = Duration::from_micros(10);
        const LONGEST: Duration = Duration::from_millis(1);
        let mut pause = SHORTEST;
        loop {
            let mut state = self.lock();
            let watched: Vec<_> = (0..state.lanes.len())
                .map(LaneId)
                .filter(|&id| {
                    !state[id].waiters.is_empty()
                        && state[id]
                            .marks
                            .front()
                            .is_some_and(|mark| mark.event().is_some())
                })
                .map(|id| (id, state[id].completed))
                .collect();
            if watched.is_empty() {
                state.watching = false;
                return;
            }
            drop(state);

            pause = LONGEST.min(pause + pause / 4);
            for (lane, before) in watched {
                let outcome = self.poll(lane);
                let mut state = self.lock();
                if outcome.is_err() {
                    state.wake_waiters(lane, 0..=u64::MAX);
                } else if state[lane].completed > before {
                    pause = SHORTEST;
                }
            }
            let explain = || "the next poll for futures".to_owned();
            let sleep =
                Blocked::new(Origin::caller(), &explain).until(Some(self.scheduler.now() + pause));
            let _ = self.scheduler.block(&sleep, &mut |_| false);
        }
    }
}
