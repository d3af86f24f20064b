//! The one way to a backend's stream.
//!
//! Every launch, copy, replay, collective and gate goes through [`admit`]. It checks the call against
//! the histories of its buffers, gives it a number, adds the waits that it lacks, and says whether it
//! can run now. A call that is refused has changed nothing.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::access::{
    BufferAccess, Dependencies, EAGER_FENCES, Fences, LockedBuffers, Reservation, Submission,
};
use crate::backend::{Access, Op, Origin};
use crate::error::{Result, error};
use crate::id::Timepoint;
use crate::pool::BufferState;
use crate::sched::{Fence, Flush, HeldSlot, HostGate, LockedQueue, QueueHandle, SubmitGuard};
use crate::track::{CachedAccess, Record};

/// How many cache entries one queue may have for one buffer. Each call that misses scans them.
const CACHED_PER_QUEUE: usize = 4;

pub(crate) enum Admitted<'a> {
    /// The call is the queue's next command, and the backend has all that comes before it.
    Now(SubmitGuard<'a>),
    /// The call has its number, but must wait on the host behind other commands.
    Held(HeldSlot<'a>),
    /// The stream is capturing. Nothing has been checked or queued.
    Capturing,
}

#[inline(always)]
pub(crate) fn admit<'a>(submission: &Submission<'a>) -> Result<Admitted<'a>> {
    let handle = submission.queue;
    handle.runtime.scheduler().checkpoint();
    let mut queue = handle.queue.lock();
    // The commonest call repeats its stream's own accesses, and locks nothing but the queue.
    let hits = |access: &BufferAccess<'_>| queue.cache.hits(access.block.id, &access.bytes);
    if submission.fences == Fences::None
        && queue.accepts_work()
        && !queue.is_held()
        && submission.accesses.iter().all(hits)
    {
        let point = queue.next_work();
        note_hits(&mut queue, submission, submission.accesses, point);
        return Ok(Admitted::Now(SubmitGuard::new(handle, queue, point)));
    }
    admit_with_buffers(submission, queue)
}

#[inline(always)]
fn note_hits(
    queue: &mut LockedQueue<'_>,
    submission: &Submission<'_>,
    hits: &[BufferAccess<'_>],
    point: Timepoint,
) {
    for access in hits {
        queue.cache.note(
            access.block.id,
            &access.bytes,
            (point.seq, submission.what, submission.origin.location),
        );
    }
}

#[inline(never)]
fn admit_with_buffers<'a>(
    submission: &Submission<'a>,
    mut queue: LockedQueue<'a>,
) -> Result<Admitted<'a>> {
    let handle = submission.queue;
    loop {
        if queue.accepts_work() {
            let (mut hits, mut misses) = (Accesses::new(), Accesses::new());
            for &access in submission.accesses {
                match queue.cache.hits(access.block.id, &access.bytes) {
                    true => hits.push(access),
                    false => misses.push(access),
                }
            }
            drop(queue);
            if let Some(admitted) = try_admit(submission, &hits, &misses)? {
                return Ok(admitted);
            }
        } else {
            drop(queue);
            handle.check()?;
            if handle.is_capturing() {
                return Ok(Admitted::Capturing);
            }
            handle.wait_until_idle(*submission.origin)?;
        }
        queue = handle.queue.lock();
    }
}

type Accesses<'a> = SmallVec<[BufferAccess<'a>; 6]>;

