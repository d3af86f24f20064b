//! Sharing adapters, devices and buffers with the program's own code for wgpu 31.
//!
//! A later release of wgpu gets a module beside this one, and [`devices`](crate::devices) may then
//! use that. The devices of [`wrap`], [`from_devices`] and [`from_adapters`] always suit this module.

use std::any::Any;
use std::fmt::Display;
use std::ops::Range;

use gpu_core::{Error, ErrorKind, External, Result};
/// The release of wgpu whose types this module takes and gives.
#[doc(no_inline)]
pub use wgpu;

use crate::Wgpu;
use crate::context::Source;
use crate::device::Device;
use crate::memory::Span;

/// A family with a device for each of `adapters`, in their order, with the adapter's own limits.
///
/// An adapter that is given twice makes two devices.
pub fn from_adapters(adapters: impl IntoIterator<Item = wgpu::Adapter>) -> Wgpu {
    Wgpu::from_sources(adapters.into_iter().map(Source::Adapter))
}

/// A family of devices that the program has opened itself. Each is as [`wrap`] describes.
pub fn from_devices(devices: impl IntoIterator<Item = (wgpu::Device, wgpu::Queue)>) -> Wgpu {
    let devices = devices.into_iter();
    Wgpu::from_sources(devices.map(|(device, queue)| Source::Device(device, queue)))
}

/// A gpulane device on a `wgpu::Device` that the program already has.
///
/// It has the features and limits that the program asked for, so ask for the adapter's limits, and
/// for `TIMESTAMP_QUERY` and the shader features that kernels need. The program's error handlers
/// stay as they are. gpulane polls the device, so the program's callbacks may run on its threads.
/// One that panics there loses the device.
///
/// # Errors
///
/// `InvalidArgument` if `queue` is another device's.
pub fn wrap(device: wgpu::Device, queue: wgpu::Queue) -> Result<gpu_core::Device> {
    let device = from_devices([(device, queue)]).open()?.remove(0);
    raw(&device)?;
    Ok(device)
}

/// The `wgpu::Device` and `wgpu::Queue` under `device`.
///
/// If gpulane opened the device, an error of wgpu that no error scope catches loses it.
///
/// # Errors
///
/// `WrongDevice` if it is of another backend, or of another release of wgpu.
pub fn raw(device: &gpu_core::Device) -> Result<(wgpu::Device, wgpu::Queue)> {
    let ours = (&**device.raw() as &dyn Any).downcast_ref::<Device>();
    let open = ours.ok_or_else(|| not_wgpu(device))?.open()?;
    Ok((open.context.device.clone(), open.context.queue.clone()))
}

/// The `wgpu::Buffer` of the use at `index` of [`Stream::external`](gpu_core::Stream::external), and
/// the bytes of it that are the use's. The buffer is larger, and later serves other allocations.
///
/// What the closure submits to the device's queue, or writes through it, takes its place in the
/// stream. The buffer's usages are `STORAGE`, `UNIFORM`, `VERTEX`, `INDEX`, `COPY_SRC` and `COPY_DST`.
///
/// ```no_run
/// # let stream = gpu_wgpu::devices()?[0].stream("main")?;
/// let (_device, queue) = gpu_wgpu::v31::raw(stream.device())?;
/// let mut x = stream.zeros::<u32>(1)?;
/// // SAFETY: the write goes to this device's queue, and touches only `x`.
/// unsafe {
///     stream.external((&mut x,), |raw| {
///         let (buffer, bytes) = gpu_wgpu::v31::buffer(raw, 0)?;
///         queue.write_buffer(buffer, bytes.start, &7u32.to_ne_bytes());
///         Ok(())
///     })
/// }?;
/// assert_eq!(stream.download(&x)?.wait()?, [7]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// # Errors
///
/// `WrongDevice` if the stream is of another backend. `InvalidArgument` if there is no such use.
pub fn buffer<'a>(raw: &'a External<'_>, index: usize) -> Result<(&'a wgpu::Buffer, Range<u64>)> {
    let span = Span::of(raw.region(index)?).ok_or_else(|| not_wgpu("the stream's device"))?;
    Ok((&span.storage.buffer, span.offset..span.end()))
}

fn not_wgpu(device: impl Display) -> Error {
    let text = format!("{device} is not a device of wgpu 31");
    Error::new(ErrorKind::WrongDevice, text)
}
