//! The engine's bookkeeping, and the guard through which it is reached.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use super::capture::Captures;
use super::failure::{Loss, Unheard};
use super::lane::Lane;
use super::loan::Loans;
use super::{LaneId, Point};
use crate::lock::lock;
use crate::memory::cache::Caches;

pub(crate) struct State {
    pub(super) lanes: Vec<Lane>,
    pub memory: Caches,
    pub(super) devices: Box<[DeviceState]>,
    /// Lanes whose next held command may be free to run. Whoever adds one calls `Engine::pump`.
    pub(super) runnable: VecDeque<LaneId>,
    /// Whether anything has ever failed. Until then no call looks for failures.
    pub(super) any_failure: bool,
    pub(super) unheard: Vec<Unheard>,
    /// Whether a thread polls on behalf of futures.
    pub(super) watching: bool,
    pub(super) waiters_made: u64,
    pub(super) captures: Captures,
    pub(super) loans: Loans,
    deferred: Vec<Deferred>,
}

#[derive(Default)]
pub(super) struct DeviceState {
    pub loss: Option<Loss>,
    /// Lanes of dropped streams, oldest first.
    pub closed: VecDeque<LaneId>,
}

/// What must not happen under the lock, as it runs code that is not ours.
enum Deferred {
    Wake(Waker),
    Drop(#[expect(dead_code, reason = "held only to be dropped")] Box<dyn Send>),
}

impl State {
    pub(super) fn new(devices: usize) -> Self {
        Self {
            lanes: Vec::new(),
            memory: Caches::new(devices),
            devices: (0..devices).map(|_| DeviceState::default()).collect(),
            runnable: VecDeque::new(),
            any_failure: false,
            unheard: Vec::new(),
            watching: false,
            waiters_made: 0,
            captures: Captures::default(),
            loans: Loans::default(),
            deferred: Vec::new(),
        }
    }

    /// Wakes `wakers` once the lock is released.
    pub fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        self.deferred.extend(wakers.into_iter().map(Deferred::Wake));
    }

    /// Drops `value` once the lock is released.
    pub fn discard(&mut self, value: impl Send + 'static) {
        self.deferred.push(Deferred::Drop(Box::new(value)));
    }

    #[inline]
    pub fn is_complete(&self, point: Point) -> bool {
        self[point.lane].completed >= point.seq
    }

    /// Whether some thread is calling the lane's stream.
    pub fn is_busy(&self, lane: LaneId) -> bool {
        self[lane].busy
    }

    /// Whether some thread is calling a backend's stream.
    pub fn is_any_lane_busy(&self) -> bool {
        self.lanes.iter().any(|lane| lane.busy)
    }

    /// Whether the backend has the command, which therefore ends with no help from the host.
    #[inline]
    pub fn is_issued(&self, point: Point) -> bool {
        self[point.lane].issued >= point.seq
    }

    /// Whether `point` really comes before the next command of `lane`.
    #[inline(always)]
    pub fn precedes(&self, point: Point, lane: LaneId) -> bool {
        point.lane == lane || self[lane].actual.covers(point) || self.is_complete(point)
    }
}

impl Index<LaneId> for State {
    type Output = Lane;

    #[inline]
    fn index(&self, id: LaneId) -> &Lane {
        &self.lanes[id.0]
    }
}

impl IndexMut<LaneId> for State {
    #[inline]
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        &mut self.lanes[id.0]
    }
}

/// The locked [`State`]. Dropping it releases the lock, and then does what was deferred.
pub(crate) struct Locked<'a> {
    // Fields drop in order: the lock goes before `after` runs.
    guard: MutexGuard<'a, State>,
    after: After,
}

struct After(Option<Vec<Deferred>>);

impl<'a> Locked<'a> {
    #[inline]
    pub(super) fn new(state: &'a Mutex<State>) -> Self {
        Self {
            guard: lock(state),
            after: After(None),
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.guard.deferred.is_empty() {
            self.after.0 = Some(std::mem::take(&mut self.guard.deferred));
        }
    }
}

impl Drop for After {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn run(deferred: Vec<Deferred>) {
            for action in deferred {
                if let Deferred::Wake(waker) = action {
                    waker.wake();
                }
            }
        }
        if let Some(deferred) = self.0.take() {
            run(deferred);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.guard
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.guard
    }
}
