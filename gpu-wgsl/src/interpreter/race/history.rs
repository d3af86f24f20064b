//! The accesses that a later one could conflict with.

use std::collections::HashMap;

use super::clock::{Present, Stamp};

/// The most stores of one value to one scalar that are remembered. The oldest go first.
const MOST_REPEATS: usize = 1 << 16;

/// For each scalar of some memory, its last store and two loads that nothing has superseded.
///
/// Two are enough: a later store by one invocation is unordered with at least one of them.
pub(in crate::interpreter) struct History {
    /// Plain integers, so that the allocator gives untouched pages for nothing.
    cells: Vec<[u64; 3]>,
    shift: u32,
    /// By offset, the stores that repeated the value of the last one, and were not ordered with it.
    repeats: HashMap<usize, Vec<Stamp>>,
}

/// What a store is not ordered with.
pub(super) enum Conflict {
    Load,
    Store(Stamp),
}

impl History {
    /// No two scalars start within the same `granule` bytes. `None` if the host has no room.
    pub fn new(bytes: usize, granule: usize) -> Option<Self> {
        Some(Self {
            cells: bytemuck::try_zeroed_vec(bytes.div_ceil(granule)).ok()?,
            shift: granule.ilog2(),
            repeats: HashMap::new(),
        })
    }

    /// Notes a load, and gives the store that it races with, if any.
    #[inline(always)]
    pub(super) fn load(
        &mut self,
        offset: usize,
        lane: usize,
        present: &Present<'_>,
    ) -> Option<Stamp> {
        let store = Stamp(self.cells[offset >> self.shift][0]);
        self.note_load(offset, lane, present);
        let is_ordered =
            present.follows(store, lane) || self.follows_a_repeat(offset, lane, present);
        if is_ordered { None } else { Some(store) }
    }

    #[cold]
    fn follows_a_repeat(&self, offset: usize, lane: usize, present: &Present<'_>) -> bool {
        let repeats = self.repeats.get(&offset).into_iter().flatten().rev();
        repeats
            .take_while(|&&repeat| !present.is_younger_than(repeat))
            .any(|&repeat| present.follows(repeat, lane))
    }

    #[inline(always)]
    pub(super) fn note_load(&mut self, offset: usize, lane: usize, present: &Present<'_>) {
        let [_, first, second] = &mut self.cells[offset >> self.shift];
        // The best witnesses are in two workgroups, and else in two subgroups: no barrier, or no
        // subgroup barrier, covers both.
        if present.follows(Stamp(*first), lane) {
            *first = present.stamp(lane).0;
        } else if !present.owns(Stamp(*first))
            || present.follows(Stamp(*second), lane)
            || present.owns(Stamp(*second)) && !present.same_subgroup(Stamp(*first), lane)
        {
            *second = present.stamp(lane).0;
        }
    }

    /// Notes a store, unless it conflicts with another store.
    #[inline(always)]
    pub(super) fn store(
        &mut self,
        offset: usize,
        lane: usize,
        present: &Present<'_>,
    ) -> Option<Conflict> {
        let [last, first, second] = self.cells[offset >> self.shift];
        if !present.follows(Stamp(last), lane) {
            return Some(Conflict::Store(Stamp(last)));
        }
        if last != 0
            && !self.repeats.is_empty()
            && let Some(repeat) = self.supersede_repeats(offset, lane, present)
        {
            return Some(Conflict::Store(repeat));
        }
        self.cells[offset >> self.shift] = [present.stamp(lane).0, 0, 0];
        match present.follows(Stamp(first), lane) && present.follows(Stamp(second), lane) {
            true => None,
            false => Some(Conflict::Load),
        }
    }

    /// Forgets the repeats at `offset`, or gives one that is not ordered before the present.
    #[cold]
    fn supersede_repeats(
        &mut self,
        offset: usize,
        lane: usize,
        present: &Present<'_>,
    ) -> Option<Stamp> {
        let mut repeats = self.repeats.get(&offset)?.iter().copied();
        let unordered = repeats.find(|&repeat| !present.follows(repeat, lane));
        if unordered.is_none() {
            self.repeats.remove(&offset);
        }
        unordered
    }

    /// Notes a store that conflicted with another, but of the same value.
    pub(super) fn repeat(&mut self, offset: usize, stamp: Stamp) {
        let repeats = self.repeats.entry(offset).or_default();
        if repeats.len() == MOST_REPEATS {
            repeats.drain(..MOST_REPEATS / 2);
        }
        repeats.push(stamp);
    }

    /// For when every access so far is ordered before all that follow.
    pub(super) fn forget_repeats(&mut self) {
        self.repeats.clear();
    }
}

#[test]
fn a_history_that_the_host_has_no_room_for_is_refused() {
    assert!(History::new(isize::MAX as usize / 8, 4).is_none());
}
