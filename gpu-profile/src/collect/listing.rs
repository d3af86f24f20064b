//! The calls of one thread that are in the timeline.
//!
//! The timeline lends a thread places in blocks, and takes back the spare ones before it refuses a
//! record. So threads seldom meet, and its limit is still exact.

use std::sync::Mutex;

use super::clock::Ticks;
use super::lock;
use super::tree::RangeId;

/// The places in a thread's first block. Later ones double what it has.
const FIRST_BLOCK: usize = 1024;

/// A call that has ended.
#[derive(Clone, Copy)]
pub(super) struct Listed {
    pub range: RangeId,
    pub start: Ticks,
    pub end: Ticks,
    pub value: Option<i64>,
}

/// Other threads lock it only for a snapshot, or when the timeline fills, and with the ledger locked.
#[repr(align(128))]
pub(super) struct Listing {
    pub track: usize,
    places: Mutex<Places>,
}

#[derive(Default)]
struct Places {
    filled: Vec<Listed>,
    spare: usize,
}

impl Listing {
    pub fn new(track: usize) -> Self {
        Self {
            track,
            places: Mutex::default(),
        }
    }

    /// Says whether there was a place for `call`.
    #[inline]
    pub fn add(&self, call: Listed) -> bool {
        let mut places = lock(&self.places);
        let has_place = places.spare > 0;
        if has_place {
            places.spare -= 1;
            places.filled.push(call);
        }
        has_place
    }

    /// Takes from one to `most` more places, and says how many.
    pub fn borrow(&self, most: usize) -> usize {
        let mut places = lock(&self.places);
        let block = places.filled.len().max(FIRST_BLOCK).min(most).max(1);
        places.spare += block;
        block
    }

    /// Gives up the spare places, and says how many.
    pub fn give_back(&self) -> usize {
        std::mem::take(&mut lock(&self.places).spare)
    }

    pub fn calls(&self) -> Vec<Listed> {
        lock(&self.places).filled.clone()
    }
}
