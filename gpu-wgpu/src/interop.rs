//! Sharing a device with the program's own wgpu code.

use std::any::Any;

use gpu_core::{Error, ErrorKind, Result};

use crate::Wgpu;
use crate::device::Device;

/// A gpulane device on a `wgpu::Device` that the program already has.
///
/// It has the features and limits that the program asked for, so ask for the adapter's limits, and
/// for `TIMESTAMP_QUERY` and the shader features that kernels need. The program's error handlers
/// stay as they are. gpulane polls the device, so the program's callbacks may run on its threads.
///
/// # Errors
///
/// `InvalidArgument` if `queue` is another device's.
pub fn wrap(device: wgpu::Device, queue: wgpu::Queue) -> Result<gpu_core::Device> {
    let device = Wgpu::from_devices([(device, queue)]).open()?.remove(0);
    raw(&device)?;
    Ok(device)
}

/// The `wgpu::Device` and `wgpu::Queue` under `device`.
///
/// If gpulane opened the device, an error of wgpu that no error scope catches loses it.
///
/// # Errors
///
/// `WrongDevice` if it is of another backend.
pub fn raw(device: &gpu_core::Device) -> Result<(wgpu::Device, wgpu::Queue)> {
    let ours = (&**device.raw() as &dyn Any).downcast_ref::<Device>();
    let open = ours.ok_or_else(|| not_wgpu(device))?.open()?;
    Ok((open.context.device.clone(), open.context.queue.clone()))
}

fn not_wgpu(device: &gpu_core::Device) -> Error {
    let text = format_args!("{device} is not a wgpu device");
    Error::new(ErrorKind::WrongDevice, text)
}
