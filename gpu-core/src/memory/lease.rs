//! What others lend to gpulane, and how it goes back once no queued work uses it.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::backend::{Blocked, Memory, Origin};
use crate::order::{Engine, LaneId, Point, quietly};

/// How long failed work may stay held before what it uses is given up for lost.
const PATIENCE: Duration = Duration::from_secs(10);

/// The owner of some foreign memory or stream.
///
/// Dropping a lease leaks the owner. That is the one safe thing to do where nothing can prove that
/// the work has stopped.
pub(crate) struct Lease {
    /// From a `Box`. A live one would claim sole access to memory that lies inside the owner.
    owner: NonNull<dyn Any + Send>,
    pub(super) lender: TypeId,
    pub(super) terms: Terms,
}

/// What must happen before the owner has its memory back.
pub(super) enum Terms {
    Nothing,
    Unregister(Arc<dyn Memory>),
    /// Pinned memory has stood in for the owner's bytes.
    CopyBack(Arc<dyn Memory>, NonNull<[u8]>),
}

// SAFETY: the owner is `Send`, and the bytes of `CopyBack` are borrowed from it mutably.
unsafe impl Send for Lease {}

impl Lease {
    pub fn new<O: Send + 'static>(owner: O) -> Self {
        Self::lending(owner).0
    }

    /// Also gives the owner's address, which nothing else uses until the lease ends.
    pub(super) fn lending<O: Send + 'static>(owner: O) -> (Self, NonNull<O>) {
        let owner = NonNull::from(Box::leak(Box::new(owner)));
        let lease = Self {
            owner,
            lender: TypeId::of::<O>(),
            terms: Terms::Nothing,
        };
        (lease, owner)
    }

    /// # Safety
    ///
    /// No work and no handle uses what was lent, now or later.
    pub unsafe fn end(self) -> Box<dyn Any + Send> {
        match self.terms {
            Terms::Nothing => {}
            // SAFETY: the memory came from `register`, and a lease ends once.
            Terms::Unregister(memory) => unsafe { memory.unregister() },
            Terms::CopyBack(memory, bytes) => {
                if let Some(start) = memory.host_pointer() {
                    // SAFETY: the stand-in is another allocation of at least this length, which
                    // nothing writes, and the owner's bytes are still borrowed.
                    unsafe { bytes.cast().copy_from_nonoverlapping(start, bytes.len()) };
                }
            }
        }
        // SAFETY: `lending` leaked this box, and the borrows of it have just ended.
        unsafe { Box::from_raw(self.owner.as_ptr()) }
    }

    /// # Safety
    ///
    /// As for [`end`](Self::end).
    unsafe fn drop_owner(self) {
        // SAFETY: this is what the caller promises.
        let owner = unsafe { self.end() };
        // The panic has been printed, and neither a `Drop` nor a thread of ours may pass it on.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(owner)));
    }
}

type Uses = SmallVec<[Point; 2]>;

/// The leases that have lost their last handle.
#[derive(Default)]
pub(super) struct Returns {
    /// Those that wait for work, by a lane that has some left. Each key has a thread.
    waiting: BTreeMap<LaneId, VecDeque<(Point, Uses, Lease)>>,
    /// Those that wait only for the one thread that ends them, if that is running.
    due: Option<VecDeque<Lease>>,
}

impl Engine {
    /// Drops the lease's owner when `uses` are complete: here if they are, and else on a thread of the
    /// library. The program learns no order from it.
    ///
    /// # Safety
    ///
    /// `uses` has at most one point for each lane, and covers all that will ever use what was lent.
    pub unsafe fn return_after(self: &Arc<Self>, mut uses: Uses, lease: Lease) {
        self.look_for_progress(&uses);
        let mut state = self.lock();
        uses.retain(|point| !state.is_complete(*point));
        let Some(point) = uses.pop() else {
            // A driver may wait for all that the device is running before it unregisters. An owner's
            // drop may use a stream, whose turn this very thread may have.
            let may_block = matches!(lease.terms, Terms::Unregister(_)) || state.is_any_lane_busy();
            drop(state);
            // SAFETY: all uses are complete.
            return unsafe {
                match may_block {
                    true => self.return_on_thread(lease),
                    false => lease.drop_owner(),
                }
            };
        };
        let lanes = &mut state.memory.returns.waiting;
        let has_thread = lanes.contains_key(&point.lane);
        let waiting = lanes.entry(point.lane).or_default();
        waiting.push_back((point, uses, lease));
        drop(state);
        if !has_thread {
            let engine = self.clone();
            let job = Box::new(move || engine.return_leases(point.lane));
            if self.scheduler.spawn("returning memory", job).is_err() {
                let leaked = self.lock().memory.returns.waiting.remove(&point.lane);
                drop(leaked);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Lease::end`].
    unsafe fn return_on_thread(self: &Arc<Self>, lease: Lease) {
        let mut state = self.lock();
        let due = &mut state.memory.returns.due;
        let has_thread = due.is_some();
        due.get_or_insert_default().push_back(lease);
        drop(state);
        if has_thread {
            return;
        }
        let engine = self.clone();
        let job = Box::new(move || {
            while let Some(lease) = engine.next_due() {
                // SAFETY: whoever made it due has promised this.
                unsafe { lease.drop_owner() };
            }
        });
        if self.scheduler.spawn("returning memory", job).is_err() {
            let leaked = self.lock().memory.returns.due.take();
            drop(leaked);
        }
    }

    /// With none, the thread that asks must end.
    fn next_due(&self) -> Option<Lease> {
        let due = &mut self.lock().memory.returns.due;
        due.take_if(|leases| leases.is_empty());
        due.as_mut()?.pop_front()
    }

    fn return_leases(self: &Arc<Self>, lane: LaneId) {
        loop {
            let mut state = self.lock();
            let lanes = &mut state.memory.returns.waiting;
            let Some((point, rest, lease)) = lanes.get_mut(&lane).and_then(VecDeque::pop_front)
            else {
                lanes.remove(&lane);
                return;
            };
            drop(state);
            if self.outlast(point) {
                // SAFETY: these are the uses that were vouched for, less a complete one.
                unsafe { self.return_after(rest, lease) };
            }
        }
    }

    /// Waits until the work at `point` has stopped, even if it has failed. `false` means that this
    /// can never be known.
    ///
    /// Nobody is in a hurry, so it polls where a driver's wait would spin.
    fn outlast(self: &Arc<Self>, point: Point) -> bool {
        let (origin, mut pause) = (Origin::caller(), Duration::from_micros(50));
        let mut deadline = None;
        loop {
            self.look_for_progress(&[point]);
            let mut state = self.lock();
            let mark = state.mark_for(point);
            self.pump(state);
            let Some(mark) = mark else { return true };
            let now = self.scheduler.now();
            match mark.raw.get() {
                Some(Some(event)) if event.is_done().is_ok() => {}
                Some(_) => return false,
                None if quietly(|| self.wait_for(point, origin)).is_ok() => return true,
                None if now > *deadline.get_or_insert(now + PATIENCE) => return false,
                None => {}
            }
            let explain = || "work that uses foreign memory".to_owned();
            let sleep = Blocked::new(origin, &explain).until(Some(now + pause));
            if self.scheduler.block(&sleep, &mut |_| false).is_err() {
                return false;
            }
            pause = (2 * pause).min(Duration::from_millis(2));
        }
    }
}
