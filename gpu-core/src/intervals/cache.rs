//! The live versions of a store: who holds them, and which goes to make room.
//!
//! All this runs under the store's lock, where no product may be dropped, since that runs the
//! user's code and the scheduler's. So whatever leaves the cache is handed to the caller.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;
use std::thread::{self, ThreadId};

use super::{Interval, IntervalKey};
use crate::id::Table;
use crate::sync::lock;
use crate::{Mirrored, MirroredProduct};

/// How an [`IntervalStore`](super::IntervalStore) is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IntervalStats {
    /// The versions that count towards the limit, those being produced included.
    pub live: usize,
    /// Those of them that cannot be freed, because someone holds or is producing them.
    pub held: usize,
    /// How often the store's function has made a version. More than the intervals that were used
    /// means that the limit is too low for the order of the keys.
    pub produced: u64,
}

/// One version, from before it is produced.
pub(super) struct Slot<K, P: MirroredProduct> {
    pub interval: Interval<K>,
    pub product: OnceLock<Mirrored<P>>,
    /// The version whose place this took. It is freed before this one is produced.
    pub displaced: Mutex<Option<Arc<Self>>>,
    /// For each device, whether the next version has been prefetched.
    pub looked_ahead: Table<AtomicBool>,
}

struct Entry<K, P: MirroredProduct> {
    interval: Interval<K>,
    /// Finds a version that only a dependent product keeps, so that it is not produced twice.
    slot: Weak<Slot<K, P>>,
    place: Option<Place<K, P>>,
}

/// What counts towards the limit.
struct Place<K, P: MirroredProduct> {
    slot: Arc<Slot<K, P>>,
    holders: usize,
    used: u64,
    taken_at: &'static Location<'static>,
}

/// Why a version is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// The program asks for it, and may displace any version that is not held.
    Now,
    /// A prefetch, which also spares the version that the program asked for last.
    Soon,
    /// The store's own prefetch, which a straggler must not cause for a version that has had its day.
    Next,
    /// Another store's function, which goes without a place if a prefetch would get none. If it
    /// waited, threads that hold this store's versions and wait for that one's would deadlock.
    Dependency,
}

/// A version, and whether the taker now holds its place.
pub(super) type Taken<K, P> = (Arc<Slot<K, P>>, bool);

pub(super) struct VersionCache<K, P: MirroredProduct> {
    /// By their starts.
    entries: BTreeMap<K, Entry<K, P>>,
    limit: usize,
    clock: u64,
    /// The start of the version that the program asked for last.
    latest: Option<K>,
    /// Threads that wait for room.
    pub waiters: Vec<(ThreadId, Waker)>,
    pub stats: IntervalStats,
}

