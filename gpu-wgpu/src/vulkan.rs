//! What wgpu does not offer and Vulkan does: an instance with no display, a card's identity, and
//! memory that stays mapped.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk;
use gpu_core::{DeviceInfo, DeviceKind, Error, ErrorKind, Result};
use wgpu::hal::api::Vulkan;
use wgpu::hal::{self, Device as _};

use crate::context::Context;
use crate::context::Source;

/// An instance whose Vulkan knows of no window system. Mesa would otherwise try to reach the user's
/// display, and print an error on every machine that has none.
pub fn instance(descriptor: wgpu::InstanceDescriptor) -> wgpu::Instance {
    if cfg!(windows) {
        return wgpu::Instance::new(descriptor);
    }
    let mut builder = wgpu::wgc::instance::InstanceBuilder::new("gpulane", descriptor, None);
    builder.try_add_custom_hal(Vulkan, |descriptor| {
        let headless = |args: hal::vulkan::CreateInstanceCallbackArgs<'_, '_, '_>| {
            use ash::khr::{wayland_surface, xcb_surface, xlib_surface};
            let windows = [wayland_surface::NAME, xcb_surface::NAME, xlib_surface::NAME];
            args.extensions.retain(|name| !windows.contains(name));
        };
        // SAFETY: these three are optional: wgpu also runs without them where the loader lacks them,
        // and looks for each in this same list before it makes a surface.
        unsafe { hal::vulkan::Instance::init_with_callback(descriptor, Some(Box::new(headless))) }
    });
    wgpu::Instance::from_core(builder.build())
}

/// Adds the UUID, by which the same card is known to CUDA, and the size of its memory.
pub fn identify(source: &Source, info: &mut DeviceInfo) {
    with_card(source, |instance, card| {
        let (version, instance) = (instance.instance_api_version(), instance.raw_instance());
        // SAFETY: these only read properties, of a card that belongs to the instance.
        let (properties, memory) = unsafe {
            (
                instance.get_physical_device_properties(card),
                instance.get_physical_device_memory_properties(card),
            )
        };
        let heaps = memory.memory_heaps_as_slice().iter();
        let local = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        info.memory = local.map(|heap| heap.size).max();

        if version.min(properties.api_version) >= vk::API_VERSION_1_1
            && info.kind == DeviceKind::Gpu
        {
            let mut ids = vk::PhysicalDeviceIDProperties::default();
            let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
            // SAFETY: as above, and both the call and the structure are part of Vulkan 1.1.
            unsafe { instance.get_physical_device_properties2(card, &mut properties) };
            info.uuid = Some(ids.device_uuid).filter(|uuid| *uuid != [0; 16]);
        }
    });
}

/// How much more of the card's largest heap this process may take, if the driver tells.
pub fn free_memory(source: &Source) -> Option<u64> {
    with_card(source, |instance, card| {
        let (version, instance) = (instance.instance_api_version(), instance.raw_instance());
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: these only read properties, of a card that belongs to the instance. The last is asked only
        // of a driver that has both the call and the structure.
        unsafe {
            let extensions = instance.enumerate_device_extension_properties(card).ok()?;
            let mut names = extensions
                .iter()
                .filter_map(|it| it.extension_name_as_c_str().ok());
            let version = version.min(instance.get_physical_device_properties(card).api_version);
            if version < vk::API_VERSION_1_1 || !names.any(|it| it == ash::ext::memory_budget::NAME)
            {
                return None;
            }
            instance.get_physical_device_memory_properties2(card, &mut properties);
        }
        let memory = properties.memory_properties;
        let heaps = memory.memory_heaps_as_slice().iter().enumerate();
        let local =
            heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let (at, heap) = local.max_by_key(|(_, heap)| heap.size)?;
        Some((budget.heap_budget[at].min(heap.size)).saturating_sub(budget.heap_usage[at]))
    })?
}

/// Whether the device has `robustBufferAccess2`, which wgpu turns on wherever it is offered.
pub fn is_robust(device: &wgpu::Device) -> bool {
    // SAFETY: nothing is destroyed through the handle.
    let Some(device) = (unsafe { device.as_hal::<Vulkan>() }) else {
        return false;
    };
    let (instance, card) = (device.shared_instance(), device.raw_physical_device());
    let mut robustness = vk::PhysicalDeviceRobustness2FeaturesEXT::default();
    if instance.instance_api_version() >= vk::API_VERSION_1_1
        && (device.enabled_device_extensions()).contains(&ash::ext::robustness2::NAME)
    {
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut robustness);
        // SAFETY: this only reads features, of a card that belongs to the instance and has the structure.
        unsafe { (instance.raw_instance()).get_physical_device_features2(card, &mut features) };
    }
    robustness.robust_buffer_access2 == vk::TRUE
}

