//! Where a product changes: which interval a key lies in, with nothing built.

use std::sync::Arc;

use super::{Interval, IntervalKey};
use crate::error::error;
use crate::{Error, Result};

pub(super) type Finder<K> = Box<dyn Fn(&K) -> Result<Option<Interval<K>>> + Send + Sync>;

/// One cause of change.
pub(super) enum Source<K> {
    /// In order, with no overlap, once [`Boundaries::new`] has accepted it.
    List(Vec<Interval<K>>),
    Finder(Finder<K>),
    Dependency(Arc<Boundaries<K>>),
}

/// A store's intervals, which are the intersections of those of all its sources.
pub(super) struct Boundaries<K> {
    pub name: Arc<str>,
    sources: Vec<Source<K>>,
}

/// Keys for which a source has no interval, with its neighbours where they are known.
pub(super) struct Gap<K> {
    store: Arc<str>,
    before: Option<Interval<K>>,
    after: Option<Interval<K>>,
}

impl<K: IntervalKey> Boundaries<K> {
    pub fn new(name: Arc<str>, mut sources: Vec<Source<K>>) -> Result<Self> {
        if sources.is_empty() {
            return Err(error!(
                InvalidArgument,
                "{name:?} has no intervals\n\
                 help: give it `intervals`, `changes_at`, a `finder` or a store that it `depends_on`"
            ));
        }
        for source in &mut sources {
            let Source::List(list) = source else { continue };
            if let Some(empty) = list.iter().find(|it| !it.contains(it.start())) {
                return Err(error!(
                    InvalidArgument,
                    "the interval {empty:?} of {name:?} is empty\n\
                     help: an interval's end is the first key after it; list each start once"
                ));
            }
            list.sort_by(|a, b| a.start().cmp(b.start()));
            if let Some([a, b]) = list.windows(2).find(|pair| pair[0].overlaps(&pair[1])) {
                return Err(overlap(&name, a, b));
            }
        }
        Ok(Self { name, sources })
    }

    pub fn find(&self, key: &K) -> Result<Result<Interval<K>, Gap<K>>> {
        let mut common = None;
        for source in &self.sources {
            match self.ask(source, key)? {
                Ok(found) => {
                    let so_far = common.unwrap_or_else(|| found.clone());
                    common = Some(found.intersection(so_far));
                }
                Err(gap) => return Ok(Err(gap)),
            }
        }
        Ok(common.ok_or_else(|| self.gap(None, None)))
    }

    /// The first interval at or after `key`, as far as the sources can tell.
    pub fn first_from(&self, key: &K) -> Result<Option<Interval<K>>> {
        let mut key = key.clone();
        loop {
            key = match self.find(&key)? {
                Ok(interval) => return Ok(Some(interval)),
                Err(Gap { after: None, .. }) => return Ok(None),
                Err(Gap {
                    after: Some(next), ..
                }) => next.start().clone(),
            };
        }
    }

    fn ask(&self, source: &Source<K>, key: &K) -> Result<Result<Interval<K>, Gap<K>>> {
        match source {
            Source::List(list) => {
                let (begun, later) = list.split_at(list.partition_point(|it| it.start() <= key));
                let found = begun.last().filter(|it| it.ends_after(key)).cloned();
                Ok(found.ok_or_else(|| self.gap(begun.last(), later.first())))
            }
            Source::Finder(find) => match find(key)? {
                Some(found) if !found.contains(key) => Err(error!(
                    InvalidArgument,
                    "the finder of {:?} answered {key:?} with {found:?}, which does not contain it\n\
                     help: an interval's end is the first key after it",
                    self.name
                )),
                found => Ok(found.ok_or_else(|| self.gap(None, None))),
            },
            Source::Dependency(other) => other.find(key),
        }
    }

    fn gap(&self, before: Option<&Interval<K>>, after: Option<&Interval<K>>) -> Gap<K> {
        Gap {
            store: self.name.clone(),
            before: before.cloned(),
            after: after.cloned(),
        }
    }

    /// The interval of `key`, or an error that says where there are some.
    pub fn require(&self, key: &K) -> Result<Interval<K>> {
        self.find(key)?.map_err(|gap| {
            let mut text = format!("{:?} has no interval for {key:?}", gap.store);
            if !Arc::ptr_eq(&gap.store, &self.name) {
                text += &format!(", so neither has {:?}, which depends on it", self.name);
            }
            for (side, neighbour) in [("before", gap.before), ("after", gap.after)] {
                if let Some(neighbour) = neighbour {
                    text += &format!("\n  the nearest {side} it is {neighbour:?}");
                }
            }
            error!(
                InvalidArgument,
                "{text}\nhelp: add an interval, or skip the keys for which `interval_at` gives `None`"
            )
        })
    }
}

pub(super) fn overlap<K: IntervalKey>(name: &str, a: &Interval<K>, b: &Interval<K>) -> Error {
    let common = a.clone().intersection(b.clone());
    error!(
        InvalidArgument,
        "the intervals {a:?} and {b:?} of {name:?} overlap in {common:?}\n\
         help: a key has one version, so end each interval where the next starts"
    )
}
