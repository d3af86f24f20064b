//! The tools that listen to ranges.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::Range;
use crate::Result;
use crate::sync::lock;

/// There is a sink.
const LISTENING: u8 = 1;
/// No range has been opened yet, so the [`Starter`]s may not have run.
const UNASKED: u8 = 2;

/// Both flags are in one word, so that a range with no audience costs one load.
static AUDIENCE: AtomicU8 = AtomicU8::new(UNASKED);

/// Changes whenever `SINKS` does, so that threads can keep a copy of them.
static VERSION: AtomicU64 = AtomicU64::new(1);

static SINKS: Mutex<Vec<Arc<dyn Range>>> = Mutex::new(Vec::new());

/// Starts a tool if the environment asks for it, with no call by the user. It is registered with
/// `inventory`, and called before the first range and whenever a backend is opened. It must not
/// open a range.
#[derive(Debug)]
pub struct Starter(pub fn() -> Result<()>);

inventory::collect!(Starter);

/// Runs every starter, and gives the first error.
pub(crate) fn start_tools() -> Result<()> {
    let outcomes = inventory::iter::<Starter>().map(|starter| starter.0());
    Vec::from_iter(outcomes).into_iter().collect()
}

fn publish(sinks: &[Arc<dyn Range>]) {
    VERSION.fetch_add(1, Ordering::Release);
    match sinks {
        [] => AUDIENCE.fetch_and(!LISTENING, Ordering::Release),
        _ => AUDIENCE.fetch_or(LISTENING, Ordering::Release),
    };
}

#[inline]
pub(crate) fn any_listening() -> bool {
    #[cold]
    fn ask() -> bool {
        // A mistake in the settings is reported when a backend is opened.
        let _ = start_tools();
        AUDIENCE.fetch_and(!UNASKED, Ordering::AcqRel) & LISTENING != 0
    }
    match AUDIENCE.load(Ordering::Relaxed) {
        0 => false,
        LISTENING => true,
        _ => ask(),
    }
}

#[inline]
pub(crate) fn version() -> u64 {
    VERSION.load(Ordering::Acquire)
}

/// The sinks, with their version.
pub(crate) fn current() -> (u64, Vec<Arc<dyn Range>>) {
    let sinks = lock(&SINKS);
    (version(), sinks.clone())
}

/// Shows `sink` every range that opens, on any thread, until the result is dropped. It also sees the
/// end of each, even after that.
pub fn subscribe_to_ranges(sink: Arc<dyn Range>) -> RangeSubscription {
    let mut sinks = lock(&SINKS);
    sinks.push(sink.clone());
    publish(&sinks);
    RangeSubscription(sink)
}

/// Keeps a sink subscribed. See [`subscribe_to_ranges`].
#[must_use = "the sink sees no new ranges once this is dropped"]
pub struct RangeSubscription(Arc<dyn Range>);

impl Drop for RangeSubscription {
    fn drop(&mut self) {
        let mut sinks = lock(&SINKS);
        if let Some(at) = sinks.iter().position(|sink| Arc::ptr_eq(sink, &self.0)) {
            sinks.remove(at);
        }
        publish(&sinks);
    }
}

impl std::fmt::Debug for RangeSubscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RangeSubscription").finish_non_exhaustive()
    }
}
