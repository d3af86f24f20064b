//! The backend and its devices.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_core::backend::{
    self, Backend, Capability, Collective, CommunicatorId, CommunicatorOptions, DeviceInfo,
    DeviceKind, GraphDescriptor, KernelCode, Memory, Module, StreamDescriptor,
};
use gpu_core::dlpack::{DeviceId, DeviceType};
use gpu_core::{Error, ErrorKind, Result};

use crate::capture::capture;
use crate::context::{Context, foreign};
use crate::driver::sys::CUdevice_attribute::*;
use crate::driver::sys::CUuuid;
use crate::driver::{Status, call};
use crate::memory::{AddressRange, Allocation};
use crate::stream::{DIRECT_WRITE_BYTES, Stream};
use crate::topology::{self, Wiring};
use crate::{graph, kernel, nccl};

#[derive(Debug)]
pub(crate) struct Cuda {
    contexts: &'static [Context],
    wiring: Wiring,
}

impl Cuda {
    pub fn new() -> Result<Self> {
        let contexts = Context::all()?;
        if contexts.is_empty() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the CUDA driver sees no device; check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            ));
        }
        let wiring = Wiring::new(contexts);
        Ok(Self { contexts, wiring })
    }
}

fn context_of(device: &dyn backend::Device) -> Result<&'static Context> {
    (device as &dyn Any)
        .downcast_ref::<Device>()
        .map(|device| device.context)
        .ok_or_else(|| foreign("a device"))
}

// SAFETY: each operation maps to the driver's stream-ordered call of the same meaning, on
// non-blocking streams. Events are the driver's own, and pinned memory lives until it is dropped.
unsafe impl Backend for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    fn devices(&self) -> Result<Vec<Arc<dyn backend::Device>>> {
        self.contexts
            .iter()
            .map(|context| {
                Ok(Arc::new(Device {
                    context,
                    info: describe(context)?,
                }) as _)
            })
            .collect()
    }

    fn topology(&self) -> Option<&dyn backend::Topology> {
        Some(&self.wiring)
    }

    fn tracer(&self, witness: backend::Witness) -> Result<Option<Arc<dyn backend::Tracer>>> {
        crate::cupti::tracer(self.contexts, witness).map(Some)
    }

    fn communicator_id(&self) -> Result<Option<CommunicatorId>> {
        nccl::communicator_id()
    }

    fn join(
        &self,
        id: &CommunicatorId,
        device: &dyn backend::Device,
        rank: usize,
        size: usize,
        options: &CommunicatorOptions,
    ) -> Result<Box<dyn Collective>> {
        Ok(nccl::join(id, &[(context_of(device)?, rank)], size, options)?.remove(0))
    }

    fn connect(
        &self,
        devices: &[&dyn backend::Device],
        options: &CommunicatorOptions,
    ) -> Result<Option<Vec<Box<dyn Collective>>>> {
        let contexts = devices.iter().map(|&device| context_of(device));
        nccl::connect(contexts.collect::<Result<_>>()?, options)
    }

    unsafe fn group(&self, submit: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { nccl::group(submit) }
    }
}

#[derive(Debug)]
struct Device {
    context: &'static Context,
    info: DeviceInfo,
}

impl backend::Device for Device {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn peak_rates(&self) -> backend::PeakRates {
        crate::cupti::peak_rates(self.context)
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        self.context.free_memory().map(Some)
    }

    fn unload_dropped_kernels(&self) -> bool {
        kernel::unload_dropped(self.context)
    }

    fn stream(&self, descriptor: &StreamDescriptor<'_>) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Stream::new(self.context, descriptor)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(Allocation::on_device(self.context, bytes)?))
    }