impl<K: IntervalKey, P: MirroredProduct> VersionCache<K, P> {
    pub fn new(limit: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            limit,
            clock: 0,
            latest: None,
            waiters: Vec::new(),
            stats: IntervalStats::default(),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    fn entry_at(&self, key: &K) -> Option<&Entry<K, P>> {
        let (_, entry) = self.entries.range(..=key).next_back()?;
        (entry.interval.ends_after(key) && entry.slot.strong_count() > 0).then_some(entry)
    }

    pub fn interval_at(&self, key: &K) -> Option<Interval<K>> {
        self.entry_at(key).map(|entry| entry.interval.clone())
    }

    /// Holds the version for `key` if it has a place and is produced.
    pub fn take_ready(
        &mut self,
        key: &K,
        at: &'static Location<'static>,
    ) -> Option<Arc<Slot<K, P>>> {
        let slot = &self.entry_at(key)?.place.as_ref()?.slot;
        let start = slot.product.get().map(|_| slot.interval.start().clone())?;
        self.hold(&start, Urgency::Now, at)
    }

    /// Holds the version of `interval`, which is added if it is new. `None` if there is no room.
    ///
    /// # Errors
    ///
    /// The other interval that it overlaps.
    pub fn take(
        &mut self,
        interval: &Interval<K>,
        urgency: Urgency,
        at: &'static Location<'static>,
    ) -> Result<Option<Taken<K, P>>, Interval<K>> {
        let start = interval.start();
        if self
            .entries
            .get(start)
            .is_some_and(|it| it.interval == *interval)
            && let Some(slot) = self.hold(start, urgency, at)
        {
            return Ok(Some((slot, true)));
        }
        if urgency == Urgency::Next && self.latest.as_ref().is_some_and(|latest| latest > start) {
            return Ok(None);
        }
        self.entries
            .retain(|_, entry| entry.slot.strong_count() > 0);
        let before = self.entries.range(..start).next_back();
        for (_, other) in before.into_iter().chain(self.entries.range(start..).next()) {
            if other.interval != *interval && other.interval.overlaps(interval) {
                return Err(other.interval.clone());
            }
        }

        let displaced = (self.stats.live == self.limit)
            .then(|| self.displace(urgency))
            .flatten();
        let has_room = self.stats.live < self.limit;
        if !has_room && urgency != Urgency::Dependency {
            return Ok(None);
        }
        let known = self
            .entries
            .get(start)
            .and_then(|entry| entry.slot.upgrade());
        let slot = known.unwrap_or_else(|| {
            Arc::new(Slot {
                interval: interval.clone(),
                product: OnceLock::new(),
                displaced: Mutex::new(None),
                looked_ahead: Table::default(),
            })
        });
        if let Some(displaced) = displaced {
            // Whoever last gave this slot a place emptied the field before letting go of it.
            *lock(&slot.displaced) = Some(displaced);
        }
        let entry = Entry {
            interval: interval.clone(),
            slot: Arc::downgrade(&slot),
            place: has_room.then(|| Place {
                slot: slot.clone(),
                holders: 0,
                used: 0,
                taken_at: at,
            }),
        };
        self.entries.insert(start.clone(), entry);
        self.stats.live += usize::from(has_room);
        self.hold(start, urgency, at);
        Ok(Some((slot, has_room)))
    }

    fn hold(
        &mut self,
        start: &K,
        urgency: Urgency,
        at: &'static Location<'static>,
    ) -> Option<Arc<Slot<K, P>>> {
        let place = self.entries.get_mut(start)?.place.as_mut()?;
        self.stats.held += usize::from(place.holders == 0);
        place.holders += 1;
        if matches!(urgency, Urgency::Now | Urgency::Dependency) || place.used == 0 {
            self.clock += 1;
            (place.used, place.taken_at) = (self.clock, at);
        }
        if urgency == Urgency::Now {
            self.latest = Some(start.clone());
        }
        Some(place.slot.clone())
    }

    fn displace(&mut self, urgency: Urgency) -> Option<Arc<Slot<K, P>>> {
        let spared = self.latest.as_ref().filter(|_| urgency != Urgency::Now);
        let may_go = |it: &Place<K, P>| it.holders == 0 && Some(it.slot.interval.start()) != spared;
        let places = self.entries.values_mut().map(|entry| &mut entry.place);
        let candidates = places.filter(|place| place.as_ref().is_some_and(may_go));
        let place = candidates
            .min_by_key(|place| place.as_ref().map(|it| it.used))?
            .take()?;
        self.stats.live -= 1;
        // Taking it back on its way out would leave its successor no room.
        if Arc::strong_count(&place.slot) == 1 {
            self.entries.remove(place.slot.interval.start());
        }
        Some(place.slot)
    }

    /// Ends one hold. Gives the threads to wake, and the version if it was never produced.
    pub fn release(&mut self, start: &K) -> (Vec<Waker>, Option<Arc<Slot<K, P>>>) {
        let Some(entry) = self.entries.get_mut(start) else {
            return Default::default();
        };
        let Some(place) = &mut entry.place else {
            return Default::default();
        };
        place.holders -= 1;
        if place.holders > 0 {
            return Default::default();
        }
        self.stats.held -= 1;
        let failed = entry.place.take_if(|it| it.slot.product.get().is_none());
        self.stats.live -= usize::from(failed.is_some());
        let waiters = self.waiters.drain(..).map(|(_, waker)| waker);
        (waiters.collect(), failed.map(|place| place.slot))
    }

    /// Takes the versions that nobody holds out of the cache.
    pub fn trim(&mut self) -> Vec<Arc<Slot<K, P>>> {
        let entries = self.entries.values_mut();
        let idle = entries.filter_map(|entry| entry.place.take_if(|it| it.holders == 0));
        self.stats.live = self.stats.held;
        idle.map(|place| place.slot).collect()
    }

    /// Has this thread woken when a version's last hold ends, unless it stops waiting first.
    pub fn wake_on_release(&mut self, waker: &Waker) {
        self.stop_waiting();
        self.waiters.push((thread::current().id(), waker.clone()));
    }

    pub fn stop_waiting(&mut self) {
        let me = thread::current().id();
        self.waiters.retain(|(thread, _)| *thread != me);
    }

    /// A line for each version that is held.
    pub fn describe_holds(&self) -> String {
        let places = self.entries.values().filter_map(|it| it.place.as_ref());
        let line = |place: &Place<K, P>| {
            let (interval, holders, at) = (&place.slot.interval, place.holders, place.taken_at);
            format!("\n  {interval:?} has {holders} holder(s), and was last asked for at {at}")
        };
        places
            .filter(|it| it.holders > 0)
            .take(16)
            .map(line)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::Nothing;
    use super::*;

    fn take(cache: &mut VersionCache<u32, Nothing>, start: u32) -> Arc<Slot<u32, Nothing>> {
        let taken = cache.take(&(start..start + 1).into(), Urgency::Now, Location::caller());
        taken.unwrap().unwrap().0
    }

    #[test]
    fn a_version_on_its_way_out_is_not_taken_back() {
        let mut cache = VersionCache::new(2);
        for start in [0, 1] {
            let slot = take(&mut cache, start);
            slot.product.get_or_init(|| Mirrored::new(Nothing));
            cache.release(&start);
        }
        // Its thread has yet to free version 0, and counts on that to make room.
        let successor = take(&mut cache, 2);
        let again = take(&mut cache, 0);
        let leaving = lock(&successor.displaced).take().unwrap();
        assert_eq!(Arc::strong_count(&leaving), 1);
        assert!(again.product.get().is_none());
    }
}
