//! Which range a call's work is attributed to.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use super::session::Session;
use crate::backend::{Attribution, Origin};
use crate::workload::Workload;

/// For a call that this thread makes now.
pub(super) fn here() -> Attribution {
    Session::current().map_or_else(Attribution::default, |session| Attribution {
        profile: session.number,
        thread: this_thread(),
        range: session.observer.innermost(),
        declared: Workload::current(),
    })
}

pub(super) fn this_thread() -> u32 {
    static SEEN: AtomicU32 = AtomicU32::new(0);
    thread_local!(static THREAD: Cell<u32> = const { Cell::new(0) });
    if THREAD.get() == 0 {
        THREAD.set(SEEN.fetch_add(1, Ordering::Relaxed).wrapping_add(1));
    }
    THREAD.get()
}

/// A call's origin as a graph keeps it: with what the thread declares, even if no profile runs yet.
pub(crate) fn captured(origin: &Origin) -> Origin {
    let mut origin = *origin;
    // A call that is replayed into a capture has its figures already.
    if origin.attribution.declared == Workload::default() {
        origin.attribution.declared = Workload::current();
    }
    origin
}

/// The origin of a [`captured`] call when it is replayed. Its work goes to the range that replays,
/// under the ranges that were opened inside the capture.
#[inline]
pub(crate) fn replayed(call: &Origin, capture: &Origin, replay: &Origin) -> Origin {
    let (own, base) = (call.attribution, capture.attribution);
    let mut attribution = Attribution {
        declared: own.declared,
        ..replay.attribution
    };
    if [own.profile, base.profile] == [attribution.profile; 2]
        && let Some(session) = Session::of(&attribution)
    {
        attribution.range = session
            .observer
            .graft(own.range, base.range, attribution.range);
    }
    Origin {
        attribution,
        ..*call
    }
}
