//! Large copies of host memory, shared among threads: one core cannot keep up with a GPU's bus.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use crate::sync::threads;

/// What a thread takes at a time.
const PIECE: usize = 256 << 10;

/// The least work that is worth waking a thread for.
const SHARE: usize = 512 << 10;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |cores| cores.get().min(12)));

struct Job {
    from: *const u8,
    to: *mut u8,
    len: usize,
    claimed: AtomicUsize,
    copied: AtomicUsize,
}

// SAFETY: the pointers are used only for a piece that a thread has claimed, and each piece is
// claimed once.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn work(&self) {
        loop {
            let at = self.claimed.fetch_add(PIECE, Ordering::Relaxed);
            if at >= self.len {
                return;
            }
            let len = PIECE.min(self.len - at);
            // SAFETY: the piece lies in both slices and is this thread's alone. `copy` keeps them
            // borrowed until `copied` has counted it.
            unsafe { std::ptr::copy_nonoverlapping(self.from.add(at), self.to.add(at), len) };
            self.copied.fetch_add(len, Ordering::Release);
        }
    }
}

/// `to.copy_from_slice(from)`, on several threads if that pays.
pub(crate) fn copy(from: &[u8], to: &mut [u8]) {
    if from.len() < 2 * SHARE || from.len() != to.len() {
        return to.copy_from_slice(from);
    }
    let (claimed, copied) = Default::default();
    let job = Arc::new(Job {
        from: from.as_ptr(),
        to: to.as_mut_ptr(),
        len: from.len(),
        claimed,
        copied,
    });
    for _ in 1..THREADS.min(from.len() / SHARE) {
        let job = job.clone();
        // This thread does the pieces of a helper that is late or never starts.
        let _ = threads::run(Box::new(move || job.work()));
    }
    job.work();
    while job.copied.load(Ordering::Acquire) < job.len {
        std::thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_whatever_the_length() {
        for len in [0, 1, 2 * SHARE - 1, 2 * SHARE, 5 * SHARE + 3] {
            let from: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
            let mut to = vec![255; len];
            copy(&from, &mut to);
            assert!(from == to, "{len}");
        }
    }
}
