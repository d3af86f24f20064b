//! What an allocation does when the cache has no block for it.

use std::sync::Arc;
use std::time::Duration;

use super::block::BlockId;
use super::cache::{Claim, PoolId, Space};
use crate::backend::{Blocked, Memory, Origin};
use crate::error::{Bytes, error};
use crate::order::{Engine, Point, quietly};
use crate::{Device, Error, ErrorKind, Result};

/// How long an allocation that is out of memory waits for held work to let go of cached blocks. The
/// work may be waiting for the very thread that allocates, so this cannot be for ever.
const PATIENCE: Duration = Duration::from_secs(1);

/// The slow way to a block: look for finished work, ask the driver, and make room.
#[cold]
pub(super) fn find_block(device: &Device, claim: &Claim) -> Result<(BlockId, Arc<dyn Memory>)> {
    let engine = &device.engine;
    let obstacles = engine.lock().obstacles(claim);
    engine.look_for_progress(&obstacles);
    let origin = Origin::at(claim.owner.location);
    let mut frees = {
        let mut state = engine.lock();
        if let Some(found) = state.reuse(claim) {
            return Ok(found);
        }
        state.pass_over(claim);
        state.memory.cache(claim.pool).frees
    };

    let mut outcome = fresh_block(device, claim);
    for patient in [false, true] {
        if !outcome
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        {
            return outcome;
        }
        if patient {
            let deadline = engine.scheduler.now() + PATIENCE;
            let uses = engine.lock().cached_uses(claim.pool);
            for point in uses {
                // Work that has failed or stays held just keeps its blocks.
                let _ = quietly(|| engine.wait_unless_held(point, origin, Some(deadline)));
            }
            let mut state = engine.lock();
            state.check_device(device.index)?;
            if let Some(found) = state.reuse(claim) {
                return Ok(found);
            }
        }
        // Another thread may have been the one to free the cache.
        let since = engine.make_room(claim.pool, origin);
        if std::mem::replace(&mut frees, since) != since {
            outcome = fresh_block(device, claim);
        }
    }
    outcome.map_err(|error| {
        if error.kind() == ErrorKind::OutOfMemory {
            out_of_memory(device, claim, &error)
        } else {
            error
        }
    })
}

fn fresh_block(device: &Device, claim: &Claim) -> Result<(BlockId, Arc<dyn Memory>)> {
    let engine = &device.engine;
    if !engine.lock().memory.reserve(claim.pool, claim.capacity) {
        return Err(error!(OutOfMemory, "the pool is at its limit"));
    }
    let memory = device.reporting(match claim.pool.space {
        Space::Device => device.raw().allocate(claim.capacity),
        Space::Pinned => device.raw().allocate_pinned(claim.capacity),
    });
    let mut state = engine.lock();
    if memory.is_err() {
        state.memory.cache(claim.pool).stats.reserved -= claim.capacity;
    }
    memory.map(|memory| (state.memory.insert(claim, memory.clone()), memory))
}

fn out_of_memory(device: &Device, claim: &Claim, cause: &Error) -> Error {
    let stats = device.engine.lock().memory.cache(claim.pool).stats;
    let bytes = |count: usize| Bytes(count as u64);
    let pinned = claim.pool.space == Space::Pinned;
    let mut text = format!(
        "out of {} memory on {device}: no room for {} ({cause})\n  in use: {} in {} buffers; dropped but still used by queued work: {}",
        if pinned { "pinned" } else { "device" },
        bytes(claim.owner.bytes),
        bytes(stats.in_use),
        stats.buffers,
        bytes(stats.cached),
    );
    if let Some(limit) = stats.limit {
        text += &format!("; the pool's limit: {}", bytes(limit));
    }
    if let Some(total) = device.info().memory.filter(|_| !pinned) {
        text += &format!("; the device has {}", Bytes(total));
    }
    for buffer in device
        .live_buffers()
        .iter()
        .filter(|buffer| buffer.pinned == pinned)
        .take(3)
    {
        text += &format!("\n  {buffer}");
    }
    error!(
        OutOfMemory,
        "{text}\nhelp: drop buffers that are no longer needed, or work in smaller pieces"
    )
}

impl Engine {
    /// Finds out, without blocking, which of `points` are complete. They are sorted by lane.
    pub(super) fn look_for_progress(self: &Arc<Self>, points: &[Point]) {
        for lane in points.chunk_by(|a, b| a.lane == b.lane) {
            let last = lane[lane.len() - 1];
            let mut state = self.lock();
            state.mark_for(last);
            self.pump(state);
            self.poll_quietly(last.lane);
        }
    }

    /// Gives the pool's idle blocks back to the driver, and says how many bytes that was.
    pub(super) fn trim(self: &Arc<Self>, pool: PoolId) -> usize {
        let uses = self.lock().cached_uses(pool);
        self.look_for_progress(&uses);
        let mut state = self.lock();
        let freed = state.free_idle(pool);
        if freed > 0 {
            state.memory.cache(pool).freeing += 1;
            // This is what frees them.
            drop(state);
            let mut state = self.lock();
            let cache = state.memory.cache(pool);
            (cache.freeing, cache.frees) = (cache.freeing - 1, cache.frees + 1);
            let starved = std::mem::take(&mut cache.starved);
            state.wake(starved);
        }
        freed
    }

    /// Trims the pool, and waits a while for other threads that are doing so, since a driver can be
    /// slow to free. Says how many trims have ever freed something.
    pub(super) fn make_room(self: &Arc<Self>, pool: PoolId, origin: Origin) -> u64 {
        self.trim(pool);
        let explain = || "another thread to free the pool's cache".to_owned();
        let deadline = self.scheduler.now() + PATIENCE;
        let blocked = Blocked::new(origin, &explain).until(Some(deadline));
        // If the wait fails, the caller finds no room and says that.
        let _ = self.scheduler.block(&blocked, &mut |waker| {
            let mut state = self.lock();
            let cache = state.memory.cache(pool);
            if cache.freeing > 0 {
                cache.starved.push(waker.clone());
            }
            cache.freeing == 0
        });
        self.lock().memory.cache(pool).frees
    }
}
