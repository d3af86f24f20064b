//! Large copies of host memory, shared among threads: one core cannot keep up with a GPU's bus.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use crate::sync::{lock, threads};

/// What a thread copies at a time.
const PIECE: usize = 128 << 10;

/// The least work that is worth another thread, beyond the first four.
const SHARE: usize = 512 << 10;

const HUGE_PAGE: usize = 2 << 20;

/// An allocator serves a smaller `Vec` from pages that it has used before.
const FRESH_BYTES: usize = 16 << 20;

/// How long a helper looks for the next job. A transfer is many copies in a row, and waking a thread
/// for each takes as long as copying a few MiB.
const LINGER: Duration = Duration::from_micros(300);

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |cores| cores.get().min(12)));

/// The newest job, how many there have been, and how many threads are helping or about to.
static LATEST: Mutex<Weak<Job>> = Mutex::new(Weak::new());
static POSTED: AtomicUsize = AtomicUsize::new(0);
static HELPERS: AtomicUsize = AtomicUsize::new(0);

struct Job {
    from: *const u8,
    to: *mut u8,
    len: usize,
    /// Pieces end at the multiples of this among the addresses of `to`.
    piece: usize,
    claimed: AtomicUsize,
    done: AtomicUsize,
}

// SAFETY: the pointers are used only for a piece that a thread has claimed, and each piece is
// claimed once.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// Does the job, with helpers if that pays.
    ///
    /// # Safety
    ///
    /// As many bytes at `to` as `from` has can be written, and lie outside it.
    unsafe fn run(from: &[u8], to: *mut u8, piece: usize) {
        let len = from.len();
        if len < 2 * SHARE {
            // SAFETY: this is what the caller promises.
            return unsafe { to.copy_from_nonoverlapping(from.as_ptr(), len) };
        }
        let job = Arc::new(Self {
            from: from.as_ptr(),
            to,
            len,
            piece,
            claimed: AtomicUsize::new(0),
            done: AtomicUsize::new(0),
        });
        *lock(&LATEST) = Arc::downgrade(&job);
        POSTED.fetch_add(1, Ordering::Release);
        let threads = len.div_ceil(SHARE).max(4).min(len.div_ceil(piece));
        for _ in HELPERS.load(Ordering::Relaxed) + 1..THREADS.min(threads) {
            HELPERS.fetch_add(1, Ordering::Relaxed);
            // This thread does the pieces of a helper that is late or never starts.
            if threads::run(Box::new(help)).is_err() {
                HELPERS.fetch_sub(1, Ordering::Relaxed);
            }
        }
        job.work();
        while job.done.load(Ordering::Acquire) < len {
            std::thread::yield_now();
        }
    }

    /// Does pieces until none is left, and says whether there were any.
    fn work(&self) -> bool {
        let claim = || self.claimed.fetch_add(self.piece, Ordering::Relaxed);
        let (skew, mut has_worked) = (self.to.addr() % self.piece, false);
        for start in std::iter::repeat_with(claim).take_while(|&start| start < skew + self.len) {
            let at = start.saturating_sub(skew);
            let len = self.len.min(start + self.piece - skew) - at;
            // SAFETY: the piece lies inside what `run` was promised, and is this thread's alone. `run`
            // returns only once `done` has counted it.
            unsafe {
                self.to
                    .add(at)
                    .copy_from_nonoverlapping(self.from.add(at), len)
            };
            self.done.fetch_add(len, Ordering::Release);
            has_worked = true;
        }
        has_worked
    }
}

fn help() {
    let (mut seen, mut last_work) = (0, Instant::now());
    while last_work.elapsed() < LINGER {
        let posted = POSTED.load(Ordering::Acquire);
        if std::mem::replace(&mut seen, posted) == posted {
            // The system may have put this thread on the core of the one that it helps.
            std::thread::yield_now();
            continue;
        }
        let job = lock(&LATEST).upgrade();
        if job.is_some_and(|job| job.work()) {
            last_work = Instant::now();
        }
    }
    HELPERS.fetch_sub(1, Ordering::Relaxed);
}

