//! wgpu's errors as ours.

use std::ops::Range;

use gpu_core::{Buffer, ErrorKind, Grid, Kernel, Result, Stream};
use gpu_wgpu::v31::wgpu;

use crate::lab::{Lab, add_kernel, eventually, skipped};

crate::cases![
    a_buffer_past_the_limit_is_refused_and_one_at_it_is_not,
    a_dropped_buffer_is_freed_though_a_bind_group_had_it,
    running_out_of_memory_is_an_error_and_the_device_lives,
    a_kernel_that_wgpu_refuses_is_an_error_and_the_device_lives,
    values_past_the_limit_together_are_refused_with_it,
    a_destroyed_device_fails_every_call_and_wakes_its_futures,
    pinned_memory_outlives_a_lost_device,
    an_uncaptured_error_loses_the_device_instead_of_panicking,
];

fn a_buffer_past_the_limit_is_refused_and_one_at_it_is_not(lab: &Lab) -> Result<()> {
    let (device, queue) = lab.own_device(wgpu::Limits {
        max_buffer_size: (21 << 20) - 1,
        ..wgpu::Limits::default()
    });
    let stream = gpu_wgpu::v31::wrap(device, queue)?.stream("main")?;
    let limit = stream.device().info().limits.buffer_bytes as usize;
    assert_eq!(limit, 20 << 20);
    let error = stream.empty::<u8>(limit + 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");

    // Pinned memory has no such limit.
    let (x, mut pinned) = (
        stream.zeros::<u8>(limit)?,
        stream.device().pinned(2 * limit)?,
    );
    pinned.write()?[2 * limit - 1] = 1;
    stream.copy(&x, pinned.slice_mut(limit..)?)?;
    assert_eq!(pinned.read()?[2 * limit - 1], 0);
    Ok(())
}

fn a_dropped_buffer_is_freed_though_a_bind_group_had_it(lab: &Lab) -> Result<()> {
    const BYTES: u64 = 40 << 20;
    let (stream, add) = (lab.stream()?, add_kernel()?);
    let (device, _) = gpu_wgpu::v31::raw(stream.device())?;
    let allocated = || {
        device
            .generate_allocator_report()
            .map(|it| it.total_allocated_bytes)
    };
    let mut x = stream.empty::<u32>(BYTES as usize / 4)?;
    stream.launch(&add, Grid::threads(1), (1u32, x.slice_mut(..1)?))?;
    stream.sync()?;
    let never_used = stream.empty::<u8>(BYTES as usize)?;
    let before = allocated().ok_or_else(|| skipped("this API reports no memory"))?;
    drop((x, never_used));
    stream.device().pool().trim();
    eventually(|| allocated().unwrap() + 2 * BYTES <= before);
    Ok(())
}

const CHILD: &str = "--exhaust-memory";

/// Does the child's part of the next test, if this process is that child.
pub fn act_as_child() -> bool {
    let is_child = std::env::args().nth(1).is_some_and(|first| first == CHILD);
    if is_child {
        Lab::new().and_then(|lab| exhaust_memory(&lab)).unwrap();
    }
    is_child
}

fn exhaust_memory(lab: &Lab) -> Result<()> {
    const GIB: usize = 1 << 30;
    let (stream, mut held) = (lab.stream()?, Vec::new());
    let small = stream.upload(&[1u32])?;
    stream.download(&small)?.wait()?;
    let error = loop {
        assert!(held.len() < 1000, "memory never ran out");
        match stream.empty::<u8>(GIB) {
            Ok(buffer) => held.push(buffer),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    assert!(held.len() >= 3);
    // Of another size, so that the pool has to give memory back to the driver.
    held.truncate(held.len() - 2);
    stream.empty::<u8>(GIB + GIB / 2)?;
    scratch_is_refused_or_kept(&stream, &mut held)?;
    assert_eq!(stream.download(&small)?.wait()?, [1]);
    Ok(())
}

/// `held` fills the device.
fn scratch_is_refused_or_kept(stream: &Stream, held: &mut Vec<Buffer<u8>>) -> Result<()> {
    // No binding can start at this slice, so it is copied to scratch.
    const SLICE: Range<usize> = 4..4 + (64 << 20);
    let source = "
        @group(0) @binding(0) var<storage, read_write> x: array<vec4u>;
        @compute @workgroup_size(1) fn main() { x[0].x += 1u; }";
    let kernel = Kernel::wgsl(source, "main")?;
    let mut x = stream.zeros::<u8>(SLICE.end)?;
    let mut launch = || {
        let slice = x.slice_mut(SLICE)?.cast::<u32>()?;
        stream.launch(&kernel, Grid::threads(1), (slice,))
    };
    let fill_up = |held: &mut Vec<_>| {
        stream.device().pool().trim();
        held.extend(std::iter::from_fn(|| stream.empty::<u8>(SLICE.len()).ok()));
    };
    kernel.load(stream.device())?;
    stream.sync()?;
    fill_up(held);
    let error = launch().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");

    // The pool's cache makes room, and a held launch keeps what it was given.
    held.swap_remove(0);
    let hold = stream.hold()?;
    launch()?;
    fill_up(held);
    drop(hold);
    stream.sync()?;
    held.clear();
    stream.device().pool().trim();
    assert_eq!(stream.download(x.slice(4..5)?)?.wait()?, [1]);
    Ok(())
}

fn running_out_of_memory_is_an_error_and_the_device_lives(lab: &Lab) -> Result<()> {
    match lab.adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => exhaust_memory(lab),
        // A software driver's memory is address space, which a limit on a child makes scarce.
        wgpu::DeviceType::Cpu if cfg!(target_os = "linux") => {
            let script = format!("ulimit -v {} && exec \"$0\" {CHILD}", 16 << 20);
            let mut shell = std::process::Command::new("sh");
            let output = shell
                .args(["-c", &script])
                .arg(std::env::current_exe()?)
                .output()?;
            assert!(output.status.success(), "{output:?}");
            Ok(())
        }
        _ => Err(skipped("this would take all the host's memory")),
    }
}

fn a_kernel_that_wgpu_refuses_is_an_error_and_the_device_lives(lab: &Lab) -> Result<()> {
    // The core knows nothing of this limit, so only wgpu's validation can object.
    let (device, queue) = lab.own_device(wgpu::Limits {
        max_dynamic_uniform_buffers_per_pipeline_layout: 0,
        ..wgpu::Limits::default()
    });
    let stream = gpu_wgpu::v31::wrap(device, queue)?.stream("main")?;
    let mut x = stream.upload(&[1u32])?;
    let error = stream
        .launch(&add_kernel()?, Grid::threads(1), (1u32, &mut x))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Compile);
    assert!(error.to_string().contains("kernel `add`"), "{error}");
    assert_eq!(stream.download(&x)?.wait()?, [1]);
    Ok(())
}

fn values_past_the_limit_together_are_refused_with_it(lab: &Lab) -> Result<()> {
    let source = "
        @group(0) @binding(0) var<uniform> a: array<vec4u, 2048>;
        @group(0) @binding(1) var<uniform> b: array<vec4u, 2048>;
        @group(0) @binding(2) var<storage, read_write> x: u32;
        @compute @workgroup_size(1) fn main() { x = a[0].x + b[0].x; }";
    let device = &lab.devices[0];
    let error = Kernel::wgsl(source, "main")?.load(device).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let limit = device.info().limits.value_bytes.to_string();
    assert!(error.to_string().contains(&limit), "{error}");
    Ok(())
}

fn a_destroyed_device_fails_every_call_and_wakes_its_futures(lab: &Lab) -> Result<()> {
    for wrapped in [false, true] {
        let device = if wrapped {
            let (device, queue) = lab.own_device(wgpu::Limits::default());
            gpu_wgpu::v31::wrap(device, queue)?
        } else {
            lab.devices[0].clone()
        };
        let (stream, add) = (device.stream("main")?, add_kernel()?);
        let mut x = stream.zeros::<u32>(1 << 20)?;
        let hold = stream.hold()?;
        for _ in 0..300 {
            stream.launch(&add, Grid::threads(1 << 20), (1u32, &mut x))?;
        }
        let result = stream.download(&x)?;
        let waiter = std::thread::spawn(move || pollster::block_on(result).map(drop));
        drop(hold);
        gpu_wgpu::v31::raw(&device)?.0.destroy();

        // A fast GPU may have finished first.
        if let Err(error) = waiter.join().unwrap() {
            assert_eq!(error.kind(), ErrorKind::DeviceLost);
        }
        let error = stream
            .fill(&mut x, 1)
            .and_then(|()| stream.sync())
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost);
        let error = device.stream("again").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost);
    }
    let other = lab.devices[1].stream("other")?;
    assert_eq!(other.download(&other.upload(&[3u8])?)?.wait()?, [3]);
    Ok(())
}

fn pinned_memory_outlives_a_lost_device(lab: &Lab) -> Result<()> {
    // Large enough to be an allocation of its own, which would be unmapped if it were freed.
    let mut pinned = lab.devices[0].pinned::<u8>(130 << 20)?;
    let mut guard = pinned.write()?;
    guard.fill(5);
    let (device, _) = gpu_wgpu::v31::raw(&lab.devices[0])?;
    device.destroy();
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    assert!(guard.iter().step_by(4096).all(|&byte| byte == 5));
    Ok(())
}

fn an_uncaptured_error_loses_the_device_instead_of_panicking(lab: &Lab) -> Result<()> {
    let stream = lab.stream()?;
    let _unusable = gpu_wgpu::v31::raw(stream.device())?
        .0
        .create_buffer(&wgpu::BufferDescriptor {
            label: Some("good for nothing"),
            size: 4,
            usage: wgpu::BufferUsages::empty(),
            mapped_at_creation: false,
        });
    let error = stream.upload(&[1u8]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
    assert!(error.to_string().contains("good for nothing"), "{error}");
    Ok(())
}
