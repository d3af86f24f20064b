//! A stretch of keys.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds, RangeFrom};

/// The keys for which one version of a product is valid: from a start, up to an end or for ever.
///
/// It comes from `start..end` or `start..`, and prints the same way.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Interval<K> {
    start: K,
    end: Option<K>,
}

impl<K> Interval<K> {
    /// From `start` up to but not including `end`, or for ever if there is none.
    pub const fn new(start: K, end: Option<K>) -> Self {
        Self { start, end }
    }

    /// The first key.
    pub const fn start(&self) -> &K {
        &self.start
    }

    /// The first key after it, if it ends.
    pub const fn end(&self) -> Option<&K> {
        self.end.as_ref()
    }
}

impl<K: Ord> Interval<K> {
    /// Whether `key` lies in it.
    pub fn contains(&self, key: &K) -> bool {
        self.start <= *key && self.ends_after(key)
    }

    pub(super) fn ends_after(&self, key: &K) -> bool {
        self.end.as_ref().is_none_or(|end| key < end)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.ends_after(&other.start) && other.ends_after(&self.start)
    }

    pub(super) fn intersection(self, other: Self) -> Self {
        Self {
            start: self.start.max(other.start),
            end: self.end.into_iter().chain(other.end).min(),
        }
    }
}

impl<K> From<Range<K>> for Interval<K> {
    fn from(range: Range<K>) -> Self {
        Self::new(range.start, Some(range.end))
    }
}

impl<K> From<RangeFrom<K>> for Interval<K> {
    fn from(range: RangeFrom<K>) -> Self {
        Self::new(range.start, None)
    }
}

impl<K> RangeBounds<K> for Interval<K> {
    fn start_bound(&self) -> Bound<&K> {
        Bound::Included(&self.start)
    }

    fn end_bound(&self) -> Bound<&K> {
        self.end().map_or(Bound::Unbounded, Bound::Excluded)
    }
}

impl<K: fmt::Debug> fmt::Debug for Interval<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}..", self.start)?;
        self.end().map_or(Ok(()), |end| write!(f, "{end:?}"))
    }
}
