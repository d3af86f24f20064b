//! wgpu's features and limits in the core's terms.

use gpu_core::{Capability, DeviceInfo, DeviceKind, WgslFeature};
use wgpu::Features;

use crate::context::Source;
use crate::kernel::{MOST_BUFFERS, RESERVED_VALUE_BYTES, value_limit};
use crate::queue::INLINE_BYTES;

const CAPABILITIES: [(Capability, Features); 10] = {
    use Capability::WgslFeature as Wgsl;
    [
        (Capability::Timestamps, Features::TIMESTAMP_QUERY),
        (Wgsl(WgslFeature::F16), Features::SHADER_F16),
        (Wgsl(WgslFeature::F64), Features::SHADER_F64),
        (Wgsl(WgslFeature::Int16), Features::SHADER_I16),
        (Wgsl(WgslFeature::Int64), Features::SHADER_INT64),
        (
            Wgsl(WgslFeature::AtomicInt64),
            Features::SHADER_INT64_ATOMIC_ALL_OPS,
        ),
        (
            Wgsl(WgslFeature::AtomicF32),
            Features::SHADER_FLOAT32_ATOMIC,
        ),
        (
            Wgsl(WgslFeature::AtomicF64),
            Features::SHADER_F64.union(Features::SHADER_INT64_ATOMIC_ALL_OPS),
        ),
        (Wgsl(WgslFeature::Subgroups), Features::SUBGROUP),
        (
            Wgsl(WgslFeature::SubgroupBarrier),
            Features::SUBGROUP_BARRIER,
        ),
    ]
};

/// The features that are of any use here.
pub fn wanted_features() -> Features {
    let features = CAPABILITIES.iter().map(|(_, feature)| *feature);
    features.fold(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, Features::union)
}

/// Adds the cooperative matrices that the device multiplies.
pub fn add_matrices(source: &Source, info: &mut DeviceInfo) {
    let (features, products) = match source {
        Source::Adapter(from) => (from.features(), Some(from.cooperative_matrix_properties())),
        Source::Device(from, _) => {
            let adapter = from.as_core().map(|device| device.adapter().clone());
            (
                from.features(),
                adapter.map(|it| it.cooperative_matrix_properties()),
            )
        }
    };
    if features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX) {
        (info.capabilities).extend(products.iter().flatten().filter_map(matrices));
    }
}

fn matrices(product: &wgpu::CooperativeMatrixProperties) -> Option<Capability> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let side = product.m_size;
    let is_plain =
        [product.n_size, product.k_size] == [side; 2] && !product.saturating_accumulation;
    let feature = match (side, product.ab_type, product.cr_type) {
        (8, F16, F16) => WgslFeature::Matrix8F16,
        (8, F16, F32) => WgslFeature::Matrix8F16F32,
        (8, F32, F32) => WgslFeature::Matrix8F32,
        (16, F16, F16) => WgslFeature::Matrix16F16,
        (16, F16, F32) => WgslFeature::Matrix16F16F32,
        (16, F32, F32) => WgslFeature::Matrix16F32,
        _ => return None,
    };
    is_plain.then_some(Capability::WgslFeature(feature))
}

pub fn describe(
    adapter: &wgpu::AdapterInfo,
    features: Features,
    limits: &wgpu::Limits,
) -> DeviceInfo {
    let kind = match adapter.device_type {
        wgpu::DeviceType::Cpu => DeviceKind::Software,
        _ => DeviceKind::Gpu,
    };
    let mut info = DeviceInfo::new(&adapter.name, kind);
    let address = &adapter.device_pci_bus_id;
    info.pci_address = (!address.is_empty()).then(|| address.to_lowercase());

    let sizes = adapter.subgroup_min_size..=adapter.subgroup_max_size;
    info.subgroup_size = features.contains(Features::SUBGROUP).then_some(sizes);

    let offered = CAPABILITIES
        .iter()
        .filter(|(_, feature)| features.contains(*feature));
    info.capabilities = offered.map(|(capability, _)| *capability).collect();
    info.capabilities.extend([
        Capability::Wgsl,
        Capability::ConcurrentViews,
        Capability::IndirectLaunches,
    ]);

    // The pool rounds a size up to a step of at most this, and the block must still fit.
    const POOL_STEP: u64 = 2 << 20;
    let ours = &mut info.limits;
    ours.buffer_bytes = limits.max_buffer_size / POOL_STEP * POOL_STEP;
    ours.binding_bytes = limits.max_storage_buffer_binding_size & !3;
    ours.value_bytes = value_limit(limits)
        .saturating_sub(RESERVED_VALUE_BYTES)
        .into();
    ours.bindings = limits
        .max_storage_buffers_per_shader_stage
        // Metal counts a kernel's uniform among its buffers.
        .min(
            limits
                .max_buffers_and_acceleration_structures_per_shader_stage
                .saturating_sub(1),
        )
        .min(MOST_BUFFERS);
    ours.group_size = [
        limits.max_compute_workgroup_size_x,
        limits.max_compute_workgroup_size_y,
        limits.max_compute_workgroup_size_z,
    ];
    ours.group_threads = limits.max_compute_invocations_per_workgroup;
    ours.shared_bytes = limits.max_compute_workgroup_storage_size;
    ours.direct_write_bytes = INLINE_BYTES as u64;
    info
}
