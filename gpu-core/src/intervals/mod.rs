//! Mirrored products that change: one version for each interval of validity.

mod boundaries;
mod builder;
mod cache;
mod interval;
mod prefetch;
mod version;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

pub use builder::IntervalStoreBuilder;
pub use cache::IntervalStats;
pub use interval::Interval;
pub use version::{Demand, Version};

use crate::backend::{Blocked, Origin, Scheduler};
use crate::error::error;
use crate::mirrored::InitLock;
use crate::sync::lock;
use crate::{Device, Mirrored, MirroredProduct, Result};
use boundaries::{Boundaries, overlap};
use cache::{Slot, Taken, Urgency, VersionCache};
use prefetch::Prefetches;
use version::Holder;

/// What can be the key of an [`IntervalStore`]: a run number, a `(run, block)` pair, a time. Every
/// type with these bounds is one.
pub trait IntervalKey: Ord + Clone + fmt::Debug + Send + Sync + 'static {}

impl<K: Ord + Clone + fmt::Debug + Send + Sync + 'static> IntervalKey for K {}

/// A [`MirroredProduct`] that changes, with one version for each [`Interval`] of keys.
///
/// A version is produced on first demand, once however many threads ask, and is copied once to each
/// device that uses it. Several are live at a time, so keys may come out of order. Freeing one never
/// waits for a device. Start with [`Device::interval_store`]. Clones are the same store.
///
/// ```
/// use gpu_core::{Buffer, MirroredProduct, Result, Stream};
///
/// struct Gains(Vec<f32>);
///
/// impl MirroredProduct for Gains {
///     type OnDevice = Buffer<f32>;
///
///     fn to_device(&self, stream: &Stream) -> Result<Buffer<f32>> {
///         stream.upload(&self.0)
///     }
/// }
///
/// # let device = gpu_mock::Mock::builder().build().device(0)?;
/// let gains = device
///     .interval_store("gains")
///     .changes_at([100, 120, 150])
///     .build(|demand| Ok(Gains(vec![*demand.interval().start() as f32])))?;
///
/// let stream = device.stream("events")?;
/// for (run, expected) in [(119, 100.0), (120, 120.0), (101, 100.0)] {
///     let version = gains.at(&run)?;
///     assert_eq!(stream.download(version.get(&stream)?)?.wait()?, [expected]);
/// }
/// assert_eq!(gains.stats().produced, 2);
/// assert!(gains.at(&99).is_err());
/// # Ok::<(), gpu_core::Error>(())
/// ```
pub struct IntervalStore<K: IntervalKey, P: MirroredProduct>(Arc<Store<K, P>>);

