//! NVML, which knows the paths between devices. It is loaded only when a path is asked for.

use std::sync::OnceLock;

use gpu_core::{Error, ErrorKind, PeerPath, Result};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};

use crate::loader::{Found, Library, Wanted};

pub(crate) struct Nvml {
    api: nvml_wrapper::Nvml,
    pub found: Found,
}

pub(crate) fn get() -> Result<&'static Nvml> {
    static NVML: OnceLock<Result<Nvml>> = OnceLock::new();
    NVML.get_or_init(Nvml::load).as_ref().map_err(Clone::clone)
}

impl Nvml {
    fn load() -> Result<Self> {
        let library = Library::find(&Wanted {
            what: "NVML, which knows the paths between devices,",
            setting: "GPULANE_LIBNVML",
            names: if cfg!(windows) {
                &["nvml.dll"]
            } else {
                &["libnvidia-ml.so.1"]
            },
            in_toolkits: false,
            install: "it comes with NVIDIA's driver (in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES)",
        })?;
        let path = library.path("nvmlInit_v2");
        let api = nvml_wrapper::Nvml::builder()
            .lib_path(path.as_os_str())
            .init()
            .map_err(|cause| {
                let path = path.display();
                Error::new(
                    ErrorKind::Unavailable,
                    format_args!("NVML ({path}) cannot start: {cause}; check `nvidia-smi`"),
                )
            })?;
        let version = api.sys_nvml_version().unwrap_or_else(|_| "unknown".into());
        Ok(Self {
            api,
            found: Found { path, version },
        })
    }

    /// The path between the devices at two PCI addresses. NVML's own numbers for them would not do,
    /// since it ignores `CUDA_VISIBLE_DEVICES` and has another order.
    pub fn path(&self, addresses: [&str; 2]) -> Option<PeerPath> {
        let [device, peer] = addresses.map(|address| self.api.device_by_pci_bus_id(address).ok());
        let (device, peer) = device.zip(peer)?;
        // Unlike the far ends of each link, this also answers for devices behind an NVSwitch.
        if let Ok(P2pStatus::Ok) = device.p2p_status(&peer, P2pCapabilitiesIndex::NvLink) {
            return Some(PeerPath::NvLink);
        }
        pcie_path(&device, peer)
    }
}

#[cfg(target_os = "linux")]
fn pcie_path(device: &Device<'_>, peer: Device<'_>) -> Option<PeerPath> {
    use nvml_wrapper::enum_wrappers::device::TopologyLevel;
    Some(match device.topology_common_ancestor(peer).ok()? {
        // The GPUs of one board share a switch on it.
        TopologyLevel::Internal | TopologyLevel::Single => PeerPath::PcieSwitch,
        TopologyLevel::Multiple => PeerPath::PcieSwitches,
        TopologyLevel::HostBridge => PeerPath::HostBridge,
        TopologyLevel::Node => PeerPath::HostBridges,
        TopologyLevel::System => PeerPath::AcrossSockets,
    })
}

/// NVML knows this only on Linux.
#[cfg(not(target_os = "linux"))]
fn pcie_path(_: &Device<'_>, _: Device<'_>) -> Option<PeerPath> {
    None
}
