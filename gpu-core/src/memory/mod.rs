//! Device and pinned memory: the handles that users hold, and the pool behind them.

pub(crate) mod allocation;
pub(crate) mod block;
mod buffer;
pub(crate) mod cache;
pub(crate) mod lease;
pub(crate) mod memcpy;
mod pinned;
mod pool;
mod refill;
mod registered;
pub(crate) mod slice;

pub use block::BufferInfo;
pub use buffer::Buffer;
pub use cache::PoolStats;
pub use pinned::{Pinned, PinnedRead, PinnedWrite};
pub use pool::Pool;
pub use slice::{AsSlice, AsSliceMut, DeviceMemory, MemoryKind, PinnedMemory, Slice, SliceMut};
