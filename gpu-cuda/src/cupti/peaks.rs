//! A device's theoretical peaks, at its highest clock.

use gpu_core::backend::PeakRates;

use crate::context::Context;
use crate::driver::sys::CUdevice_attribute::*;

/// The multiply-adds of one multiprocessor in a cycle: of `f16`, `f32` and `f64`, and of its tensor
/// cores on dense `f16`. Zero is unknown.
fn multiply_adds(architecture: u32) -> [u32; 4] {
    match architecture {
        60 => [128, 64, 32, 0],
        61 => [2, 128, 4, 0],
        70 => [128, 64, 32, 512],
        75 => [128, 64, 2, 512],
        80 => [256, 64, 32, 1024],
        86 | 89 => [128, 128, 2, 512],
        90 => [256, 128, 64, 2048],
        100 => [0, 128, 64, 4096],
        120 => [0, 128, 2, 512],
        _ => [0; 4],
    }
}

pub(crate) fn peak_rates(context: &Context) -> PeakRates {
    let attribute = |attribute| f64::from(context.attribute(attribute).unwrap_or(0));
    let known = |rate: f64| (rate > 0.0).then_some(rate);
    // Clocks are in kilohertz.
    let cycles = 1e3
        * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)
        * attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    let mut peaks = PeakRates::default();
    [
        peaks.f16_flops_per_second,
        peaks.f32_flops_per_second,
        peaks.f64_flops_per_second,
        peaks.tensor_flops_per_second,
    ] = multiply_adds(context.architecture().unwrap_or(0))
        .map(|count| known(2.0 * f64::from(count) * cycles));
    // The memory moves data on both edges of its clock.
    let transfers = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    peaks.bytes_per_second =
        known(transfers * attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8.0);
    peaks
}
