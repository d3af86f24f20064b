//! Finding adapters.

use std::fmt;
use std::sync::{Arc, OnceLock};

use gpu_core::backend::{self, Backend};
use gpu_core::{Error, ErrorKind, Result};

use crate::context::Source;
use crate::context::{FORKS, at_once, catching};
use crate::device::Device;
use crate::{ranges, vulkan};

/// The wgpu backend: a family of devices that share events and pinned memory.
///
/// ```no_run
/// let devices = gpu_wgpu::Wgpu::new()?.open()?;
/// let stream = devices[0].stream("main")?;
/// # Ok::<(), gpu_core::Error>(())
/// ```
pub struct Wgpu {
    sources: Vec<Source>,
    debug_groups: bool,
}

impl Wgpu {
    /// Each card of this machine once, best first. Software adapters come last.
    ///
    /// wgpu's own variables apply, as they are at the first call. Validation layers and debug labels are
    /// off in every build unless `WGPU_VALIDATION=1` or `WGPU_DEBUG=1` is set.
    ///
    /// # Errors
    ///
    /// `Unavailable` if there is no adapter.
    pub fn new() -> Result<Self> {
        FORKS.check()?;
        let descriptor = wgpu::InstanceDescriptor {
            backends: wgpu::Backends::VULKAN | wgpu::Backends::METAL | wgpu::Backends::DX12,
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        };
        let mut descriptor = descriptor.with_env();
        // Past its budget a driver may hand out memory that it cannot back, and lose the device later.
        descriptor.memory_budget_thresholds.for_resource_creation = Some(100);
        let apis = descriptor.backends & wgpu::Instance::enabled_backend_features();
        // It is kept for good: NVIDIA's driver stops loading after it has been unloaded some 30 times.
        static INSTANCE: OnceLock<wgpu::Instance> = OnceLock::new();
        let adapters = catching(|| {
            let instance = INSTANCE.get_or_init(|| vulkan::instance(descriptor));
            at_once(instance.enumerate_adapters(apis))
        })
        .map_err(|cause| Error::caused_by(ErrorKind::Unavailable, "wgpu cannot start", cause))?;

        let found = adapters.into_iter().flatten().filter(runs_kernels);
        let chosen = one_for_each_card(found.map(|adapter| (adapter.get_info(), adapter)));
        if chosen.is_empty() {
            return Err(no_adapter(apis));
        }
        Ok(Self::from_sources(chosen.into_iter().map(Source::Adapter)))
    }

    pub(crate) fn from_sources(sources: impl Iterator<Item = Source>) -> Self {
        let flags = wgpu::InstanceFlags::empty().with_env();
        Self {
            sources: sources.collect(),
            debug_groups: flags.contains(wgpu::InstanceFlags::DEBUG),
        }
    }

    /// Whether ranges become debug groups. The default is off, unless `WGPU_DEBUG=1` is set.
    ///
    /// Tools see the groups only if the instance has wgpu's debug flag, which that variable sets too.
    #[must_use]
    pub fn debug_groups(self, debug_groups: bool) -> Self {
        Self {
            debug_groups,
            ..self
        }
    }

    /// The safe handles of this family. A device claims nothing until it is first used.
    ///
    /// # Errors
    ///
    /// Those of [`Device::open`](gpu_core::Device::open).
    pub fn open(self) -> Result<Vec<gpu_core::Device>> {
        gpu_core::Device::open(Arc::new(self))
    }
}

// SAFETY: wgpu checks the bounds of every copy and of every access by a kernel, and where a binding
// is wider than its slice the kernel is rewritten to stay inside the slice. Commands reach the one
// queue in the order of the calls. `Queue` completes a command only after its submission has ended
// and its downloads have landed. Pinned memory is zeroed, and is freed by nothing but its own `Drop`.
unsafe impl Backend for Wgpu {
    fn name(&self) -> &str {
        "wgpu"
    }

    fn devices(&self) -> Result<Vec<Arc<dyn backend::Device>>> {
        let listener = self.debug_groups.then(ranges::listen);
        let device = |source: &Source| {
            Arc::new(Device::new(source.clone(), listener.clone())) as Arc<dyn backend::Device>
        };
        Ok(self.sources.iter().map(device).collect())
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wgpu")
            .field("devices", &self.sources.len())
            .field("debug_groups", &self.debug_groups)
            .finish()
    }
}

fn runs_kernels(adapter: &wgpu::Adapter) -> bool {
    let flags = adapter.get_downlevel_capabilities().flags;
    flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
}