/// `to.copy_from_slice(from)`, on several threads if that pays.
pub(crate) fn copy(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: `to` is as long, and is borrowed mutably.
    unsafe { Job::run(from, to.as_mut_ptr(), PIECE) }
}

/// A new `Vec` that is filled with bytes from its start.
///
/// The system finds and clears each of its pages at the first touch, which takes longer than the copy.
/// So a large one asks for huge pages, and each thread fills whole ones.
pub(crate) struct Filling<T> {
    values: Vec<T>,
    len: usize,
    filled_bytes: usize,
}

// SAFETY: a `Pod` is nothing but its bytes, which safe code could send as `u8`s and cast back.
unsafe impl<T: Pod> Send for Filling<T> {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl<T: Pod> Sync for Filling<T> {}

impl<T: Pod> Filling<T> {
    /// `None` if the host has no room for `len` elements.
    pub fn new(len: usize) -> Option<Self> {
        let mut values = Vec::new();
        values.try_reserve_exact(len).ok()?;
        Some(Self {
            values,
            len,
            filled_bytes: 0,
        })
    }

    /// How many bytes to push first, of at most `most`, so that later pushes of that many fill whole pages.
    pub fn first_push(&self, most: usize) -> usize {
        match most.is_multiple_of(HUGE_PAGE) {
            true => most - self.values.as_ptr().addr() % HUGE_PAGE,
            false => most,
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (start, all) = (
            self.values.as_mut_ptr().cast::<u8>(),
            self.len * size_of::<T>(),
        );
        assert!(bytes.len() <= all - self.filled_bytes);
        let is_fresh = all >= FRESH_BYTES;
        // SAFETY: all of this is in the vector's spare capacity, which nothing else refers to.
        unsafe {
            if is_fresh && self.filled_bytes == 0 {
                let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
                ask_for_huge_pages(start.add(skipped), (all - skipped) / HUGE_PAGE * HUGE_PAGE);
            }
            let piece = if is_fresh { HUGE_PAGE } else { PIECE };
            Job::run(bytes, start.add(self.filled_bytes), piece);
        }
        self.filled_bytes += bytes.len();
    }

    /// The whole elements that have been pushed.
    pub fn into_vec(mut self) -> Vec<T> {
        // SAFETY: their bytes have been written, and any bytes make a `Pod`.
        unsafe { self.values.set_len(self.filled_bytes / size_of::<T>()) };
        self.values
    }
}

/// # Safety
///
/// The caller owns these whole pages.
unsafe fn ask_for_huge_pages(start: *mut u8, len: usize) {
    #[cfg(all(target_os = "linux", not(miri)))]
    {
        const MADV_HUGEPAGE: i32 = 14;
        unsafe extern "C" {
            fn madvise(start: *mut std::ffi::c_void, len: usize, advice: i32) -> i32;
        }
        // SAFETY: this advice changes no contents, and a system that lacks it only says so.
        unsafe { madvise(start.cast(), len, MADV_HUGEPAGE) };
    }
    let _ = (start, len);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(len: usize) -> Vec<u8> {
        let mut bytes = Vec::from_iter(0..251).repeat(len.div_ceil(251));
        bytes.truncate(len);
        bytes
    }

    #[test]
    fn every_byte_arrives_whatever_the_length() {
        for len in [0, 1, 2 * SHARE - 1, 2 * SHARE, 5 * SHARE + 3] {
            let (from, mut to) = (pattern(len), vec![255; len]);
            copy(&from, &mut to);
            assert!(from == to, "{len}");
        }
    }

    #[test]
    fn a_vector_gets_its_bytes_in_pushes_of_any_length() {
        let from = pattern(10 * HUGE_PAGE + 12);
        let mut values = Filling::<u32>::new(from.len() / 4).unwrap();
        let first = values.first_push(2 * HUGE_PAGE);
        for part in [0..first, first..first + 5, first + 5..from.len()] {
            values.push(&from[part]);
        }
        assert!(bytemuck::cast_slice::<_, u8>(&values.into_vec()) == from);
    }
}
