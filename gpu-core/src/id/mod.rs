//! Ids, timepoints and vector clocks.

mod clock;
mod table;

use std::sync::Arc;

pub(crate) use clock::VectorClock;
use smallvec::SmallVec;
pub(crate) use table::{DenseId, Table};

/// The index of a stream's queue. A later stream of the same device may get the same queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueId(pub usize);

/// Identifies a block of memory. Never reused within a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockId(pub u64);

/// Identifies a graph capture. Never reused within a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaptureId(pub u64);

/// A stream's name. Whatever can still appear in a report of a race or a failure holds the `Arc`
/// around it, and the stream's queue is not reused until all have let go.
#[derive(Debug, Default)]
pub(crate) struct StreamName(pub Arc<str>);

/// The moment just after a queue's command number `seq`. Numbers start at 1, and go on rising when
/// the queue passes to another stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timepoint {
    pub queue: QueueId,
    pub seq: u64,
}

impl Timepoint {
    /// Numbers from this one on stand for captured calls and events, which never run themselves.
    pub const FIRST_CAPTURED: u64 = 1 << 63;

    #[inline]
    pub fn is_captured(self) -> bool {
        self.seq >= Self::FIRST_CAPTURED
    }

    /// The moment just before the command.
    pub fn previous(self) -> Self {
        Self {
            seq: self.seq - 1,
            ..self
        }
    }

    /// Whether `other` is on the same queue, and no later.
    pub fn covers(self, other: Self) -> bool {
        self.queue == other.queue && self.seq >= other.seq
    }
}

/// The latest timepoint of each of some queues, sorted by queue.
#[derive(Debug, Default)]
pub(crate) struct Frontier(SmallVec<[Timepoint; 2]>);

impl Frontier {
    #[inline]
    pub fn insert(&mut self, point: Timepoint) {
        let at = self.0.partition_point(|other| other.queue < point.queue);
        match self.0.get_mut(at) {
            Some(other) if other.queue == point.queue => other.seq = other.seq.max(point.seq),
            Some(_) => self.0.insert(at, point),
            None => self.0.push(point),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn is_all_on(&self, queue: QueueId) -> bool {
        self.iter().all(|point| point.queue == queue)
    }

    #[inline]
    pub fn retain(&mut self, keep: impl Fn(Timepoint) -> bool) {
        self.0.retain(|point| keep(*point));
    }

    pub fn pop(&mut self) -> Option<Timepoint> {
        self.0.pop()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Timepoint> + '_ {
        self.0.iter().copied()
    }
}

impl Clone for Frontier {
    #[inline]
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl FromIterator<Timepoint> for Frontier {
    fn from_iter<I: IntoIterator<Item = Timepoint>>(points: I) -> Self {
        let mut frontier = Self::default();
        points.into_iter().for_each(|point| frontier.insert(point));
        frontier
    }
}