/// Admits a call whose accesses either hit the queue's cache or miss it. Gives `None` if another
/// thread has come in between, and the caller must start over.
fn try_admit<'a>(
    submission: &Submission<'a>,
    hits: &[BufferAccess<'a>],
    misses: &[BufferAccess<'a>],
) -> Result<Option<Admitted<'a>>> {
    let Submission {
        queue: handle,
        origin,
        ..
    } = *submission;
    let (runtime, id) = (&handle.runtime, handle.queue.id);
    let is_unchanged = |queue: &LockedQueue<'_>| {
        queue.accepts_work()
            && hits
                .iter()
                .all(|hit| queue.cache.hits(hit.block.id, &hit.bytes))
    };
    // These two call the backend when they are dropped, so they outlive the locks.
    let (mut flush, mut fences) = (Flush::new(runtime), SmallVec::<[_; 2]>::new());

    let mut buffers = LockedBuffers::lock(runtime, misses, Some(id));
    if let Some(reserved) = buffers.reserved_elsewhere(misses) {
        drop(buffers);
        return Reservation::wait_for(runtime, reserved, origin).map(|()| None);
    }
    let mut queue = handle.queue.lock();
    if !is_unchanged(&queue) {
        return Ok(None);
    }
    let mut dependencies = Dependencies::default();
    if let Err(hazard) = buffers.examine(
        runtime,
        (misses, submission.waits),
        (&queue, Some(id)),
        &mut dependencies,
    ) {
        drop((queue, buffers));
        return Err(hazard.into_error(submission));
    }
    if !dependencies.0.is_empty() {
        // No thread holds two queues' locks. The buffers stay locked, so the dependencies stay right.
        drop(queue);
        for dependency in &dependencies.0 {
            if dependency.has_failed {
                runtime.let_failures_spread();
            }
            let fence = flush.fence_for(dependency.point);
            if let Some((access, _)) = dependency.conflict {
                expect_more_waits(
                    buffers.state_mut(access.block),
                    dependency.point,
                    fence.as_deref(),
                );
            }
            fences.push(fence);
        }
        queue = handle.queue.lock();
        if !is_unchanged(&queue) {
            return Ok(None);
        }
    }

    // Nothing refuses the call from here on.
    let (was_held, mut waits) = (queue.is_held(), SmallVec::<[_; 2]>::new());
    for (dependency, fence) in dependencies.0.iter().zip(&fences) {
        let origin = Origin {
            inferred_after: dependency.conflict.map(|(_, location)| location),
            ..*origin
        };
        let wait = fence
            .as_ref()
            .and_then(|fence| handle.add_wait(&mut queue, dependency.point, fence, origin));
        waits.extend(wait.map(|wait| (dependency, wait)));
    }
    if submission.fences != Fences::None {
        queue.fence_work();
    }
    if submission.fences == Fences::JustBefore {
        fences.push(queue.fence_for(handle.queue.end().seq));
    }
    let is_next = !queue.is_held();
    let point = queue.next_work();
    note_hits(&mut queue, submission, hits, point);
    let mut wants_fence = submission.fences == Fences::Around;
    for access in misses {
        let state = buffers.state_mut(access.block);
        wants_fence |= record(submission, access, point, state, &mut queue);
        // Whoever reads a pipeline's buffer will be waited for in turn, before its next write.
        wants_fence |= !was_held && !waits.is_empty() && state.eager_fences > 0;
    }
    if wants_fence {
        queue.fence_work();
    }

    if is_next {
        return Ok(Some(Admitted::Now(SubmitGuard::new(handle, queue, point))));
    }
    let slot = HeldSlot::new(handle, queue, point);
    drop(buffers);
    for (dependency, wait) in waits
        .into_iter()
        .filter(|(dependency, _)| !dependency.has_failed)
    {
        runtime.inherit_failure(dependency.point, wait);
    }
    drop(flush);
    Ok(Some(
        slot.catch_up().map_or_else(Admitted::Held, Admitted::Now),
    ))
}

/// Notes that a stream is about to wait for the access at `point`, by means of `fence`.
///
/// Fences are recorded on demand, so a consumer can end up waiting for work that was queued after its
/// producer. When that happens, or a buffer changes streams twice, its next writes get their own.
fn expect_more_waits(state: &mut BufferState, point: Timepoint, fence: Option<&Fence>) {
    let is_late = fence.is_some_and(|fence| fence.point != point);
    if std::mem::replace(&mut state.has_crossed, true) || is_late || state.eager_fences > 0 {
        state.eager_fences = EAGER_FENCES;
    }
}

/// Adds an access to its buffer's history, and to the queue's cache if it is a repeat. Says whether a
/// fence should follow it.
#[inline]
fn record(
    submission: &Submission<'_>,
    access: &BufferAccess<'_>,
    point: Timepoint,
    state: &mut BufferState,
    queue: &mut LockedQueue<'_>,
) -> bool {
    let (runtime, BufferAccess { block, bytes }) = (&submission.queue.runtime, access);
    let mut record = submission.record(point);
    if block.has_guards() {
        record.declared = queue.declared.clone();
    }
    let is_checked = record.checked;
    let is_repeat = state.record(runtime, bytes, record);
    state
        .pending_uses
        .retain(|point| !runtime.is_complete(point));
    // The host waits for reads of pinned memory too.
    if state.eager_fences > 0 && (bytes.writes() || block.is_pinned()) {
        state.eager_fences -= 1;
        return true;
    }
    if is_repeat
        && is_checked
        && !block.has_guards()
        && state.captured.is_empty()
        && state.claims.is_empty()
    {
        let own = || {
            state
                .cached
                .iter()
                .filter(|cached| cached.queue == point.queue)
        };
        let has_room = own().count() < CACHED_PER_QUEUE
            && !own().any(|cached| cached.bytes.extent.overlaps(&bytes.extent));
        if has_room && queue.cache.insert(block.id, bytes) {
            state.cached.push(CachedAccess {
                queue: point.queue,
                bytes: *bytes,
            });
        }
    }
    false
}

