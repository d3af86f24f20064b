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
use crate::track::{CachedAccess, RecordRef};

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
    // Read before any call, so that the compiler still knows how many a launch has.
    let (handle, accesses) = (submission.queue, submission.accesses);
    handle.runtime.scheduler().checkpoint();
    let mut queue = handle.queue.lock();
    // The commonest call repeats its stream's own accesses, and locks nothing but the queue.
    if submission.fences == Fences::None
        && queue.accepts_work()
        && !queue.is_held()
        && all_hit(&queue, accesses)
    {
        let point = queue.next_work();
        let call = submission.call(point.seq);
        for access in accesses {
            queue.cache.note(access.block.id, &access.bytes, call);
        }
        return Ok(Admitted::Now(SubmitGuard::new(handle, queue, point)));
    }
    admit_with_buffers(submission, queue)
}

/// `Iterator::all` would not be inlined into each launch, where the accesses are mostly constants.
#[inline(always)]
fn all_hit(queue: &LockedQueue<'_>, accesses: &[BufferAccess<'_>]) -> bool {
    for access in accesses {
        if !queue.cache.hits(access.block.id, &access.bytes) {
            return false;
        }
    }
    true
}

#[inline(never)]
fn admit_with_buffers<'a>(
    submission: &Submission<'a>,
    mut queue: LockedQueue<'a>,
) -> Result<Admitted<'a>> {
    let (handle, mut turn) = (submission.queue, None);
    let mut may_be_held = submission.fences != Fences::None;
    loop {
        if queue.accepts_work() {
            may_be_held |= queue.is_held();
            if let Some(admitted) = try_admit(submission, queue, &mut turn, &mut may_be_held)? {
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

/// Locks and checks the buffers of the accesses that miss the queue's cache. Gives `None` if another
/// thread has come in between, and the caller must start over. If that thread has reserved a buffer,
/// this waits for its `turn`, which the caller keeps so that it is not passed again.
///
/// A failure drops a call that is held, so the writes of one that `may_be_held` note what they supersede.
#[inline]
fn try_admit<'a>(
    submission: &Submission<'a>,
    queue: LockedQueue<'a>,
    turn: &mut Option<Reservation<'a>>,
    may_be_held: &mut bool,
) -> Result<Option<Admitted<'a>>> {
    let Submission {
        queue: handle,
        origin,
        ..
    } = *submission;
    let (runtime, id) = (&handle.runtime, handle.queue.id);
    // These two call the backend when they are dropped, so they outlive the locks.
    let (mut flush, mut dependencies) = (Flush::new(runtime), Dependencies::default());
    let (mut hits, mut buffers) = (SmallVec::<[_; 8]>::new(), LockedBuffers::default());
    for access in submission.accesses {
        let supersedes = *may_be_held && access.bytes.writes();
        match !supersedes && queue.cache.hits(access.block.id, &access.bytes) {
            true => hits.push(access),
            false => buffers.push(access),
        }
    }
    let evictions = queue.cache.evictions();
    let is_unchanged = |queue: &LockedQueue<'_>| {
        let still_hits = |hit: &&BufferAccess<'_>| queue.cache.hits(hit.block.id, &hit.bytes);
        queue.accepts_work()
            && (queue.cache.evictions() == evictions || hits.iter().all(still_hits))
    };
    drop(queue);

    buffers.lock(runtime, Some(id));
    if buffers.is_reserved_elsewhere(Some(id)) {
        buffers.unlock();
        *turn = None;
        *turn = Some(Reservation::on_queue(handle, submission.accesses, origin)?);
        return Ok(None);
    }
    let mut queue = handle.queue.lock();
    if !is_unchanged(&queue) {
        return Ok(None);
    }
    if let Err(hazard) = buffers.examine(
        runtime,
        submission.waits,
        (&queue, Some(id)),
        &mut dependencies,
    ) {
        drop(queue);
        buffers.unlock();
        return Err(hazard.into_error(submission));
    }
    if !dependencies.0.is_empty() {
        if (dependencies.0.iter()).any(|it| !runtime.is_submitted(it.point))
            && !std::mem::replace(may_be_held, true)
        {
            return Ok(None);
        }
        // Reusing memory must not make the call wait for held work that it has no other need of.
        let follows = |point| {
            let mut needed = dependencies.0.iter().filter(|it| it.conflict.is_some());
            queue.follows(runtime, point) || needed.any(|it| it.point.covers(point))
        };
        let mut blocks = submission.accesses.iter().map(|access| access.block);
        if let Some(block) = blocks.find(|block| block.must_move(runtime, follows)) {
            drop(queue);
            buffers.unlock();
            return block.relocate().map(|()| None);
        }
        // No thread holds two queues' locks. The buffers stay locked, so the dependencies stay right.
        drop(queue);
        for dependency in &mut dependencies.0 {
            if dependency.has_failed {
                runtime.let_failures_spread();
            }
            dependency.fence = flush.fence_for(dependency.point);
            if let Some((block, _)) = dependency.conflict {
                expect_more_waits(
                    buffers.state(block),
                    dependency.point,
                    dependency.fence.as_deref(),
                );
            }
        }
        queue = handle.queue.lock();
        if !is_unchanged(&queue) {
            return Ok(None);
        }
    }

    // Nothing refuses the call from here on.
    let (was_held, mut waits) = (queue.is_held(), false);
    for dependency in &mut dependencies.0 {
        let origin = Origin {
            inferred_after: dependency.conflict.map(|(_, location)| location),
            ..*origin
        };
        dependency.wait = dependency
            .fence
            .as_ref()
            .and_then(|fence| handle.add_wait(&mut queue, dependency.point, fence, origin));
        waits |= dependency.wait.is_some();
    }
    let opens_view = buffers.find(|access, state| opens_view(access, state, &queue).then_some(()));
    if submission.fences != Fences::None || opens_view.is_some() {
        queue.fence_work();
    }
    if submission.fences == Fences::JustBefore {
        queue.fence_for(handle.queue.end().seq);
    }
    let is_next = !queue.is_held();
    let point = queue.next_work();
    for access in &hits {
        queue
            .cache
            .note(access.block.id, &access.bytes, submission.call(point.seq));
    }
    let mut wants_fence = submission.fences == Fences::Around;
    buffers.for_each(|access, state| {
        if *may_be_held && access.bytes.writes() {
            (state.superseded).add(runtime, &state.history, &access.bytes.extent, point);
        }
        wants_fence |= record(submission, access, point, state, &mut queue);
        // Whoever reads a pipeline's buffer will be waited for in turn, before its next write.
        wants_fence |= waits && !was_held && state.eager_fences > 0;
    });
    if wants_fence {
        queue.fence_work();
    }

    if is_next {
        return Ok(Some(Admitted::Now(SubmitGuard::new(handle, queue, point))));
    }
    let slot = HeldSlot::new(handle, queue, point);
    buffers.unlock();
    for dependency in dependencies
        .0
        .iter()
        .filter(|dependency| !dependency.has_failed)
    {
        dependency
            .wait
            .inspect(|&wait| runtime.inherit_failure(dependency.point, wait));
    }
    drop(flush);
    Ok(Some(
        slot.catch_up().map_or_else(Admitted::Held, Admitted::Now),
    ))
}

