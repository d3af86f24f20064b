//! The owners of foreign memory and streams, which are dropped once no queued work needs them.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::{Runtime, Until, quietly};
use crate::backend::{Memory, Origin};
use crate::id::{Frontier, QueueId, Timepoint};
use crate::sync::defer;

/// How long failed work may stay held before what it uses is given up for lost.
const PATIENCE: Duration = Duration::from_secs(10);

/// The user's value that owns some registered or adopted memory, or an adopted stream.
///
/// Dropping this leaks the value. That is the one safe thing to do where nothing can prove that the
/// work has stopped.
pub(crate) struct ForeignOwner {
    /// From a `Box`. A live one would claim sole access to memory that lies inside the value.
    value: NonNull<dyn Any + Send>,
    pub type_id: TypeId,
    pub return_step: ReturnStep,
}

/// What must happen before the owner has its memory back.
pub(crate) enum ReturnStep {
    Nothing,
    Unregister(Arc<dyn Memory>),
    /// Pinned memory has stood in for the owner's bytes.
    CopyBack(Arc<dyn Memory>, NonNull<[u8]>),
}

// SAFETY: the value is `Send`, and the bytes of `CopyBack` are borrowed from it mutably.
unsafe impl Send for ForeignOwner {}

impl ForeignOwner {
    pub fn new<O: Send + 'static>(value: O) -> Self {
        Self::with_address(value).0
    }

    /// Also gives the value's address, which nothing else uses until [`into_value`](Self::into_value).
    pub fn with_address<O: Send + 'static>(value: O) -> (Self, NonNull<O>) {
        let value = NonNull::from(Box::leak(Box::new(value)));
        (
            Self {
                value,
                type_id: TypeId::of::<O>(),
                return_step: ReturnStep::Nothing,
            },
            value,
        )
    }

    /// # Safety
    ///
    /// No work and no handle uses what it owns, now or later.
    pub unsafe fn into_value(self) -> Box<dyn Any + Send> {
        match self.return_step {
            ReturnStep::Nothing => {}
            // SAFETY: the memory came from `register`, and this runs once.
            ReturnStep::Unregister(memory) => unsafe { memory.unregister() },
            ReturnStep::CopyBack(memory, bytes) => {
                if let Some(start) = memory.host_pointer() {
                    // SAFETY: the stand-in is another allocation of at least this length, which
                    // nothing writes, and the owner's bytes are still borrowed.
                    unsafe { bytes.cast().copy_from_nonoverlapping(start, bytes.len()) };
                }
            }
        }
        // SAFETY: `with_address` leaked this box, and the borrows of it have just ended.
        unsafe { Box::from_raw(self.value.as_ptr()) }
    }
}

/// An owner, with the work that it waits for now and the work that it will wait for after that.
type Waiting = (Option<Timepoint>, Frontier, ForeignOwner);

/// The owners that library threads will drop. Each key has a thread: one for each queue that owners
/// wait for, and one, `None`, for those that only have to be unregistered.
pub(super) type Returns = BTreeMap<Option<QueueId>, VecDeque<Waiting>>;

impl Runtime {
    /// Drops `owner` when `uses` are complete: on this thread if they are, and else on one of the
    /// library's. The program learns no order from it.
    ///
    /// # Safety
    ///
    /// `uses` covers all that will ever use what it owns.
    pub unsafe fn return_after(self: &Arc<Self>, mut uses: Frontier, owner: ForeignOwner) {
        self.poll_points(&uses);
        uses.retain(|point| !self.is_complete(point));
        let next = uses.pop();
        // A driver may wait for all that the device is running before it unregisters.
        if next.is_none() && !matches!(owner.return_step, ReturnStep::Unregister(_)) {
            // SAFETY: all uses are complete.
            return defer(|| drop(unsafe { owner.into_value() }));
        }
        let (key, mut returns) = (next.map(|point| point.queue), self.returns.lock());
        let has_thread = returns.contains_key(&key);
        returns
            .entry(key)
            .or_default()
            .push_back((next, uses, owner));
        drop(returns);
        let runtime = self.clone();
        if !has_thread
            && self
                .scheduler()
                .spawn(
                    "returning memory",
                    Box::new(move || runtime.return_all(key)),
                )
                .is_err()
        {
            let _leaked = self.returns.lock().remove(&key);
        }
    }

    fn return_all(self: &Arc<Self>, key: Option<QueueId>) {
        loop {
            let mut returns = self.returns.lock();
            let Some((next, rest, owner)) = returns.get_mut(&key).and_then(VecDeque::pop_front)
            else {
                returns.remove(&key);
                return;
            };
            drop(returns);
            match next {
                // SAFETY: it had no uses left when it was added.
                None => defer(|| drop(unsafe { owner.into_value() })),
                // SAFETY: these are the uses that were vouched for, less a complete one.
                Some(point) if self.poll_until_stopped(point) => unsafe {
                    self.return_after(rest, owner)
                },
                Some(_) => {}
            }
        }
    }

    /// Waits until the work at `point` has stopped, even if it has failed. `false` means that this
    /// can never be known. Nobody is in a hurry, so it polls where a driver's wait would spin.
    fn poll_until_stopped(self: &Arc<Self>, point: Timepoint) -> bool {
        let (mut pause, mut deadline) = (Duration::from_micros(50), None);
        while let Some(fence) = self.fence_for(point) {
            if fence.is_reached() {
                if fence.event().is_none() || self.try_poll(point.queue).is_err() {
                    return false;
                }
            } else if quietly(|| self.wait(point, Until::Succeeded, Origin::caller())).is_err() {
                let now = self.scheduler().now();
                if now > *deadline.get_or_insert(now + PATIENCE) {
                    return false;
                }
            }
            if !self.is_complete(point)
                && self.sleep(pause, "work that uses foreign memory").is_err()
            {
                return false;
            }
            pause = (2 * pause).min(Duration::from_millis(2));
        }
        true
    }
}
