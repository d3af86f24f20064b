//! Launches and their arguments.

use gpu_core::ErrorKind::{InvalidArgument, Race, Unsupported, WrongDevice};
use gpu_core::{Capability, Grid, Kernel, NativeKernel, Waits};

use crate::check::{Check, Stop, equal, refused, same};
use crate::kernels::{MIX_WGSL, places};
use crate::lab::{Lab, fetch};
use crate::probe::Call;

cases! {
    O3: a_launch_reads_and_writes_as_its_signature_says;
    M3: a_launch_takes_two_slices_of_one_buffer;
    M4: a_launch_takes_only_its_own_devices_buffers;
    K1: arguments_that_do_not_match_the_signature_are_refused,
        a_launch_that_breaks_a_requirement_is_refused,
        a_kernel_is_loaded_once_for_each_device,
        threads_round_up_to_whole_workgroups,
        a_kernel_that_the_device_cannot_run_is_unsupported;
}

fn a_launch_reads_and_writes_as_its_signature_says(lab: &Lab) -> Check {
    let ([a, b], mix) = (lab.streams(Waits::Explicit)?, &lab.kernels()?.mix);
    let (mut x, mut y) = (a.upload(&[1u32, 2])?, a.upload(&[3u32, 4])?);
    a.sync()?;
    // A mutable borrow of what the kernel only reads is still a read.
    a.launch(mix, Grid::threads(2), (10u32, &mut x, &mut y))?;
    same(&fetch(&b, &x)?, &[1, 2])?;
    refused(b.fill(&mut x, 0), Race, &["kernel `mix_in`"])?;
    refused(b.download(&y), Race, &["kernel `mix_in`"])?;
    same(&fetch(&a, &y)?, &[31, 42])
}

fn a_launch_takes_two_slices_of_one_buffer(lab: &Lab) -> Check {
    let (stream, mix) = (lab.stream()?, &lab.kernels()?.mix);
    let mut x = stream.upload(&[1u32, 2, 3, 4, 5])?;
    let [left, right] = x.disjoint_mut([1..3, 3..5])?;
    stream.launch(mix, Grid::threads(2), (10u32, &left, right))?;
    same(&fetch(&stream, &x)?, &[1, 2, 3, 42, 53])
}

fn a_launch_takes_only_its_own_devices_buffers(lab: &Lab<2>) -> Check {
    let ([here, there], mix) = (lab.stream_on_each(Waits::Inferred)?, &lab.kernels()?.mix);
    let (far, mut near) = (there.upload(&[1u32])?, here.upload(&[2u32])?);
    refused(
        here.launch(mix, Grid::threads(1), (1u32, &far, &mut near)),
        WrongDevice,
        &[],
    )?;
    same(&fetch(&here, &near)?, &[2])
}

fn arguments_that_do_not_match_the_signature_are_refused(lab: &Lab) -> Check {
    let (stream, grid) = (lab.stream()?, Grid::threads(1));
    let (x, mut y, floats) = (
        stream.upload(&[1u32])?,
        stream.upload(&[2u32])?,
        stream.upload(&[1f32])?,
    );
    let mut kernels = vec![Kernel::wgsl(MIX_WGSL, "mix_in")?];
    kernels.extend(lab.kernels().ok().map(|kernels| kernels.mix.clone()));
    for mix in &kernels {
        refused(
            stream.launch(mix, grid, (1u32, &x)),
            InvalidArgument,
            &["3 arguments", "given 2"],
        )?;
        refused(
            stream.launch(mix, grid, (1u32, &x, &mut y, 1u32)),
            InvalidArgument,
            &["given 4"],
        )?;
        refused(
            stream.launch(mix, grid, (1u32, &x, &y)),
            InvalidArgument,
            &["`y`", "&mut"],
        )?;
        refused(
            stream.launch(mix, grid, (1f32, &x, &mut y)),
            InvalidArgument,
            &["`a`", "f32"],
        )?;
        refused(
            stream.launch(mix, grid, (1u64, &x, &mut y)),
            InvalidArgument,
            &["`a`", "u64"],
        )?;
        refused(
            stream.launch(mix, grid, (1u32, &floats, &mut y)),
            InvalidArgument,
            &["`x`", "f32"],
        )?;
        refused(
            stream.launch(mix, grid, (&x, &x, &mut y)),
            InvalidArgument,
            &["`a`"],
        )?;
        refused(
            stream.launch(mix, grid, (1u32, 1u32, &mut y)),
            InvalidArgument,
            &["`x`"],
        )?;
    }
    same(&fetch(&stream, &y)?, &[2])
}

