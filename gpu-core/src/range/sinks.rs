//! The tools that listen to ranges.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use crate::backend::{Range, RangeProvider};
use crate::lock::lock;

const SILENT: u8 = 0;
const LISTENING: u8 = 1;
/// The providers have not been asked yet.
const UNKNOWN: u8 = 2;

static AUDIENCE: AtomicU8 = AtomicU8::new(UNKNOWN);

/// Changes whenever `SINKS` does, so that threads can keep a copy of them.
static VERSION: AtomicU64 = AtomicU64::new(1);

static SINKS: LazyLock<Mutex<Vec<Arc<dyn Range>>>> = LazyLock::new(|| {
    let sinks: Vec<_> = inventory::iter::<RangeProvider>()
        .filter_map(|provider| provider.0())
        .collect();
    publish(&sinks);
    Mutex::new(sinks)
});

fn publish(sinks: &[Arc<dyn Range>]) {
    VERSION.fetch_add(1, Ordering::Release);
    AUDIENCE.store(
        if sinks.is_empty() { SILENT } else { LISTENING },
        Ordering::Release,
    );
}

#[inline]
pub(crate) fn any_listening() -> bool {
    #[cold]
    fn ask_providers() -> bool {
        // A mistake in the settings is reported when a backend is opened.
        let _ = crate::profile::start_from_settings();
        !lock(&SINKS).is_empty()
    }
    match AUDIENCE.load(Ordering::Relaxed) {
        SILENT => false,
        LISTENING => true,
        _ => ask_providers(),
    }
}

#[inline]
pub(super) fn version() -> u64 {
    VERSION.load(Ordering::Acquire)
}

/// The sinks, with their version.
pub(super) fn current() -> (u64, Vec<Arc<dyn Range>>) {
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
