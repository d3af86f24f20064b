//! A table that grows with no lock, and dense numbers to index it with.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};

use crate::sync::lock;

const FIRST: usize = 8;

/// An endless array of `T::default()`, whose entries never move.
pub(crate) struct Table<T> {
    /// Most programs need no more, and reach these with no pointer in between.
    first: [T; FIRST],
    /// Each is as long as all before it.
    later: [OnceLock<Box<[T]>>; 24],
}

impl<T: Default> Table<T> {
    /// Takes no lock, but for the first use of each doubling.
    #[inline(always)]
    pub fn get(&self, index: usize) -> &T {
        self.first
            .get(index)
            .unwrap_or_else(|| self.get_later(index))
    }

    fn get_later(&self, index: usize) -> &T {
        let len = 1 << index.ilog2();
        let bucket = &self.later[(index.ilog2() - FIRST.ilog2()) as usize];
        &bucket.get_or_init(|| (0..len).map(|_| T::default()).collect())[index - len]
    }
}

impl<T: Default> Default for Table<T> {
    fn default() -> Self {
        Self {
            first: Default::default(),
            later: Default::default(),
        }
    }
}

/// The smallest number that no other live one has.
#[derive(Debug)]
pub(crate) struct DenseId(pub usize);

/// How many numbers have been handed out, and which of them have come back.
static IDS: Mutex<(usize, BTreeSet<usize>)> = Mutex::new((0, BTreeSet::new()));

impl DenseId {
    pub fn new() -> Self {
        let (count, free) = &mut *lock(&IDS);
        Self(
            free.pop_first()
                .unwrap_or_else(|| std::mem::replace(count, *count + 1)),
        )
    }
}

impl Drop for DenseId {
    fn drop(&mut self) {
        lock(&IDS).1.insert(self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn each_index_has_an_entry_of_its_own() {
        let table = Table::<Cell<usize>>::default();
        (0..1000).for_each(|index| table.get(index).set(index + 1));
        assert!((0..1000).all(|index| table.get(index).get() == index + 1));
    }
}
