//! The host's own accesses to pinned memory.

use std::sync::Arc;

use smallvec::SmallVec;

use super::reservation::{conflicting, guard_meets_replay};
use super::{BufferAccess, EAGER_FENCES, Hazard, LockedBuffers, Reservation};
use crate::backend::{Access, Origin};
use crate::error::Result;
use crate::pool::Claimant;
use crate::sched::{Completion, Flush, Runtime, SyncPoint, Until};

/// Keeps replays off some bytes of pinned memory while the host uses them.
pub(crate) type HostAccessLock<'a> = Reservation<'a>;

/// The work that the host must wait for, and its lock. With no lock it must ask again after the
/// waits, since a replay may come in between.
type Attempt<'a> = (
    SmallVec<[(SyncPoint, Until); 2]>,
    Option<HostAccessLock<'a>>,
);

/// Waits for the queued work that conflicts with this access by the host.
pub(crate) fn lock_for_host<'a>(
    runtime: &Arc<Runtime>,
    access: BufferAccess<'a>,
    origin: Origin,
) -> Result<HostAccessLock<'a>> {
    loop {
        let (waits, lock) = attempt(runtime, access, &origin)?;
        for (event, until) in &waits {
            match until {
                Until::Succeeded => runtime.wait_and_observe(event, origin)?,
                Until::Stopped => runtime.wait(event.point, *until, origin)?,
            }
        }
        if let Some(lock) = lock {
            return Ok(lock);
        }
    }
}

/// Like [`lock_for_host`], as a future.
pub(crate) async fn lock_for_host_async<'a>(
    runtime: &Arc<Runtime>,
    access: BufferAccess<'a>,
    origin: Origin,
) -> Result<HostAccessLock<'a>> {
    loop {
        let (waits, lock) = attempt(runtime, access, &origin)?;
        for (event, until) in waits {
            Completion::new(runtime, event, until).await?;
        }
        if let Some(lock) = lock {
            return Ok(lock);
        }
    }
}

fn attempt<'a>(
    runtime: &Arc<Runtime>,
    access: BufferAccess<'a>,
    origin: &Origin,
) -> Result<Attempt<'a>> {
    let BufferAccess { block, bytes } = access;
    let (mut flush, mut fences) = (Flush::new(runtime), SmallVec::<[_; 2]>::new());
    let mut buffers = LockedBuffers::new(runtime, std::slice::from_ref(&access));
    let state = buffers.state(block);
    if let Some(hazard) = Hazard::with_captured(state, &access) {
        drop(buffers);
        return Err(hazard.capture_report("guard", origin.location));
    }

    let mut waits = SmallVec::<[(SyncPoint, Until); 2]>::new();
    let is_over = |point| runtime.is_observed(point) && !runtime.has_failed(point);
    state.history.conflicts(
        (&bytes.extent, bytes.access),
        None,
        is_over,
        |earlier, kind, _| {
            // A failed read has spoiled nothing.
            let until = if kind == Access::Read && runtime.has_failed(earlier.point) {
                Until::Stopped
            } else {
                Until::Succeeded
            };
            if until == Until::Stopped && runtime.is_complete(earlier.point) {
                return;
            }
            let event = SyncPoint::new(earlier.point, earlier.declared.clone());
            match waits
                .iter_mut()
                .find(|old| (old.0.point.queue, old.1) == (event.point.queue, until))
            {
                Some(old) if old.0.point.seq < event.point.seq => old.0 = event,
                Some(_) => {}
                None => waits.push((event, until)),
            }
        },
    );
    for (event, _) in &waits {
        let fence = flush.fence_for(event.point);
        if state.eager_fences > 0
            || fence
                .as_ref()
                .is_some_and(|fence| fence.point != event.point)
        {
            state.eager_fences = EAGER_FENCES;
        }
        fences.push(fence);
    }

    if state.graphs > 0 && !waits.is_empty() {
        return Ok((waits, None));
    }
    if let Some(replay) =
        conflicting(state, &bytes, |by| by != Claimant::Host).map(|claim| claim.location)
    {
        drop(buffers);
        return Err(guard_meets_replay(block, origin.location, replay));
    }
    let lock = Reservation::claim(runtime, &mut buffers, Claimant::Host, origin);
    Ok((waits, Some(lock)))
}
