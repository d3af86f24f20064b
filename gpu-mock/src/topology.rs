//! How the simulated devices are wired to each other and to the host.

use std::fmt;
use std::sync::Arc;

use gpu_core::backend::Topology;
use gpu_core::{DeviceInfo, PeerPath};

type OfDevice<T> = Arc<dyn Fn(usize) -> T + Send + Sync>;
type OfPair<T> = Arc<dyn Fn(usize, usize) -> T + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Wiring {
    pub path: OfPair<Option<PeerPath>>,
    pub peer_access: OfPair<bool>,
    pub numa_node: OfDevice<Option<u32>>,
    pub gpudirect_rdma: OfDevice<bool>,
}

impl Default for Wiring {
    fn default() -> Self {
        Self {
            path: Arc::new(|_, _| Some(PeerPath::NvLink)),
            peer_access: Arc::new(|_, _| true),
            numa_node: Arc::new(|_| None),
            gpudirect_rdma: Arc::new(|_| false),
        }
    }
}

impl Wiring {
    pub fn describe(&self, device: usize, info: &mut DeviceInfo) {
        info.numa_node = (self.numa_node)(device);
        info.gpudirect_rdma = (self.gpudirect_rdma)(device);
    }
}

impl Topology for Wiring {
    fn peer_access(&self, device: usize, peer: usize) -> bool {
        (self.peer_access)(device, peer)
    }

    fn path(&self, device: usize, peer: usize) -> Option<PeerPath> {
        (self.path)(device.min(peer), device.max(peer))
    }
}

impl fmt::Debug for Wiring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wiring").finish_non_exhaustive()
    }
}
