//! Where the devices sit in the machine: from NVML, and else what the driver can tell.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use gpu_core::backend::Topology;
use gpu_core::internal::lock;
use gpu_core::{DeviceInfo, PeerPath, Result};

use crate::context::Context;
use crate::driver::Status;
use crate::driver::sys::CUdevice_P2PAttribute as Attribute;
use crate::driver::sys::{CUdevice, CUdevice_attribute};
use crate::nvml;

#[derive(Debug)]
pub(crate) struct Wiring {
    contexts: &'static [Context],
    /// By the two devices' indices, the lower one first.
    paths: Mutex<BTreeMap<[usize; 2], Option<PeerPath>>>,
}

impl Wiring {
    pub fn new(contexts: &'static [Context]) -> Self {
        Self {
            contexts,
            paths: Mutex::default(),
        }
    }
}

impl Topology for Wiring {
    fn peer_access(&self, device: usize, peer: usize) -> bool {
        self.contexts[device].can_access(&self.contexts[peer])
    }

    fn path(&self, device: usize, peer: usize) -> Option<PeerPath> {
        let pair = [device.min(peer), device.max(peer)];
        let [device, peer] = pair.map(|index| &self.contexts[index]);
        *lock(&self.paths)
            .entry(pair)
            .or_insert_with(|| ask_nvml(device, peer).or_else(|| ask_driver(device, peer)))
    }
}

/// Fills in the device's place in the machine.
pub(crate) fn describe(context: &Context, info: &mut DeviceInfo) -> Result<()> {
    let rdma = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED;
    info.pci_address = Some(pci_address(context)?);
    info.numa_node = numa_node(context);
    info.gpudirect_rdma = context.attribute(rdma).is_ok_and(|value| value != 0);
    Ok(())
}

fn pci_address(context: &Context) -> Result<String> {
    use CUdevice_attribute::*;
    let domain = context.attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
    let bus = context.attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
    let slot = context.attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
    Ok(format!("{domain:04x}:{bus:02x}:{slot:02x}.0"))
}

fn numa_node(context: &Context) -> Option<u32> {
    /// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`, which drivers and bindings have since CUDA 12.2.
    const HOST_NUMA_ID: c_int = 134;
    type Get = unsafe extern "C" fn(*mut c_int, c_int, CUdevice) -> Status;
    let mut node = -1;
    // SAFETY: this is the function's type, with its enum as the `int` that C passes. The device is
    // valid, and `node` outlives the call.
    let status = unsafe {
        let get: Get = context.driver.library.optional("cuDeviceGetAttribute")?;
        get(&mut node, HOST_NUMA_ID, context.device)
    };
    if status != Status::SUCCESS {
        let address = pci_address(context).ok()?;
        let text = std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/numa_node"));
        node = text.ok()?.trim().parse().ok()?;
    }
    // Both say -1 on a host without NUMA.
    node.try_into().ok()
}

fn ask_nvml(device: &Context, peer: &Context) -> Option<PeerPath> {
    let addresses = [pci_address(device).ok()?, pci_address(peer).ok()?];
    nvml::get().ok()?.path([&addresses[0], &addresses[1]])
}

/// The driver shows the nearest path and the furthest, but cannot tell PCIe's apart.
fn ask_driver(device: &Context, peer: &Context) -> Option<PeerPath> {
    if has_native_atomics(device, peer) {
        return Some(PeerPath::NvLink);
    }
    (numa_node(device)? != numa_node(peer)?).then_some(PeerPath::AcrossSockets)
}

/// NVLink carries all of CUDA's atomic operations, and PCIe does not.
fn has_native_atomics(device: &Context, peer: &Context) -> bool {
    type Get = unsafe extern "C" fn(*mut c_int, Attribute, CUdevice, CUdevice) -> Status;
    let atomics = Attribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    let mut value = 0;
    // SAFETY: this is the function's type in `cuda.h`. Both devices are valid, and `value` outlives
    // the call.
    let status = unsafe {
        let get: Option<Get> = device.driver.library.optional("cuDeviceGetP2PAttribute");
        get.map(|get| get(&mut value, atomics, device.device, peer.device))
    };
    status == Some(Status::SUCCESS) && value != 0
}
