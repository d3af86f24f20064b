//! Versions that a thread of the library makes ahead of demand.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use super::cache::Urgency;
use super::{IntervalKey, Store};
use crate::backend::Origin;
use crate::sync::lock;
use crate::{Device, MirroredProduct, Result};

/// The prefetches that are under way, each on a thread.
pub(super) type Prefetches<K> = Arc<Mutex<Vec<(K, Device)>>>;

/// A place among the [`Prefetches`], until it is dropped.
struct UnderWay<K: IntervalKey> {
    all: Prefetches<K>,
    key: K,
    device: Device,
}

impl<K: IntervalKey> Drop for UnderWay<K> {
    fn drop(&mut self) {
        lock(&self.all).retain(|(key, device)| (key, device) != (&self.key, &self.device));
    }
}

impl<K: IntervalKey, P: MirroredProduct> Store<K, P> {
    pub(super) fn prefetch(
        self: &Arc<Self>,
        key: &K,
        device: &Device,
        urgency: Urgency,
        origin: Origin,
    ) -> Result<()> {
        let Some(under_way) = self.admit_prefetch(key, device) else {
            return Ok(());
        };
        let store = Arc::downgrade(self);
        let fetch = move || -> Option<()> {
            let (store, UnderWay { key, device, .. }) = (store.upgrade()?, &under_way);
            let known = lock(&store.cache).interval_at(key);
            let interval = known.or_else(|| store.boundaries.first_from(key).ok()?)?;
            let version = store.obtain(&interval, urgency, origin).ok()?;
            version.mirrored().transfer_to(device, origin).ok()
        };
        let job = move || drop(catch_unwind(AssertUnwindSafe(fetch)));
        self.scheduler.spawn("a prefetch", Box::new(job))
    }

    /// A program may give the hint with every event. So a device has at most one prefetch of a
    /// version at a time, and no more in all than there can be versions.
    fn admit_prefetch(&self, key: &K, device: &Device) -> Option<UnderWay<K>> {
        let cache = lock(&self.cache);
        let (known, limit) = (cache.interval_at(key), cache.limit());
        drop(cache);
        let is_same = |other: &K| other == key || known.iter().any(|it| it.contains(other));
        let mut all = lock(&self.prefetches);
        let mut others = all.iter().filter(|(_, other)| other == device);
        if others.clone().count() >= limit || others.any(|(other, _)| is_same(other)) {
            return None;
        }
        all.push((key.clone(), device.clone()));
        Some(UnderWay {
            all: self.prefetches.clone(),
            key: key.clone(),
            device: device.clone(),
        })
    }
}