/// Whether `access` goes through a view, and conflicts with work of its own queue that has no fence yet.
/// The view's other streams will wait for that work, and must not wait for this access with it.
#[inline]
fn opens_view(access: &BufferAccess<'_>, state: &BufferState, queue: &LockedQueue<'_>) -> bool {
    if access.bytes.extent.view.is_none() {
        return false;
    }
    let needs_none =
        |point: Timepoint| point.queue != queue.queue.id || queue.has_fence_for(point.seq);
    let mut found = !state.pending_uses.iter().all(needs_none);
    let wanted = (&access.bytes.extent, access.bytes.access);
    (state.history).conflicts(wanted, None, needs_none, |_, _, _| found = true);
    found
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
    let record = RecordRef {
        declared: block.has_guards().then_some(&queue.declared),
        ..submission.record(point)
    };
    // A block that comes back to the stream that dropped it is likely to do so again.
    let is_recycled = state.history.is_empty()
        && !state.pending_uses.is_empty()
        && state.pending_uses.is_all_on(point.queue);
    let is_cacheable = (state.record(runtime, bytes, &record) || is_recycled) && record.checked;
    if !state.pending_uses.is_empty() {
        state
            .pending_uses
            .retain(|point| !runtime.is_complete(point));
    }
    // The host waits for reads of pinned memory too.
    if state.eager_fences > 0 && (bytes.writes() || block.is_pinned()) {
        state.eager_fences -= 1;
        return true;
    }
    if is_cacheable && !block.has_guards() && state.captured.is_empty() && state.claims.is_empty() {
        let new = CachedAccess {
            queue: point.queue,
            bytes: *bytes,
        };
        if state.cached.admits(&new) && queue.cache.insert(block.id, bytes) {
            state.cached.insert(new);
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
            guard
                .run(
                    #[inline(always)]
                    |raw| {
                        for op in ops {
                            // SAFETY: the caller vouches for the rest, and the guard keeps other threads off the stream.
                            unsafe { runtime.submit_op(point, raw, op, origin) }?;
                        }
                        Ok(())
                    },
                )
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
    let mut buffers = LockedBuffers::default();
    submission
        .accesses
        .iter()
        .for_each(|access| buffers.push(access));
    buffers.lock(runtime, Some(queue.id));
    let mut queue = queue.lock();
    let point = queue.add_numbered_fence(false).point;
    buffers.for_each(|BufferAccess { bytes, .. }, state| match bytes.access {
        Access::Read => drop(state.record(
            runtime,
            bytes,
            &RecordRef {
                checked: false,
                ..submission.record(point)
            },
        )),
        // In the history, a write would take the place of accesses that it is not ordered after.
        Access::Write => state.pending_uses.insert(point),
    });
    drop(buffers);
    Flush::new(runtime).run(queue);
}