type Producer<K, P> = Box<dyn Fn(&Demand<'_, K>) -> Result<P> + Send + Sync>;

struct Store<K, P: MirroredProduct> {
    boundaries: Arc<Boundaries<K>>,
    produce: Producer<K, P>,
    cache: Mutex<VersionCache<K, P>>,
    prefetches: Prefetches<K>,
    scheduler: Arc<dyn Scheduler>,
    timeout: Duration,
    prefetch_next: bool,
}

impl<K: IntervalKey, P: MirroredProduct> IntervalStore<K, P> {
    /// The version for `key`.
    ///
    /// If it is not live, this produces it or waits for the thread that does. If the store is at its
    /// limit and every version is held, it first waits for one to be dropped. It never waits for a
    /// device.
    ///
    /// # Errors
    ///
    /// - `InvalidArgument` if no interval contains `key`, or the finder's overlaps a live one.
    /// - `Timeout` if no room came free, with the versions that are held.
    /// - That of the finder or of the store's function, which the next call runs again. The same
    ///   goes for a panic.
    /// - `Deadlock` if a version needs itself.
    #[track_caller]
    pub fn at(&self, key: &K) -> Result<Version<K, P>> {
        match self.try_at(key) {
            Some(version) => Ok(version),
            None => self
                .0
                .obtain(&self.0.require(key)?, Urgency::Now, Origin::caller()),
        }
    }

    /// The version for `key` if it is live and produced. This never waits, so it suits an executor's
    /// thread.
    #[track_caller]
    pub fn try_at(&self, key: &K) -> Option<Version<K, P>> {
        self.0.scheduler.checkpoint();
        let slot = lock(&self.0.cache).take_ready(key, Origin::caller().location)?;
        let hold = self.0.hold_on(&slot);
        Some(Version::new(slot.product.get()?.clone(), slot, Some(hold)))
    }

    /// The interval that contains `key`, if there is one. Nothing is produced.
    ///
    /// # Errors
    ///
    /// That of the finder.
    pub fn interval_at(&self, key: &K) -> Result<Option<Interval<K>>> {
        let known = lock(&self.0.cache).interval_at(key);
        known.map_or_else(|| Ok(self.0.boundaries.find(key)?.ok()), |it| Ok(Some(it)))
    }

    /// Has a thread of the library produce the version for `key`, or the first listed one after it,
    /// and copy it to `device`. The call does not wait.
    ///
    /// It is a hint, and may be given as often as is convenient. It does nothing if that would free a
    /// version that is held or was asked for last, or if `device` has this prefetch under way or as
    /// many as the limit. A failure is dropped, and comes again from the call that needs the version.
    ///
    /// # Errors
    ///
    /// `Other` if no thread can be started.
    #[track_caller]
    pub fn prefetch(&self, key: &K, device: &Device) -> Result<()> {
        self.0
            .prefetch(key, device, Urgency::Soon, Origin::caller())
    }

    /// Frees the versions that nobody holds, and says how many there were.
    pub fn trim(&self) -> usize {
        let idle = lock(&self.0.cache).trim();
        idle.len()
    }

    /// The figures as they are now.
    pub fn stats(&self) -> IntervalStats {
        lock(&self.0.cache).stats
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.0.boundaries.name
    }
}

impl<K: IntervalKey, P: MirroredProduct> Store<K, P> {
    fn require(&self, key: &K) -> Result<Interval<K>> {
        let known = lock(&self.cache).interval_at(key);
        known.map_or_else(|| self.boundaries.require(key), Ok)
    }

    fn hold_on(self: &Arc<Self>, slot: &Slot<K, P>) -> Holder<K, P> {
        Holder {
            store: self.clone(),
            start: slot.interval.start().clone(),
        }
    }

    fn obtain(
        self: &Arc<Self>,
        interval: &Interval<K>,
        urgency: Urgency,
        origin: Origin,
    ) -> Result<Version<K, P>> {
        let (slot, has_place) = self.take(interval, urgency, origin)?;
        let hold = has_place.then(|| self.hold_on(&slot));
        let product = self.produce_once(&slot, origin)?;
        Ok(Version::new(product, slot, hold))
    }

    /// Finds the version a place. Only the program's own call waits for one.
    fn take(
        &self,
        interval: &Interval<K>,
        urgency: Urgency,
        origin: Origin,
    ) -> Result<Taken<K, P>> {
        let name = &self.boundaries.name;
        let mut outcome = Ok(None);
        let mut attempt = |waker: Option<&Waker>| {
            let mut cache = lock(&self.cache);
            outcome = cache.take(interval, urgency, origin.location);
            let settled = !matches!(outcome, Ok(None));
            if let Some(waker) = waker.filter(|_| !settled) {
                cache.wake_on_release(waker);
            }
            settled
        };
        let explain = || {
            let holds = lock(&self.cache).describe_holds();
            format!("room for version {interval:?} of {name:?}, which is at its limit{holds}")
        };
        if !attempt(None) && urgency == Urgency::Now && !self.timeout.is_zero() {
            let deadline = self.scheduler.now().checked_add(self.timeout);
            let blocked = Blocked::new(origin, &explain).until(deadline);
            let waited = (self.scheduler).block(&blocked, &mut |waker| attempt(Some(waker)));
            lock(&self.cache).stop_waiting();
            waited?;
        }
        let taken = outcome.map_err(|other| overlap(name, &other, interval))?;
        taken.ok_or_else(|| {
            error!(
                Timeout,
                "the call at {} waited {:?} for {}\n\
                 help: drop a `Version` once its work is queued, or raise the `limit`",
                origin.location,
                self.timeout,
                explain(),
            )
        })
    }

    fn produce_once(&self, slot: &Arc<Slot<K, P>>, origin: Origin) -> Result<Mirrored<P>> {
        let (store, interval) = (&*self.boundaries.name, &slot.interval);
        let what = || format!("version {interval:?} of {store:?}");
        let locked = InitLock::take(Arc::as_ptr(slot).addr(), &what, &*self.scheduler, origin);
        let displaced = lock(&slot.displaced).take();
        drop(displaced);
        let _locked = locked?;
        if let Some(product) = slot.product.get() {
            return Ok(product.clone());
        }
        let product = Mirrored::new((self.produce)(&Demand { store, interval })?);
        lock(&self.cache).stats.produced += 1;
        Ok(slot.product.get_or_init(|| product).clone())
    }
}

impl<K: IntervalKey, P: MirroredProduct> Clone for IntervalStore<K, P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: IntervalKey, P: MirroredProduct> fmt::Debug for IntervalStore<K, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IntervalStore({:?}, {:?})", self.name(), self.stats())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::SystemScheduler;
    use crate::{ErrorKind, Stream};

    pub(super) struct Nothing;

    impl MirroredProduct for Nothing {
        type OnDevice = ();

        fn to_device(&self, _: &Stream) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_wait_for_room_that_times_out_leaves_nothing_behind() -> Result<()> {
        let store = IntervalStoreBuilder::new("full", Arc::new(SystemScheduler))
            .changes_at([0, 1])
            .limit(1)
            .timeout(Duration::from_micros(1))
            .build(|_| Ok(Nothing))?;
        let _held = store.at(&0)?;
        assert_eq!(store.at(&1).unwrap_err().kind(), ErrorKind::Timeout);
        assert!(lock(&store.0.cache).waiters.is_empty());
        Ok(())
    }
}
