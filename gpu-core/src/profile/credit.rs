//! Whom a call's work is credited to, and what the program says that it does.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, Ordering};

use super::session::{self, Session};
use crate::backend::Origin;

/// The FLOPs and bytes that a launch is meant to do, by the program's own formula.
///
/// A profile shows them as *declared*, with the rates that follow from the device time. That needs
/// no hardware counters, and is never added to what counters measure.
///
/// ```
/// # use gpu_core::{Buffer, Grid, Kernel, Result, Stream, Workload};
/// fn saxpy(stream: &Stream, kernel: &Kernel, x: &Buffer<f32>, y: &mut Buffer<f32>) -> Result<()> {
///     let n = x.len();
///     Workload::new(2 * n as u64, 12 * n as u64)
///         .declare(|| stream.launch(kernel, Grid::threads(n), (2.0f32, x, y)))
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Workload {
    /// Floating-point operations. A fused multiply-add is two.
    pub flops: u64,
    /// Bytes read from and written to the device's memory.
    pub bytes: u64,
}

thread_local! {
    static DECLARED: Cell<Workload> = const { Cell::new(Workload::new(0, 0)) };
    static THREAD: Cell<u32> = const { Cell::new(0) };
}

impl Workload {
    /// So many floating-point operations, on so many bytes read and written.
    pub const fn new(flops: u64, bytes: u64) -> Self {
        Self { flops, bytes }
    }

    /// Runs `queue`, and declares this for each launch or [`external`](crate::Stream::external)
    /// call that it makes on this thread.
    #[inline]
    pub fn declare<R>(self, queue: impl FnOnce() -> R) -> R {
        let _guard = self.enter();
        queue()
    }

    /// Like [`declare`](Self::declare), until the guard is dropped. A `#[track_caller]` function
    /// needs this form, since a closure would hide its caller's line.
    #[inline]
    pub fn enter(self) -> WorkloadGuard {
        WorkloadGuard {
            outer: DECLARED.replace(self),
            not_send: PhantomData,
        }
    }
}

/// Keeps a [`Workload`] declared on its thread. See [`Workload::enter`].
#[derive(Debug)]
#[must_use = "the declaration ends as soon as this is dropped"]
pub struct WorkloadGuard {
    outer: Workload,
    not_send: PhantomData<*const ()>,
}

impl Drop for WorkloadGuard {
    #[inline]
    fn drop(&mut self) {
        DECLARED.set(self.outer);
    }
}

/// What a profile needs to know of the moment at which a call was made.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Credit {
    /// The number of the profile that was running, or zero.
    pub(super) profile: u32,
    pub(super) thread: u32,
    /// The observer's number for the thread's innermost range.
    pub(super) range: u32,
    pub(super) declared: Workload,
}

impl Credit {
    /// For a call that this thread makes now. With no profile it costs one load.
    #[inline(always)]
    pub fn here() -> Self {
        if session::is_running() {
            Self::profiled()
        } else {
            Self::default()
        }
    }

    #[cold]
    #[inline(never)]
    fn profiled() -> Self {
        Session::current().map_or_else(Self::default, |session| Self {
            profile: session.number,
            thread: this_thread(),
            range: session.observer.innermost(),
            declared: DECLARED.get(),
        })
    }
}

pub(super) fn this_thread() -> u32 {
    static SEEN: AtomicU32 = AtomicU32::new(0);
    if THREAD.get() == 0 {
        THREAD.set(SEEN.fetch_add(1, Ordering::Relaxed).wrapping_add(1));
    }
    THREAD.get()
}

impl Origin {
    /// Whether a profile was running when the call was made.
    #[inline(always)]
    pub(crate) fn is_profiled(&self) -> bool {
        self.credit.profile != 0
    }

    /// This call's origin as a graph keeps it: with what the thread declares, even if no profile
    /// runs yet.
    pub(crate) fn captured(mut self) -> Self {
        // A call that is replayed into a capture has its figures already.
        if self.credit.declared == Workload::default() {
            self.credit.declared = DECLARED.get();
        }
        self
    }

    /// The origin of a [`captured`](Self::captured) call when it is replayed. Its work goes to the
    /// range that replays, under the ranges that were opened inside the capture.
    #[inline]
    pub(crate) fn replayed(self, capture: &Self, replay: &Self) -> Self {
        let (own, base) = (self.credit, capture.credit);
        let mut credit = Credit {
            declared: own.declared,
            ..replay.credit
        };
        if [own.profile, base.profile] == [credit.profile; 2]
            && let Some(session) = Session::of(&credit)
        {
            credit.range = session.observer.graft(own.range, base.range, credit.range);
        }
        Self { credit, ..self }
    }
}
