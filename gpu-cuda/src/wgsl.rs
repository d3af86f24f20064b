//! WGSL kernels on CUDA.

use gpu_core::backend::Capability;

/// What a device of this architecture can run of WGSL.
pub(crate) fn capabilities(_architecture: u32) -> Vec<Capability> {
    Vec::new()
}
