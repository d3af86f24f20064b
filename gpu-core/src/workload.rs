//! What the program says that its launches do.

use std::cell::Cell;
use std::marker::PhantomData;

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
}

impl Workload {
    /// So many floating-point operations, on so many bytes read and written.
    pub const fn new(flops: u64, bytes: u64) -> Self {
        Self { flops, bytes }
    }

    /// What the calling thread has declared.
    pub(crate) fn current() -> Self {
        DECLARED.get()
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
