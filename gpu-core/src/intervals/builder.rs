//! How a store is described.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::boundaries::{Boundaries, Source};
use super::cache::VersionCache;
use super::{Demand, Interval, IntervalKey, IntervalStore, Store};
use crate::backend::Scheduler;
use crate::error::error;
use crate::{Device, MirroredProduct, Result};

/// Describes an [`IntervalStore`].
///
/// [`intervals`](Self::intervals), [`changes_at`](Self::changes_at), [`finder`](Self::finder) and
/// [`depends_on`](Self::depends_on) each add a cause of change, and a store needs at least one. A
/// version is valid for as long as none of them changes.
#[must_use = "call `build` to get the store"]
pub struct IntervalStoreBuilder<K> {
    name: Arc<str>,
    scheduler: Arc<dyn Scheduler>,
    sources: Vec<Source<K>>,
    limit: usize,
    timeout: Duration,
    prefetch_next: bool,
}

impl Device {
    /// Starts to describe an [`IntervalStore`]. `name` is any text, and shows in its errors.
    ///
    /// The store serves every device. From this one it takes only the backend's way to wait and to
    /// start threads, so that the simulator sees them.
    pub fn interval_store<K: IntervalKey>(&self, name: &str) -> IntervalStoreBuilder<K> {
        IntervalStoreBuilder::new(name, self.platform().scheduler.clone())
    }
}

impl<K: IntervalKey> IntervalStoreBuilder<K> {
    pub(super) fn new(name: &str, scheduler: Arc<dyn Scheduler>) -> Self {
        Self {
            name: name.into(),
            scheduler,
            sources: Vec::new(),
            limit: 4,
            timeout: Duration::from_secs(60),
            prefetch_next: false,
        }
    }

    /// The product has one version for each of `intervals`. They may come in any order, and may
    /// leave gaps.
    pub fn intervals(self, intervals: impl IntoIterator<Item: Into<Interval<K>>>) -> Self {
        self.with(Source::List(
            intervals.into_iter().map(Into::into).collect(),
        ))
    }

    /// A version starts at each of `starts`, in any order, and lasts until the next. The last never
    /// ends.
    pub fn changes_at(self, starts: impl IntoIterator<Item = K>) -> Self {
        let mut starts: Vec<K> = starts.into_iter().collect();
        starts.sort();
        let ends = starts.iter().skip(1).cloned().map(Some).chain([None]);
        let intervals = starts.iter().cloned().zip(ends);
        self.intervals(intervals.map(|(start, end)| Interval::new(start, end)))
    }

    /// `find` gives the interval that contains a key, or `None` if there is none yet. This is for
    /// intervals that are computed, looked up, or added while the program runs.
    ///
    /// It is asked when a version is needed that is not live, possibly by several threads at once.
    /// An answer must never change, so give an interval with no end only if nothing will follow it.
    pub fn finder(
        self,
        find: impl Fn(&K) -> Result<Option<Interval<K>>> + Send + Sync + 'static,
    ) -> Self {
        self.with(Source::Finder(Box::new(find)))
    }

    /// The product changes whenever `other`'s does, and has no version where that has none. Its
    /// function gets `other`'s version from [`Demand::dependency`].
    pub fn depends_on<Q: MirroredProduct>(self, other: &IntervalStore<K, Q>) -> Self {
        self.with(Source::Dependency(other.0.boundaries.clone()))
    }

    /// How many versions may be live at once. The default is 4.
    ///
    /// To make room, the store frees the version that nobody holds and that was asked for least
    /// recently. If all are held, [`at`](IntervalStore::at) waits.
    pub fn limit(self, versions: usize) -> Self {
        Self {
            limit: versions,
            ..self
        }
    }

    /// How long [`at`](IntervalStore::at) waits for room before it gives `Timeout`. The default is a
    /// minute, and zero never waits.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether a version's first use on a device [prefetches](IntervalStore::prefetch) the next for
    /// that device. The default is not to. The next version needs a place under the limit too.
    pub fn prefetch_next(self, prefetch: bool) -> Self {
        Self {
            prefetch_next: prefetch,
            ..self
        }
    }

    /// The store whose versions `produce` makes. Nothing is produced yet.
    ///
    /// `produce` runs under no lock, on the first thread that needs a version, and may run for
    /// several intervals at once.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if listed intervals overlap or are empty, if nothing gives the store its
    /// intervals, or if the limit is zero.
    pub fn build<P: MirroredProduct>(
        self,
        produce: impl Fn(&Demand<'_, K>) -> Result<P> + Send + Sync + 'static,
    ) -> Result<IntervalStore<K, P>> {
        if self.limit == 0 {
            return Err(error!(
                InvalidArgument,
                "{:?} has room for no version; give it a `limit` of at least 1", self.name
            ));
        }
        Ok(IntervalStore(Arc::new(Store {
            boundaries: Arc::new(Boundaries::new(self.name, self.sources)?),
            produce: Box::new(produce),
            cache: Mutex::new(VersionCache::new(self.limit)),
            prefetches: Arc::default(),
            scheduler: self.scheduler,
            timeout: self.timeout,
            prefetch_next: self.prefetch_next,
        })))
    }

    fn with(mut self, source: Source<K>) -> Self {
        self.sources.push(source);
        self
    }
}

impl<K> fmt::Debug for IntervalStoreBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IntervalStoreBuilder")
            .field("name", &self.name)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}