/// Sorts adapters best first, and drops those that show a card again through another API or driver.
fn one_for_each_card<A>(adapters: impl Iterator<Item = (wgpu::AdapterInfo, A)>) -> Vec<A> {
    let mut adapters: Vec<_> = adapters.collect();
    adapters.sort_by_key(|(info, _)| {
        let kind = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => 0,
            wgpu::DeviceType::IntegratedGpu => 1,
            wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => 2,
            wgpu::DeviceType::Cpu => 3,
        };
        // Metal is native where it exists. Only Vulkan has `f64` and direct pinned copies.
        let api = match info.backend {
            wgpu::Backend::Metal => 0,
            wgpu::Backend::Vulkan => 1,
            _ => 2,
        };
        (kind, api)
    });
    let mut kept: Vec<(wgpu::AdapterInfo, A)> = Vec::new();
    for (info, adapter) in adapters {
        if !kept.iter().any(|(better, _)| is_same_card(better, &info)) {
            kept.push((info, adapter));
        }
    }
    kept.into_iter().map(|(_, adapter)| adapter).collect()
}

/// One driver never lists a card twice, so two equal cards of one driver are both kept.
fn is_same_card(a: &wgpu::AdapterInfo, b: &wgpu::AdapterInfo) -> bool {
    let unknown = a.device_pci_bus_id.is_empty() || b.device_pci_bus_id.is_empty();
    (a.vendor, a.device) == (b.vendor, b.device)
        && (a.backend, &a.driver) != (b.backend, &b.driver)
        && (unknown || a.device_pci_bus_id == b.device_pci_bus_id)
}

fn no_adapter(apis: wgpu::Backends) -> Error {
    let tried: Vec<_> = apis.iter_names().map(|(name, _)| name).collect();
    let (tried, help) = if tried.is_empty() {
        let help = "set WGPU_BACKEND to an API of this platform, or unset it";
        ("no API".to_owned(), help)
    } else if cfg!(target_os = "linux") {
        let help = "install the Vulkan loader (libvulkan.so.1) and your GPU's Vulkan driver; \
                    on Debian and Ubuntu, `mesa-vulkan-drivers` has AMD's, Intel's and one for the CPU";
        (tried.join(", "), help)
    } else {
        (tried.join(", "), "install or update your GPU's driver")
    };
    Error::new(
        ErrorKind::Unavailable,
        format_args!("wgpu found no adapter; it tried {tried}\nhelp: {help}"),
    )
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{Dx12, Vulkan};
    use wgpu::DeviceType::{Cpu, DiscreteGpu, IntegratedGpu};

    use super::*;

    fn adapter(
        kind: wgpu::DeviceType,
        api: wgpu::Backend,
        device: u32,
        address: &str,
    ) -> wgpu::AdapterInfo {
        wgpu::AdapterInfo {
            device,
            device_pci_bus_id: address.to_owned(),
            ..wgpu::AdapterInfo::new(kind, api)
        }
    }

    fn chosen(adapters: impl IntoIterator<Item = wgpu::AdapterInfo>) -> Vec<usize> {
        one_for_each_card(adapters.into_iter().zip(0..))
    }

    #[test]
    fn discrete_cards_come_first_and_software_comes_last() {
        let adapters = [
            adapter(Cpu, Vulkan, 1, ""),
            adapter(IntegratedGpu, Vulkan, 2, ""),
            adapter(DiscreteGpu, Dx12, 3, ""),
        ];
        assert_eq!(chosen(adapters), [2, 1, 0]);
    }

    #[test]
    fn twin_cards_that_two_apis_show_are_each_used_once_through_vulkan() {
        let adapters = [
            adapter(DiscreteGpu, Dx12, 1, ""),
            adapter(DiscreteGpu, Dx12, 1, ""),
            adapter(DiscreteGpu, Vulkan, 1, "0000:01:00.0"),
            adapter(DiscreteGpu, Vulkan, 1, "0000:02:00.0"),
        ];
        assert_eq!(chosen(adapters), [2, 3]);
    }

    #[test]
    fn a_card_with_two_vulkan_drivers_is_used_once() {
        let with_driver = |driver: &str| wgpu::AdapterInfo {
            driver: driver.to_owned(),
            ..adapter(DiscreteGpu, Vulkan, 1, "0000:01:00.0")
        };
        assert_eq!(chosen([with_driver("radv"), with_driver("amdvlk")]), [0]);
    }
}
