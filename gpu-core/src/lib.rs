//! The traits, safe handles and rules of gpulane. Most programs use them through the `gpulane` crate.
//!
//! There are two layers. A backend implements the small, unchecked traits in [`backend`]. Users hold
//! the safe handles at this root, which have no backend type parameter. Validation, ordering, the
//! memory pool, staging, mirroring and the checks on collectives lie between the two, so that every
//! backend behaves alike.

pub mod backend;
mod collective;
mod device;
pub mod dlpack;
mod error;
mod event;
mod float8;
mod graph;
#[doc(hidden)]
pub mod internal;
mod intervals;
mod kernel;
mod lock;
mod memory;
mod mirrored;
mod number;
mod order;
mod profile;
mod range;
mod refused;
mod settings;
mod stream;
mod table;
mod threads;
mod topology;

pub use backend::{
    Capability, CommunicatorOptions, DeviceInfo, DeviceKind, LibraryCall, Limits, Priority,
    WgslFeature,
};
#[cfg(fuzzing)]
pub use collective::fuzzing;
pub use collective::{Collective, Group, Invitation, Meeting, Reduce};
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Pending};
pub use float8::{f8e4m3, f8e5m2};
pub use graph::Graph;
pub use intervals::{
    Demand, Interval, IntervalKey, IntervalStats, IntervalStore, IntervalStoreBuilder, Version,
};
pub use kernel::{Argument, Arguments, Grid, Kernel, LaunchArgs, NativeKernel, Simulation};
pub use memory::{
    AsSlice, AsSliceMut, Buffer, BufferInfo, DeviceMemory, MemoryKind, Pinned, PinnedMemory,
    PinnedRead, PinnedWrite, Pool, PoolStats, Slice, SliceMut,
};
pub use mirrored::{Mirrored, MirroredProduct};
pub use number::{Number, NumberType, Scalar};
pub use order::Waits;
pub use profile::{Workload, WorkloadGuard};
pub use range::{Label, Range, Span};
pub use refused::Refused;
pub use stream::{External, Hold, Stream, Strided};
pub use topology::{PeerLevel, PeerPath, Route};

#[doc(no_inline)]
pub use half::{bf16, f16};