fn a_launch_that_breaks_a_requirement_is_refused(lab: &Lab) -> Check {
    lab.require(Capability::NativeKernels)?;
    let source = "extern \"C\" __global__ void put(unsigned at, unsigned* out) { out[at] = 1; }";
    let declaration = NativeKernel::cuda(source, "put")
        .value::<u32>("at")
        .writes::<u32>("out")
        .group_size([1; 3])
        .requires("`at` is inside `out`", |args| {
            Ok((args.value::<u32>("at")? as usize) < args.len("out")?)
        })
        .simulate(|launch| {
            launch.update::<u32>("out")?[launch.value::<u32>("at")? as usize] = 1;
            Ok(())
        });
    // SAFETY: the code writes only `out[at]`, which the requirement keeps inside.
    let (put, stream) = (unsafe { declaration.declare() }?, lab.stream()?);
    let mut x = stream.zeros::<u32>(3)?;
    let outside = stream.launch(&put, Grid::threads(1), (2u32, x.slice_mut(..2)?));
    refused(outside, InvalidArgument, &["`at` is inside `out`"])?;
    stream.launch(&put, Grid::threads(1), (1u32, x.slice_mut(..2)?))?;
    same(&fetch(&stream, &x)?, &[0, 1, 0])
}

fn a_kernel_is_loaded_once_for_each_device(lab: &Lab<2>) -> Check {
    let (streams, mix) = (lab.stream_on_each(Waits::Inferred)?, &lab.kernels()?.mix);
    lab.tap()
        .fail_next(Call::Load, gpu_core::ErrorKind::Compile);
    refused(mix.load(lab.device()), gpu_core::ErrorKind::Compile, &[])?;
    for stream in streams.iter().chain(&streams) {
        let (x, mut y) = (stream.upload(&[1u32])?, stream.upload(&[2u32])?);
        stream.launch(&mix.clone(), Grid::threads(1), (10u32, &x, &mut y))?;
        same(&fetch(stream, &y)?, &[21])?;
    }
    equal(lab.taps.each_ref().map(|tap| tap.count(Call::Load)), [2, 1])
}

fn threads_round_up_to_whole_workgroups(lab: &Lab) -> Check {
    let (stream, place) = (lab.stream()?, &lab.kernels()?.place);
    let expected: Vec<_> = places([4, 6, 2]).chain([0; 4]).collect();
    let mut out = stream.zeros::<u32>(expected.len())?;
    stream.launch(place, Grid::threads_3d(3, 4, 2), (&mut out,))?;
    same(&fetch(&stream, &out)?, &expected)
}

fn a_kernel_that_the_device_cannot_run_is_unsupported(lab: &Lab) -> Check {
    let (device, threads) = (lab.device(), lab.device().info().limits.group_threads);
    let native = device.supports(Capability::NativeKernels);
    if native && threads == u32::MAX {
        return Err(Stop::Unsupported(
            "the device has no limit on a workgroup".into(),
        ));
    }
    let source = "extern \"C\" __global__ void idle() {}";
    let declaration = NativeKernel::cuda(source, "idle").group_size([threads, 2, 1]);
    // SAFETY: the code has no parameters and touches nothing.
    let idle = unsafe { declaration.declare() }?;
    let why = if native {
        threads.to_string()
    } else {
        "twin".into()
    };
    refused(
        lab.stream()?.launch(&idle, Grid::threads(1), ()),
        Unsupported,
        &[&why],
    )
    .map(drop)
}
