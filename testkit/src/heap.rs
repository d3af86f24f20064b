//! An allocator that counts, for the tests and benchmarks of bounded memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

thread_local! {
    static OWN: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

static LIVE: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, with counts. Make it a program's `#[global_allocator]`.
#[derive(Debug, PartialEq, Eq)]
pub enum CountingHeap {
    /// Keeps only [`of_this_thread`], so that threads do not slow each other.
    EachThread,
    /// Also keeps [`live`].
    AllThreads,
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        OWN.set((OWN.get().0 + layout.size(), OWN.get().1));
        PEAK.set(PEAK.get().max(live_on_this_thread()));
        if *self == Self::AllThreads {
            LIVE.fetch_add(layout.size(), Relaxed);
        }
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        OWN.set((OWN.get().0, OWN.get().1 + layout.size()));
        if *self == Self::AllThreads {
            LIVE.fetch_sub(layout.size(), Relaxed);
        }
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes that this thread has allocated, and those that it has freed.
pub fn of_this_thread() -> (usize, usize) {
    OWN.get()
}

/// The first of those less the second.
pub fn live_on_this_thread() -> isize {
    let (allocated, freed) = OWN.get();
    allocated.wrapping_sub(freed).cast_signed()
}

/// The bytes that the process has allocated and not freed.
pub fn live() -> usize {
    LIVE.load(Relaxed)
}

/// The most that [`live_on_this_thread`] grows while `work` runs.
pub fn peak_of<E>(work: impl FnOnce() -> Result<(), E>) -> Result<usize, E> {
    let before = live_on_this_thread();
    PEAK.set(before);
    work().map(|()| PEAK.get().abs_diff(before))
}
