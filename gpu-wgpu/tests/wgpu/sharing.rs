//! A program that uses wgpu itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::{Capability, ErrorKind, Grid, Result};
use gpu_wgpu::v31::wgpu;

use crate::lab::{Lab, add_kernel};

crate::cases![
    a_wrapped_device_has_the_programs_limits_and_keeps_its_handler,
    another_devices_queue_is_refused,
    the_programs_own_work_takes_its_place_in_the_stream,
    an_event_covers_the_programs_own_work,
];

fn a_wrapped_device_has_the_programs_limits_and_keeps_its_handler(lab: &Lab) -> Result<()> {
    let (theirs, queue) = lab.own_device(wgpu::Limits::default());
    let errors = Arc::new(AtomicUsize::new(0));
    let counter = errors.clone();
    theirs.on_uncaptured_error(Arc::new(move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
    }));
    let device = gpu_wgpu::v31::wrap(theirs.clone(), queue)?;
    assert_eq!(gpu_wgpu::v31::raw(&device)?.0, theirs);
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
    let error = gpu_wgpu::v31::wrap(device, queue).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    Ok(())
}

fn the_programs_own_work_takes_its_place_in_the_stream(lab: &Lab) -> Result<()> {
    let (theirs, queue) = lab.own_device(wgpu::Limits::default());
    let (device, add) = (
        gpu_wgpu::v31::wrap(theirs.clone(), queue.clone())?,
        add_kernel()?,
    );
    let (stream, other) = (device.stream("main")?, device.stream("other")?);
    let (mut x, mut y) = (stream.zeros::<u32>(3)?, stream.zeros::<u32>(4)?);
    other.launch(&add, Grid::threads(3), (5u32, &mut x))?;
    // SAFETY: both go to this device's queue, and touch only the two slices.
    unsafe {
        stream.external((x.slice(1..)?, y.slice_mut(1..)?), |raw| {
            let ((x, from), (y, to)) = (
                gpu_wgpu::v31::buffer(raw, 0)?,
                gpu_wgpu::v31::buffer(raw, 1)?,
            );
            assert_eq!((&from, &to), (&(4..12), &(4..16)));
            let mut encoder = theirs.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(x, from.start, y, to.start, 8);
            queue.submit([encoder.finish()]);
            queue.write_buffer(y, to.end - 4, &9u32.to_ne_bytes());
            Ok(())
        })
    }?;
    other.launch(&add, Grid::threads(4), (10u32, &mut y))?;
    assert_eq!(other.download(&y)?.wait()?, [10, 15, 15, 19]);
    Ok(())
}

fn an_event_covers_the_programs_own_work(lab: &Lab) -> Result<()> {
    let stream = lab.stream()?;
    let (device, queue) = gpu_wgpu::v31::raw(stream.device())?;
    let mut x = stream.empty::<u8>(64 << 20)?;
    stream.sync()?;
    // SAFETY: the work goes to this device's queue, and touches only `x`.
    let submission = unsafe {
        stream.external((&mut x,), |raw| {
            let (buffer, bytes) = gpu_wgpu::v31::buffer(raw, 0)?;
            let mut encoder = device.create_command_encoder(&Default::default());
            (0..8).for_each(|_| encoder.clear_buffer(buffer, bytes.start, Some(bytes.end)));
            Ok(queue.submit([encoder.finish()]))
        })
    }?;
    stream.sync()?;
    let at_once = wgpu::PollType::Wait {
        submission_index: submission,
        timeout: Some(std::time::Duration::ZERO),
    };
    assert!(device.poll(at_once).is_ok());
    Ok(())
}
