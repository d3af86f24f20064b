//! Keeps the others going when the member with the turn blocks on a lock, a channel or a barrier.
//!
//! The simulator is told nothing of such a wait, so a thread watches, and takes the turn away after a
//! long silence. Once a test has blocked like that, a member that is seen to sleep loses it within
//! milliseconds. Until then a short sleep is more likely the system's own, and must not spoil a replay.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use gpu_core::internal::lock;

use super::turns::{Id, Status, Turns};
use super::{Locked, Threads};

const INTERVAL: Duration = Duration::from_millis(1);

/// How many looks in a row must find a member asleep.
const ASLEEP: u32 = 3;

/// How long a member may go with no call, and how long if it is seen to compute.
const SILENCE: Duration = Duration::from_millis(100);
const BUSY_SILENCE: Duration = Duration::from_secs(2);

/// How long a stray that was woken gets to come back, and how many strays are worth looking at.
const SETTLING: Duration = Duration::from_millis(200);
const SETTLING_STRAYS: usize = 16;

/// Whether a member has blocked in any simulator that the calling thread has built.
pub(super) fn has_blocked() -> Arc<AtomicBool> {
    thread_local!(static HAS_BLOCKED: Arc<AtomicBool> = Arc::default());
    HAS_BLOCKED.try_with(Arc::clone).unwrap_or_default()
}

/// Makes sure of a watcher for as long as there are several members.
pub(super) fn ensure(threads: &Arc<Threads>, turns: &mut Turns) {
    if !turns.watched {
        let threads = threads.clone();
        turns.watched = thread::Builder::new()
            .name("simulator watch".into())
            .spawn(move || watch(&threads))
            .is_ok();
    }
}

fn watch(threads: &Arc<Threads>) {
    let (mut calls, mut silent_since, mut asleep) = (0, Instant::now(), 0);
    loop {
        thread::sleep(INTERVAL);
        let mut turns = lock(&threads.turns);
        if turns.members.len() < 2 {
            turns.watched = false;
            return;
        }
        let at_work = threads.working.load(Ordering::Relaxed) > 0;
        let silent = turns
            .running
            .filter(|&id| turns.calls == calls && !turns[id].parked && !at_work);
        let Some(id) = silent else {
            (calls, silent_since, asleep) = (turns.calls, Instant::now(), 0);
            continue;
        };
        let probe = turns[id].probe.clone();
        drop(turns);

        let seen = probe.and_then(|probe| probe.is_asleep());
        asleep = if seen == Some(true) { asleep + 1 } else { 0 };
        let patience = match seen {
            Some(_) if asleep < ASLEEP => BUSY_SILENCE,
            Some(_) if threads.has_blocked.load(Ordering::Relaxed) => Duration::ZERO,
            _ => SILENCE,
        };
        let mut turns = lock(&threads.turns);
        if silent_since.elapsed() >= patience && turns.calls == calls && turns.running == Some(id) {
            threads.has_blocked.store(true, Ordering::Relaxed);
            turns.strayed = true;
            turns.calls += 1;
            turns.set_status(id, Status::Astray);
            threads.dispatch(&mut turns);
        }
    }
}

/// Waits until each stray is asleep or back. One that the running member `id` has just woken is then
/// always among the ready at this call, so the seed still decides what follows.
pub(super) fn let_strays_settle<'a>(
    threads: &'a Threads,
    mut turns: Locked<'a>,
    id: Id,
) -> Locked<'a> {
    if turns.astray.is_empty() || turns.astray.len() > SETTLING_STRAYS {
        return turns;
    }
    let started = Instant::now();
    // Parked members keep their turn.
    turns[id].parked = true;
    loop {
        let strays = turns
            .astray
            .iter()
            .filter_map(|&stray| Some((stray, turns[stray].probe.clone()?)));
        let strays: Vec<_> = strays.collect();
        drop(turns);
        let awake: Vec<_> = strays
            .into_iter()
            .filter(|(_, probe)| probe.is_asleep() == Some(false))
            .collect();
        if !awake.is_empty() {
            thread::sleep(INTERVAL / 20);
        }
        turns = lock(&threads.turns);
        let late = started.elapsed() > SETTLING;
        if awake.is_empty() || late {
            // One that keeps computing is not waited for again.
            for (stray, _) in awake {
                turns
                    .members
                    .entry(stray)
                    .and_modify(|stray| stray.probe = None);
            }
            turns[id].parked = false;
            turns.calls += 1;
            return turns;
        }
    }
}
