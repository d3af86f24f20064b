//! The settings for how devices are wired.

use std::sync::Arc;

use gpu_core::backend::Topology;
use gpu_core::{Capability, PeerPath};

use super::Builder;

impl Builder {
    /// Whether a copy on `device` can have one end in the memory of `owner`.
    pub(crate) fn reaches(&self, device: usize, owner: usize) -> bool {
        device == owner
            || (self.capabilities.contains(&Capability::PeerCopies)
                && self.wiring.peer_access(device, owner))
    }
}

/// The topology. Each function takes devices by their index, and must give the same answer each time.
impl Builder {
    /// Sets what lies between each two devices, the lower index first. `None` is an unknown path. The
    /// default is NVLink.
    ///
    /// ```
    /// use gpu_core::PeerPath;
    ///
    /// // Two sockets with two devices each, and no peer access between the sockets.
    /// let socket = |device: usize| device as u32 / 2;
    /// let mock = gpu_mock::Mock::builder()
    ///     .devices(4)
    ///     .numa_nodes(move |device| Some(socket(device)))
    ///     .peer_access(move |a, b| socket(a) == socket(b))
    ///     .paths(move |a, b| match socket(a) == socket(b) {
    ///         true => Some(PeerPath::PcieSwitch),
    ///         false => Some(PeerPath::AcrossSockets),
    ///     })
    ///     .build();
    /// let devices = mock.devices()?;
    /// assert!(devices[0].route_to(&devices[1])?.direct);
    /// assert!(!devices[0].route_to(&devices[2])?.direct);
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    pub fn paths(
        mut self,
        path: impl Fn(usize, usize) -> Option<PeerPath> + Send + Sync + 'static,
    ) -> Self {
        self.wiring.path = Arc::new(path);
        self
    }

    /// Sets whether the first device can reach the memory of the second. By default each can.
    pub fn peer_access(
        mut self,
        reaches: impl Fn(usize, usize) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.wiring.peer_access = Arc::new(reaches);
        self
    }

    /// Sets each device's NUMA node. By default it is unknown.
    pub fn numa_nodes(
        mut self,
        node: impl Fn(usize) -> Option<u32> + Send + Sync + 'static,
    ) -> Self {
        self.wiring.numa_node = Arc::new(node);
        self
    }

    /// Sets which devices report GPUDirect RDMA. By default none does.
    pub fn gpudirect_rdma(
        mut self,
        supports: impl Fn(usize) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.wiring.gpudirect_rdma = Arc::new(supports);
        self
    }
}
