use std::fmt::Debug;

use crate::PeerPath;

/// How a backend's devices are wired to each other. See [`Backend::topology`](super::Backend::topology).
///
/// Devices go by their place in [`Backend::devices`](super::Backend::devices), and the two of a call
/// differ. The answers never change.
pub trait Topology: Debug + Send + Sync {
    /// Whether `device` can reach the memory of `peer`. The core asks before each copy between them.
    fn peer_access(&self, device: usize, peer: usize) -> bool;

    /// What lies between the two, if that is known. The first answer may be slow.
    fn path(&self, device: usize, peer: usize) -> Option<PeerPath>;
}
