use std::fmt::{self, Debug};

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

/// What lies between two devices. The nearer path sorts first.
///
/// It prints as the short name that `nvidia-smi topo -m` and NCCL use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PeerPath {
    /// `NVL`: NVLink, directly or through an NVSwitch.
    NvLink,
    /// `PIX`: at most one PCIe switch.
    PcieSwitch,
    /// `PXB`: several PCIe switches, but no host bridge.
    PcieSwitches,
    /// `PHB`: a PCIe host bridge, which is usually in the CPU.
    HostBridge,
    /// `NODE`: several host bridges of one NUMA node.
    HostBridges,
    /// `SYS`: the link between sockets, or between NUMA nodes.
    AcrossSockets,
}

impl PeerPath {
    /// Every path, nearest first.
    pub const ALL: &[Self] = &[
        Self::NvLink,
        Self::PcieSwitch,
        Self::PcieSwitches,
        Self::HostBridge,
        Self::HostBridges,
        Self::AcrossSockets,
    ];
}

impl fmt::Display for PeerPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NvLink => "NVL",
            Self::PcieSwitch => "PIX",
            Self::PcieSwitches => "PXB",
            Self::HostBridge => "PHB",
            Self::HostBridges => "NODE",
            Self::AcrossSockets => "SYS",
        })
    }
}
