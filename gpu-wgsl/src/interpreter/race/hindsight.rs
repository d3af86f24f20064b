//! Stores that race with earlier loads.
//!
//! Such a load is a fault only if its value is used, and that value is long gone when the store
//! comes. So the store is noted here, and the launch runs again from the start, in exactly the same
//! order. This time the load is poisoned.

use std::collections::HashMap;

use super::clock::{Access, Present, Store};
use crate::interpreter::code::Space;

/// A scalar: its memory, the batch if that memory is a workgroup's, and its offset.
pub(super) type Location = (Space, u64, usize);

/// What the runs of one launch have learnt.
#[derive(Default)]
pub(in crate::interpreter) struct Hindsight {
    /// The stores to each location, with their places in the order of all of them.
    stores: HashMap<Location, Vec<(usize, Store)>>,
    /// How many the earlier runs met.
    known: usize,
    /// How many this run has met.
    met: usize,
}

impl Hindsight {
    pub(super) fn meet(&mut self, location: Location, store: Store) {
        if self.met >= self.known {
            let stores = self.stores.entry(location).or_default();
            stores.push((self.met, store));
        }
        self.met += 1;
    }

    /// Whether some known store is yet to come.
    pub(super) fn foresees(&self) -> bool {
        self.met < self.known
    }

    /// The coming store that a load races with. If it precedes the next one, it precedes them all.
    pub(super) fn race(
        &self,
        location: Location,
        lane: usize,
        present: &Present<'_>,
    ) -> Option<Access> {
        let stores = self.stores.get(&location)?;
        let (_, next) = stores.get(stores.partition_point(|&(place, _)| place < self.met))?;
        (!present.precedes(next, lane)).then_some(next.access)
    }

    /// Whether this run has met so many new stores that it should stop. A real race is then found
    /// early, and all the runs of a harmless one take a small multiple of the last.
    pub fn is_overdue(&self) -> bool {
        self.met > 4 * self.known + 1024
    }

    /// Ends a run, and says whether it must be repeated.
    pub fn has_learnt(&mut self) -> bool {
        let met = std::mem::take(&mut self.met);
        met > std::mem::replace(&mut self.known, met)
    }
}