/// Lends `ask` the card and its instance, if wgpu reaches it through Vulkan.
fn with_card<R>(
    source: &Source,
    ask: impl FnOnce(&hal::vulkan::InstanceShared, vk::PhysicalDevice) -> R,
) -> Option<R> {
    // SAFETY: nothing is destroyed through either handle.
    unsafe {
        match source {
            Source::Adapter(adapter) => (adapter.as_hal::<Vulkan>())
                .map(|raw| ask(raw.shared_instance(), raw.raw_physical_device())),
            Source::Device(device, _) => (device.as_hal::<Vulkan>())
                .map(|raw| ask(raw.shared_instance(), raw.raw_physical_device())),
        }
    }
}

/// Cached, coherent host memory that one device copies to and from while it is mapped.
///
/// wgpu frees all its buffers when a device is lost, though the program may still hold a guard on
/// this memory. So the allocation is ours, and wgpu gets only a handle that owns nothing. Whoever
/// submits that handle keeps this value until the submission has ended.
#[derive(Debug)]
pub struct Mapped {
    buffer: wgpu::Buffer,
    start: NonNull<u8>,
    allocation: Allocation,
}

#[derive(Debug)]
struct Allocation {
    raw: ManuallyDrop<hal::vulkan::Buffer>,
    context: Arc<Context>,
}

impl Mapped {
    /// `bytes` of uninitialised memory, or `None` if this device cannot map that many.
    pub fn new(context: &Arc<Context>, bytes: u64) -> Result<Option<Self>> {
        const LABEL: Option<&str> = Some("gpulane pinned memory");
        // SAFETY: the only thing destroyed through the handle is a buffer made through it.
        let device = unsafe { context.device.as_hal::<Vulkan>() };
        let Some(device) = device.filter(|_| (1..=context.limits.max_buffer_size).contains(&bytes))
        else {
            return Ok(None);
        };
        let refused = |cause| {
            let kind = match cause {
                hal::DeviceError::OutOfMemory => ErrorKind::OutOfMemory,
                hal::DeviceError::Lost => ErrorKind::DeviceLost,
                hal::DeviceError::Unexpected => ErrorKind::Other,
            };
            Error::caused_by(kind, "cannot allocate pinned memory", cause)
        };
        // `MAP_READ` selects memory that the host caches. Vulkan lets the host write it all the same.
        let usage = wgpu::BufferUses::MAP_READ | wgpu::BufferUses::COPY_SRC;
        let descriptor = hal::BufferDescriptor {
            label: LABEL,
            size: bytes,
            usage: usage | wgpu::BufferUses::COPY_DST,
            memory_flags: hal::MemoryFlags::PREFER_COHERENT,
        };
        // SAFETY: the size is not zero and is within the device's limit.
        let (raw, _) = unsafe { device.create_buffer(&descriptor) }.map_err(refused)?;
        let allocation = Allocation {
            raw: ManuallyDrop::new(raw),
            context: context.clone(),
        };
        // SAFETY: the buffer is this device's, can be mapped, and has that many bytes.
        let mapping = unsafe { device.map_buffer(&allocation.raw, 0..bytes) }.map_err(refused)?;
        if !mapping.is_coherent || !mapping.ptr.cast::<u32>().is_aligned() {
            return Ok(None);
        }

        let descriptor = wgpu::BufferDescriptor {
            label: LABEL,
            size: bytes,
            usage: wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        };
        let buffer = context.guard(ErrorKind::Other, "allocate pinned memory", || {
            // SAFETY: the buffer is this device's and suits the descriptor. Its owner initialises it
            // before any use. wgpu does not destroy it, and uses it only in submissions, which hold
            // the allocation.
            unsafe {
                let handle = allocation.raw.raw_handle();
                let alias = hal::vulkan::Buffer::from_raw_externally_owned(handle, Box::new(|| {}));
                context
                    .device
                    .create_buffer_from_hal::<Vulkan>(alias, &descriptor)
            }
        })?;
        Ok(Some(Self {
            buffer,
            start: mapping.ptr,
            allocation,
        }))
    }

    /// Where the host sees the buffer's first byte. It is aligned to four bytes.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The buffer, if it is of this device.
    pub fn buffer_on(&self, context: &Context) -> Option<&wgpu::Buffer> {
        std::ptr::eq(&*self.allocation.context, context).then_some(&self.buffer)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the buffer was made by this device, is taken only here, and no submission uses it.
        unsafe {
            if let Some(device) = self.context.device.as_hal::<Vulkan>() {
                device.destroy_buffer(ManuallyDrop::take(&mut self.raw));
            }
        }
    }
}
