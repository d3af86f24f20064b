//! The calls of one thread that are in the timeline.
//!
//! The timeline lends a thread places in blocks, and takes back the spare ones before it refuses a
//! record. So threads seldom meet, and its limit is still exact. Most of what a call then costs is
//! the memory that it takes, so calls are packed into pages that never move.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicUsize};

use gpu_core::internal::lock;

use super::clock::Ticks;
use super::tree::RangeId;

const PAGE_WORDS: usize = 512;

/// A call that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Listed {
    pub range: RangeId,
    pub start: Ticks,
    pub end: Ticks,
    pub value: Option<i64>,
}

impl Listed {
    /// The call as words, and how many of them it needs.
    #[inline]
    fn pack(self) -> ([i64; 4], usize) {
        let has_value = self.value.is_some();
        let head = i64::from(self.range) << 1 | i64::from(has_value);
        let words = [head, self.start, self.end, self.value.unwrap_or(0)];
        (words, 3 + usize::from(has_value))
    }

    fn unpack(words: &mut impl Iterator<Item = i64>) -> Option<Self> {
        let head = words.next()?;
        Some(Self {
            range: (head >> 1) as RangeId,
            start: words.next()?,
            end: words.next()?,
            value: (head & 1 == 1).then(|| words.next()).flatten(),
        })
    }
}

/// Packed calls.
#[derive(Clone, Default)]
pub(super) struct Pages(Vec<Box<[i64]>>);

impl Pages {
    pub fn calls(&self) -> impl Iterator<Item = Listed> {
        let mut words = self.0.iter().flatten().copied();
        std::iter::from_fn(move || Listed::unpack(&mut words))
    }
}

/// One thread adds to it, and any may read it or take back its spare places.
#[repr(align(128))]
pub(super) struct Listing {
    spare: AtomicUsize,
    /// The page that is being filled, and how many of its words are.
    page: [AtomicI64; PAGE_WORDS],
    filled: AtomicUsize,
    /// It is locked while `page` is read or started afresh.
    full: Mutex<Pages>,
}

impl Listing {
    pub fn new() -> Self {
        Self {
            spare: AtomicUsize::new(0),
            page: [const { AtomicI64::new(0) }; PAGE_WORDS],
            filled: AtomicUsize::new(0),
            full: Mutex::default(),
        }
    }

    /// Says whether there was a place for `call`.
    #[inline]
    pub fn add(&self, call: Listed) -> bool {
        if (self
            .spare
            .fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)))
        .is_err()
        {
            return false;
        }
        let ((words, count), mut at) = (call.pack(), self.filled.load(Relaxed));
        if at > PAGE_WORDS - words.len() {
            self.turn_page();
            at = 0;
        }
        for (place, word) in self.page[at..][..words.len()].iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.filled.store(at + count, Release);
        true
    }

    fn copy_page(&self) -> Box<[i64]> {
        let filled = &self.page[..self.filled.load(Acquire)];
        filled.iter().map(|word| word.load(Relaxed)).collect()
    }

    #[cold]
    fn turn_page(&self) {
        let mut full = lock(&self.full);
        full.0.push(self.copy_page());
        self.filled.store(0, Relaxed);
    }

    pub fn borrow(&self, places: usize) {
        self.spare.fetch_add(places, Relaxed);
    }

    /// Gives up the spare places, and says how many.
    pub fn give_back(&self) -> usize {
        self.spare.swap(0, Relaxed)
    }

    /// A copy of the calls so far.
    pub fn read(&self) -> Pages {
        let full = lock(&self.full);
        let mut pages = full.clone();
        pages.0.push(self.copy_page());
        pages
    }

    /// Gives up the calls, for good.
    pub fn take(&self) -> Pages {
        let mut full = lock(&self.full);
        full.0.push(self.copy_page());
        std::mem::take(&mut *full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_sees_the_calls_so_far_whole_and_in_order() {
        const CALLS: i64 = 20_000;
        let call = |at: i64| Listed {
            range: at as RangeId,
            start: at,
            end: i64::MAX - at,
            value: (at % 3 == 0).then_some(-at),
        };
        let count = |pages: Pages| {
            let calls = pages.calls().zip(0..);
            (calls.inspect(|&(listed, at)| assert_eq!(listed, call(at)))).count()
        };
        let listing = Listing::new();
        listing.borrow(CALLS as usize);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..CALLS).for_each(|at| assert!(listing.add(call(at)))));
            while !writer.is_finished() {
                count(listing.read());
            }
        });
        assert!(!listing.add(call(CALLS)));
        assert_eq!(count(listing.take()), CALLS as usize);
    }
}
