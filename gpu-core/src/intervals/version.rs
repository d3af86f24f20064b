//! A hold on one version, and what a store's function is told.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;

use super::cache::Urgency;
use super::{Interval, IntervalKey, IntervalStore, Slot, Store};
use crate::backend::Origin;
use crate::error::error;
use crate::sync::lock;
use crate::{Mirrored, MirroredProduct, Result, Stream};

/// One version of a product, which its [`IntervalStore`] cannot free while this or a clone lives.
///
/// Drop it as soon as the work that uses it is queued: that work keeps the memory that it needs.
pub struct Version<K: IntervalKey, P: MirroredProduct> {
    // Fields drop in order, so the store can free the product as soon as the hold ends.
    product: Mirrored<P>,
    slot: Arc<Slot<K, P>>,
    /// `None` in a dependent product, which must not keep this store from moving on.
    hold: Option<Arc<Holder<K, P>>>,
}

/// Keeps a version's place on the cache. A `Version` and its clones share one.
pub(super) struct Holder<K: IntervalKey, P: MirroredProduct> {
    pub store: Arc<Store<K, P>>,
    pub start: K,
}

impl<K: IntervalKey, P: MirroredProduct> Drop for Holder<K, P> {
    fn drop(&mut self) {
        let (waiters, _failed) = lock(&self.store.cache).release(&self.start);
        waiters.into_iter().for_each(Waker::wake);
    }
}

impl<K: IntervalKey, P: MirroredProduct> Version<K, P> {
    pub(super) fn new(
        product: Mirrored<P>,
        slot: Arc<Slot<K, P>>,
        hold: Option<Holder<K, P>>,
    ) -> Self {
        Self {
            product,
            slot,
            hold: hold.map(Arc::new),
        }
    }

    /// The keys for which it is valid. Compare it to notice a change, or use it as the key of what
    /// you derive from the version, such as a graph.
    pub fn interval(&self) -> &Interval<K> {
        &self.slot.interval
    }

    /// The product itself.
    pub fn host(&self) -> &P {
        self.product.host()
    }

    /// The copy on `stream`'s device, as from [`Mirrored::get`].
    ///
    /// # Errors
    ///
    /// Those of `Mirrored::get`.
    #[track_caller]
    pub fn get(&self, stream: &Stream) -> Result<&P::OnDevice> {
        let copy = self.product.get(stream)?;
        if let Some(Holder { store, .. }) = self.hold.as_deref()
            && store.prefetch_next
            && let Some(next) = self.interval().end()
        {
            let done = self.slot.looked_ahead.get(stream.device().opened().id.0);
            if !done.load(Ordering::Relaxed) && !done.swap(true, Ordering::Relaxed) {
                // With no thread to spare, the next version is produced when it is needed.
                let _ = store.prefetch(next, stream.device(), Urgency::Next, Origin::caller());
            }
        }
        Ok(copy)
    }

    /// The product, with no look ahead.
    pub(super) fn mirrored(&self) -> &Mirrored<P> {
        &self.product
    }
}

impl<K: IntervalKey, P: MirroredProduct> Clone for Version<K, P> {
    fn clone(&self) -> Self {
        Self {
            product: self.product.clone(),
            slot: self.slot.clone(),
            hold: self.hold.clone(),
        }
    }
}

impl<K: IntervalKey, P: MirroredProduct> fmt::Debug for Version<K, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Version({:?} of {:?})", self.interval(), self.product)
    }
}

/// The version that a store's function is to produce.
#[derive(Debug)]
pub struct Demand<'a, K> {
    pub(super) store: &'a str,
    pub(super) interval: &'a Interval<K>,
}

impl<K: IntervalKey> Demand<'_, K> {
    /// The keys for which the product must be valid.
    pub fn interval(&self) -> &Interval<K> {
        self.interval
    }

    /// The version of `other` that is valid for all those keys.
    ///
    /// The product may keep it, to use it in `to_device`. Unlike a version from
    /// [`at`](IntervalStore::at), it neither waits for room in `other` nor holds a place there: it
    /// lives for as long as the product, and `other` hands out the same one meanwhile.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `other` changes within the interval, which
    /// [`depends_on`](crate::IntervalStoreBuilder::depends_on) rules out. Else those of `at`.
    #[track_caller]
    pub fn dependency<Q: MirroredProduct>(
        &self,
        other: &IntervalStore<K, Q>,
    ) -> Result<Version<K, Q>> {
        let (ours, theirs) = (self.interval, other.0.require(self.interval.start())?);
        if let Some(change) = theirs.end().filter(|end| ours.contains(end)) {
            return Err(error!(
                InvalidArgument,
                "{:?} is to be valid for {ours:?}, but uses {:?}, which changes at {change:?}\n\
                 help: declare that with `depends_on`",
                self.store,
                other.name(),
            ));
        }
        let mut version = other
            .0
            .obtain(&theirs, Urgency::Dependency, Origin::caller())?;
        version.hold = None;
        Ok(version)
    }
}
