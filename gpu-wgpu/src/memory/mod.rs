//! Device memory, pinned memory, and scratch space.

mod pinned;
mod scratch;
mod storage;

pub use pinned::{HostSpan, Pinned};
pub use scratch::Scratch;
pub use storage::{Span, Storage};

/// wgpu copies, clears and binds in units of this many bytes.
pub const WORD: u64 = wgpu::COPY_BUFFER_ALIGNMENT;
