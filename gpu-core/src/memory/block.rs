//! The engine's record of one allocation.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::cache::{PoolId, Space};
use super::lease::Lease;
use crate::backend::{Access, Memory, Owner};
use crate::error::Bytes;
use crate::order::{History, Point, Streak};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockId(pub usize);

/// One allocation of the backend. It serves one buffer at a time, and is cached in between.
pub(crate) struct Block {
    pub(super) memory: Arc<dyn Memory>,
    /// A clone of `memory` that a handle has left.
    pub(super) spare: Option<Arc<dyn Memory>>,
    pub(super) pool: PoolId,
    pub(super) capacity: usize,
    /// Set for foreign memory, which serves one buffer and is in no pool's figures.
    pub(super) lease: Option<Box<Lease>>,
    /// The last uses by earlier buffers. They are waited for, but are never a race.
    pub inherited: SmallVec<[Point; 2]>,

    // The rest describes the buffer that it serves.
    /// How many handles hold it. Zero while it is cached.
    pub(super) holders: usize,
    pub bytes: usize,
    pub element_size: usize,
    pub(super) name: Option<Arc<str>>,
    pub(super) location: &'static Location<'static>,
    /// Whether the buffer is the library's own.
    pub(super) staging: bool,
    /// Up to date only after [`end_streak`](Self::end_streak).
    pub history: History,
    pub streak: Streak,
    /// How many more of its accesses get a mark right after them.
    pub eager_marks: u8,
    /// Whether a stream has had to wait for another because of it.
    pub has_crossed: bool,
}

impl Block {
    pub(super) fn new(memory: Arc<dyn Memory>, pool: PoolId, capacity: usize) -> Self {
        Self {
            memory,
            spare: None,
            pool,
            capacity,
            lease: None,
            inherited: SmallVec::new(),
            holders: 0,
            bytes: 0,
            element_size: 1,
            name: None,
            location: Location::caller(),
            staging: false,
            history: History::default(),
            streak: Streak::default(),
            eager_marks: 0,
            has_crossed: false,
        }
    }

    /// Starts to serve a new buffer, which has one handle.
    #[inline]
    pub(super) fn serve(&mut self, owner: &Owner, staging: bool) {
        (self.holders, self.bytes, self.element_size) = (1, owner.bytes, owner.element_size);
        (self.name, self.location, self.staging) = (None, owner.location, staging);
        self.has_crossed = false;
        self.history.reset(owner.bytes);
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.pool.space == Space::Pinned
    }

    pub fn is_staging(&self) -> bool {
        self.staging
    }

    pub fn device(&self) -> usize {
        self.pool.device
    }

    /// Whether the host reaches it through guards, which observe what its accesses came after.
    #[inline]
    pub fn has_guards(&self) -> bool {
        self.is_pinned() && !self.staging
    }

    #[inline]
    pub fn end_streak(&mut self) {
        self.streak.end(&mut self.history, self.bytes);
    }

    /// Whether such an access should get a mark right after it, as someone is likely to wait for it.
    #[inline(always)]
    pub fn wants_mark(&self, access: Access) -> bool {
        self.eager_marks > 0 && (access == Access::Write || self.is_pinned())
    }

    pub(super) fn info(&self) -> BufferInfo {
        BufferInfo {
            name: self.name.as_deref().map(str::to_owned),
            bytes: self.bytes,
            pinned: self.is_pinned(),
            location: self.location,
        }
    }
}

/// Names the buffer as reports do.
impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_pinned() {
            "pinned buffer"
        } else {
            "buffer"
        };
        match &self.name {
            Some(name) => write!(f, "{kind} {name:?}"),
            None => write!(
                f,
                "the {kind} allocated at {}:{}",
                self.location.file(),
                self.location.line()
            ),
        }
    }
}

/// A buffer that is alive. See [`Device::live_buffers`](crate::Device::live_buffers).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferInfo {
    /// The name that it was given, if any.
    pub name: Option<String>,
    /// Its size.
    pub bytes: usize,
    /// Whether it is pinned host memory.
    pub pinned: bool,
    /// The call that allocated it.
    pub location: &'static Location<'static>,
}

impl fmt::Display for BufferInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Bytes(self.bytes as u64))?;
        if self.pinned {
            f.write_str(" pinned")?;
        }
        if let Some(name) = &self.name {
            write!(f, " {name:?}")?;
        }
        write!(
            f,
            " allocated at {}:{}",
            self.location.file(),
            self.location.line()
        )
    }
}
