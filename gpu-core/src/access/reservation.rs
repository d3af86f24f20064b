//! Makes a call of several commands one call to other threads, and keeps replays and the guards of
//! pinned memory apart.
//!
//! Most calls borrow their buffers, so the compiler keeps conflicting calls and guards away. A replay
//! borrows nothing, and a concurrent view is shared. Whoever needs such bytes for longer than one command
//! therefore claims them in the buffer's state. Calls that conflict go in the order of their claims, so
//! a thread that replays with no pause starves no other.
//!
//! A view lets different streams overlap, but not two calls on one stream. So a call names its `queue`,
//! or `None` if it uses several.

use std::panic::Location;

use smallvec::SmallVec;

use super::{BufferAccess, LockedBuffers};
use crate::backend::{Blocked, Origin};
use crate::error::{Error, Result, error};
use crate::id::QueueId;
use crate::pool::{Block, BufferState, Claim, Claimant};
use crate::sched::{QueueHandle, Runtime};
use crate::sync::thread_id;
use crate::track::ByteAccess;

/// Claims on some buffers, which end when this is dropped.
#[derive(Default)]
pub(crate) struct Reservation<'a> {
    id: u64,
    blocks: SmallVec<[&'a Block; 1]>,
}

impl<'a> Reservation<'a> {
    /// Makes other threads' conflicting calls wait until this is dropped. So the caller must not wait
    /// for held work meanwhile, which one of those threads may be holding.
    ///
    /// It is refused while a conflicting guard lives.
    pub fn for_call(
        runtime: &Runtime,
        queue: Option<QueueId>,
        accesses: &[BufferAccess<'a>],
        origin: &Origin,
    ) -> Result<Self> {
        let mut buffers = LockedBuffers::new(runtime, accesses);
        let guarded = buffers.find(|access, state| {
            let guard = conflicting(state, &access.bytes, |by| by == Claimant::Host)?;
            Some((access.block, guard.location))
        });
        if let Some((block, guard)) = guarded {
            drop(buffers);
            return Err(guard_meets_replay(block, guard, origin.location));
        }
        // All the buffers are locked at once, so any two calls are in the same order in each.
        let is_first = !buffers.is_reserved_elsewhere(queue);
        let by = Claimant::Call(thread_id(), queue);
        let reservation = Self::claim(runtime, &mut buffers, by, origin);
        drop(buffers);
        if !is_first {
            (accesses.iter())
                .try_for_each(|access| Self::wait_for(runtime, queue, access, origin))?;
        }
        Ok(reservation)
    }

    /// [`for_call`](Self::for_call), for one whose commands all go on `queue`.
    pub fn on_queue(
        queue: &QueueHandle,
        accesses: &[BufferAccess<'a>],
        origin: &Origin,
    ) -> Result<Self> {
        Self::for_call(&queue.runtime, Some(queue.queue.id), accesses, origin)
    }

    /// Claims those of the bytes that a graph keeps or a view shares.
    pub(super) fn claim(
        runtime: &Runtime,
        buffers: &mut LockedBuffers<'a, '_>,
        by: Claimant,
        origin: &Origin,
    ) -> Self {
        let mut reservation = Self::default();
        buffers.for_each(|access, state| match state.claims.last_mut() {
            Some(claim) if claim.id == reservation.id => claim.bytes.push(access.bytes),
            _ if state.graphs == 0 && access.bytes.extent.view.is_none() => {}
            _ => {
                if reservation.blocks.is_empty() {
                    reservation.id = runtime.next_id();
                }
                state.claims.push(Claim {
                    id: reservation.id,
                    by,
                    location: origin.location,
                    bytes: vec![access.bytes],
                });
                reservation.blocks.push(access.block);
            }
        });
        reservation
    }

    /// Whether it claims nothing, since the borrows are enough.
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Blocks until no call ahead of this thread's claims bytes that `access` conflicts with.
    #[cold]
    fn wait_for(
        runtime: &Runtime,
        queue: Option<QueueId>,
        access: &BufferAccess<'_>,
        origin: &Origin,
    ) -> Result<()> {
        let explain = || format!("another thread's call on {}", access.block);
        let freed = runtime
            .scheduler()
            .block(&Blocked::new(*origin, &explain), &mut |waker| {
                let state = &mut *access.block.lock();
                let is_free = !is_claimed_ahead(state, queue, &access.bytes);
                state.claim_waiters.ready_or_add(is_free, waker)
            });
        freed.map(drop)
    }
}

impl Drop for Reservation<'_> {
    #[inline]
    fn drop(&mut self) {
        for block in &self.blocks {
            let mut state = block.lock();
            state.claims.retain(|claim| claim.id != self.id);
            let _wakeups = state.claim_waiters.take();
            drop(state);
        }
    }
}

impl LockedBuffers<'_, '_> {
    /// Whether an access must wait for another thread's call.
    #[inline]
    pub fn is_reserved_elsewhere(&mut self, queue: Option<QueueId>) -> bool {
        self.find(|access, state| is_claimed_ahead(state, queue, &access.bytes).then_some(()))
            .is_some()
    }
}

/// Whether another thread's call has a conflicting claim, ahead of any that this thread has.
#[inline]
fn is_claimed_ahead(state: &BufferState, queue: Option<QueueId>, bytes: &ByteAccess) -> bool {
    let is_own = |by| matches!(by, Claimant::Call(thread, _) if thread == thread_id());
    let mut ahead = state.claims.iter().take_while(|claim| !is_own(claim.by));
    ahead.any(|claim| claim.by != Claimant::Host && conflicts(claim, queue, bytes))
}

fn conflicts(claim: &Claim, queue: Option<QueueId>, bytes: &ByteAccess) -> bool {
    let are_apart = matches!((claim.by, queue), (Claimant::Call(_, Some(a)), Some(b)) if a != b);
    claim.bytes.iter().any(|theirs| {
        let clash = (theirs.writes() || bytes.writes()) && theirs.extent.overlaps(&bytes.extent);
        theirs.conflicts_with(bytes) || clash && !are_apart
    })
}

#[inline]
pub(super) fn conflicting<'s>(
    state: &'s BufferState,
    bytes: &ByteAccess,
    by: impl Fn(Claimant) -> bool,
) -> Option<&'s Claim> {
    let mut claims = state.claims.iter();
    claims.find(|claim| by(claim.by) && conflicts(claim, None, bytes))
}

pub(super) fn guard_meets_replay(
    block: &Block,
    guard: &Location<'_>,
    replay: &Location<'_>,
) -> Error {
    error!(
        Capture,
        "the replay at {replay} conflicts with the guard of {block} that is taken at {guard}\n\
         help: drop the guard before the replay, and take it again afterwards"
    )
}