/// Queues `ops` as one command. Gives `None`, and queues nothing, if the stream is capturing.
///
/// # Safety
///
/// `ops` are valid for the stream as [`Stream::submit`](crate::backend::Stream::submit) demands,
/// order and lifetime aside, and the submission's accesses cover every byte that they touch.
#[inline(always)]
pub(crate) unsafe fn ops(submission: &Submission<'_>, ops: &[Op<'_>]) -> Result<Option<Timepoint>> {
    let (runtime, origin) = (&submission.queue.runtime, submission.origin);
    // The accesses are on record, so the waits order the operations and the pool keeps their memory.
    match admit(submission)? {
        Admitted::Now(guard) => {
            let point = guard.point();
            // SAFETY: the caller vouches for the rest, and the guard keeps other threads off the stream.
            let submit =
                |raw: &_, op: &Op<'_>| unsafe { runtime.submit_op(point, raw, op, origin) };
            guard
                .run(|raw| ops.iter().try_for_each(|op| submit(raw, op)))
                .map(Some)
        }
        Admitted::Held(slot) => {
            // SAFETY: the caller vouches for the rest.
            let point = unsafe { slot.hold_ops(ops, *origin) };
            runtime.check(point).map(|()| Some(point))
        }
        Admitted::Capturing => Ok(None),
    }
}

impl<'a> Admitted<'a> {
    /// The slot for a command that needs the host, which a capturing stream refuses.
    pub fn into_slot(self, submission: &Submission<'_>) -> Result<HeldSlot<'a>> {
        match self {
            Self::Now(guard) => Ok(guard.into_held()),
            Self::Held(slot) => Ok(slot),
            Self::Capturing => Err(uncapturable(
                submission.queue,
                submission.what,
                submission.origin,
            )),
        }
    }
}

/// Queues a gate, which `make` builds from the gate's own timepoint.
pub(crate) fn gate(
    submission: &Submission<'_>,
    make: impl FnOnce(Timepoint) -> Arc<dyn HostGate>,
) -> Result<Timepoint> {
    let slot = admit(submission)?.into_slot(submission)?;
    let gate = make(slot.point());
    Ok(slot.hold_gate(gate))
}

/// The refusal of a call that a capturing stream cannot record.
#[cold]
pub(crate) fn uncapturable(
    queue: &QueueHandle,
    what: &str,
    origin: &Origin,
) -> crate::error::Error {
    error!(
        Capture,
        "the {what} at {} cannot be part of a graph, and stream {:?} is capturing\n\
         help: make this call before or after `replay`; to bring values back, capture a `copy` to `Pinned` memory",
        origin.location,
        queue.name(),
    )
}

/// Notes what foreign code has already queued, on a stream that takes no call because it is busy, is
/// capturing or has failed. Such a queue still records its fences.
pub(crate) fn note_unordered(submission: &Submission<'_>) {
    let QueueHandle { runtime, queue, .. } = &**submission.queue;
    let mut buffers = LockedBuffers::lock(runtime, submission.accesses, Some(queue.id));
    let mut queue = queue.lock();
    let fence = queue.add_numbered_fence(false);
    for BufferAccess { block, bytes } in submission.accesses {
        let state = buffers.state_mut(block);
        match bytes.access {
            Access::Read => drop(state.record(
                runtime,
                bytes,
                Record {
                    checked: false,
                    ..submission.record(fence.point)
                },
            )),
            // In the history, a write would take the place of accesses that it is not ordered after.
            Access::Write => state.pending_uses.insert(fence.point),
        }
    }
    drop(buffers);
    Flush::new(runtime).run(queue);
}
