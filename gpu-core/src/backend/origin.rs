//! The call that some work stems from.

use std::panic::Location;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::workload::Workload;

/// The call that some work stems from, for reports and traces.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Origin {
    /// The user's source line.
    pub location: &'static Location<'static>,
    /// For a wait that the core inferred: the source line of the earlier, conflicting access.
    pub inferred_after: Option<&'static Location<'static>>,
    pub(crate) attribution: Attribution,
}

impl Origin {
    /// The source line of the caller.
    #[track_caller]
    #[inline]
    pub fn caller() -> Self {
        Self::at(Location::caller())
    }

    /// The given source line.
    #[inline]
    pub fn at(location: &'static Location<'static>) -> Self {
        Self {
            location,
            inferred_after: None,
            attribution: Attribution::here(),
        }
    }

    /// Whether a profile was running when the call was made.
    #[inline(always)]
    pub(crate) fn is_profiled(&self) -> bool {
        self.attribution.profile != 0
    }
}

/// What a profile needs to know of the moment at which a call was made. It stays with held work, so
/// the thread that submits the work later does not matter.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attribution {
    /// The number of the profile that was running, or zero.
    pub profile: u32,
    pub thread: u32,
    /// The observer's number for the thread's innermost range.
    pub range: u32,
    pub declared: Workload,
}

static IS_PROFILING: AtomicBool = AtomicBool::new(false);
static SOURCE: OnceLock<fn() -> Attribution> = OnceLock::new();

impl Attribution {
    /// For a call that this thread makes now. With no profile it costs one load.
    #[inline(always)]
    fn here() -> Self {
        #[cold]
        #[inline(never)]
        fn profiled() -> Attribution {
            SOURCE
                .get()
                .map_or_else(Attribution::default, |source| source())
        }
        if IS_PROFILING.load(Ordering::Relaxed) {
            profiled()
        } else {
            Self::default()
        }
    }

    /// Has `source` fill in the origins of later calls. A process has only one.
    pub fn start(source: fn() -> Self) {
        SOURCE.get_or_init(|| source);
        IS_PROFILING.store(true, Ordering::Relaxed);
    }

    pub fn stop() {
        IS_PROFILING.store(false, Ordering::Relaxed);
    }
}
