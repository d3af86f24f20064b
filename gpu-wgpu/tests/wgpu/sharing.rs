//! A program that uses wgpu itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::{Capability, ErrorKind, Result};
use gpu_wgpu::wgpu;

use crate::lab::Lab;

crate::cases![
    a_wrapped_device_has_the_programs_limits_and_keeps_its_handler,
    another_devices_queue_is_refused,
];

fn a_wrapped_device_has_the_programs_limits_and_keeps_its_handler(lab: &Lab) -> Result<()> {
    let (theirs, queue) = lab.own_device(wgpu::Limits::default());
    let errors = Arc::new(AtomicUsize::new(0));
    let counter = errors.clone();
    theirs.on_uncaptured_error(Arc::new(move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
    }));
    let device = gpu_wgpu::wrap(theirs.clone(), queue)?;
    assert_eq!(gpu_wgpu::raw(&device)?.0, theirs);
    assert_eq!(device.info().limits.binding_bytes, 128 << 20);
    assert!(!device.supports(Capability::Timestamps));

    let _unusable = theirs.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 4,
        usage: wgpu::BufferUsages::empty(),
        mapped_at_creation: false,
    });
    let stream = device.stream("main")?;
    assert_eq!(stream.download(&stream.upload(&[3u8])?)?.wait()?, [3]);
    assert_eq!(errors.load(Ordering::Relaxed), 1);
    Ok(())
}

fn another_devices_queue_is_refused(lab: &Lab) -> Result<()> {
    let (device, _its_queue) = lab.own_device(wgpu::Limits::default());
    let (_its_device, queue) = lab.own_device(wgpu::Limits::default());
    let error = gpu_wgpu::wrap(device, queue).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    Ok(())
}
