//! What has touched each byte of a buffer, and so what a new access conflicts with.
//!
//! These are plain data structures: nothing here takes a lock or calls a backend.

mod cache;
mod extent;
mod history;
mod merge;
mod range_map;

use std::panic::Location;
use std::sync::Arc;

pub(crate) use cache::{CachedAccess, LastUserCache};
pub(crate) use extent::Extent;
pub(crate) use history::History;
pub(crate) use merge::merged;

use crate::backend::Access;
use crate::id::{StreamName, Timepoint, VectorClock};

/// Some bytes of a buffer, and what a call does with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ByteAccess {
    pub extent: Extent,
    pub access: Access,
    /// Whether it writes every byte and reads none, as a fill does. Such a write repairs bytes that
    /// failed work has left undefined.
    pub overwrites: bool,
}

impl ByteAccess {
    #[inline(always)]
    pub fn new(extent: Extent, access: Access) -> Self {
        Self {
            extent,
            access,
            overwrites: false,
        }
    }

    #[inline(always)]
    pub fn writes(&self) -> bool {
        self.access == Access::Write
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes() || other.writes()) && self.extent.overlaps(&other.extent)
    }
}

/// The call that made an access.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub point: Timepoint,
    /// The kind of call, such as "copy".
    pub what: &'static str,
    pub location: &'static Location<'static>,
    pub stream: Arc<StreamName>,
    /// What the program had ordered before it. Kept only for pinned memory, where a guard that waits
    /// for the access observes all that too.
    pub declared: VectorClock,
    /// Whether the call passed its stream's own policy. A replay's parts and foreign work do not.
    pub checked: bool,
}