    fn reserve(&self, bytes: usize) -> Result<Option<Arc<dyn backend::AddressRange>>> {
        Ok(AddressRange::reserve(self.context, bytes)?.map(|range| range as _))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(Allocation::pinned(self.context, bytes)?))
    }

    unsafe fn register(&self, bytes: NonNull<[u8]>) -> Result<Arc<dyn Memory>> {
        // SAFETY: the caller's promise is the same.
        Ok(Arc::new(unsafe {
            Allocation::register(self.context, bytes, backend::Access::Write)
        }?))
    }

    unsafe fn register_read_only(&self, bytes: NonNull<[u8]>) -> Result<Arc<dyn Memory>> {
        // SAFETY: the caller's promise is the same.
        Ok(Arc::new(unsafe {
            Allocation::register(self.context, bytes, backend::Access::Read)
        }?))
    }

    unsafe fn adopt_memory(&self, address: u64, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(Allocation::adopt(self.context, address, bytes)?))
    }

    unsafe fn adopt_stream(
        &self,
        handle: *mut c_void,
        _: &StreamDescriptor<'_>,
    ) -> Result<Box<dyn backend::Stream>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Stream::adopt(self.context, handle) }?))
    }

    unsafe fn load(&self, kernel: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
        kernel::load(self.context, kernel)
    }

    unsafe fn graph(
        &self,
        descriptor: &GraphDescriptor<'_>,
    ) -> Result<Option<Arc<dyn backend::Graph>>> {
        let Some(api) = graph::api(self.context.driver) else {
            return Ok(None);
        };
        // SAFETY: the caller's promise is the same.
        let graph = unsafe { capture(self.context, api, descriptor) }?;
        Ok(Some(Arc::new(graph)))
    }
}

fn describe(context: &Context) -> Result<DeviceInfo> {
    let (driver, device) = (context.driver, context.device);
    let (mut name, mut memory) = ([0u8; 256], 0);
    // SAFETY: the device is valid, and each output has the room that its call is told of.
    unsafe {
        call!(
            driver,
            cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)
        )?;
        call!(driver, cuDeviceTotalMem_v2(&mut memory, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name)
        .unwrap_or_default()
        .to_string_lossy();
    let mut info = DeviceInfo::new(name, DeviceKind::Gpu);
    info.memory = Some(memory as u64);
    info.uuid = driver.optional.cuDeviceGetUuid.and_then(|get| {
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: the device is valid, and `uuid` outlives the call.
        (unsafe { get(&mut uuid, device) } == Status::SUCCESS)
            .then(|| uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
    });
    let attribute = |attribute| context.attribute(attribute);
    let axes = |x, y, z| Ok::<_, Error>([attribute(x)?, attribute(y)?, attribute(z)?]);
    topology::describe(context, &mut info)?;
    let (architecture, warp) = (
        context.architecture()?,
        attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
    );
    info.multiprocessors = Some(attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?);
    info.compute_capability = Some((architecture / 10, architecture % 10));
    info.subgroup_size = Some(warp..=warp);

    let always = [
        Capability::Timestamps,
        Capability::Priorities,
        Capability::NativeKernels,
        Capability::PeerCopies,
        Capability::PeerWaits,
        Capability::StridedCopies,
        Capability::Adoption,
        Capability::ConcurrentViews,
    ];
    info.capabilities.extend(always);
    // Pinned memory serves every device, which reaches it by the host's address.
    for (capability, needs) in [
        (
            Capability::MappedMemory,
            [
                CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
                CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY,
            ],
        ),
        (
            Capability::HostRegistration,
            [
                CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED,
                CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            ],
        ),
    ] {
        let has = |context: &Context| {
            needs
                .iter()
                .all(|&need| context.attribute(need).is_ok_and(|value| value != 0))
        };
        if Context::all()?.iter().all(has) {
            info.capabilities.insert(capability);
        }
    }
    if info.supports(Capability::MappedMemory) {
        info.capabilities.insert(Capability::ScatteredCopies);
    }
    info.dlpack_device = Some(DeviceId::new(DeviceType::CUDA, device));
    info.capabilities
        .extend(graph::api(driver).map(|_| Capability::Graphs));
    info.capabilities
        .extend(kernel::wgsl::capabilities(architecture));

    let limits = &mut info.limits;
    limits.native_groups = axes(
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
    )?;
    limits.group_size = axes(
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
    )?;
    limits.group_threads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    limits.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    limits.direct_write_bytes = match context.reads_pageable_memory {
        true => 0,
        false => DIRECT_WRITE_BYTES as u64,
    };
    Ok(info)
}
