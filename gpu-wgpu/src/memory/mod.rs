//! Device memory and pinned memory.

mod pinned;
mod storage;

pub use pinned::{HostSpan, Pinned};
pub use storage::{Span, Storage};

/// wgpu copies, clears and binds in units of this many bytes.
pub const WORD: u64 = wgpu::COPY_BUFFER_ALIGNMENT;
