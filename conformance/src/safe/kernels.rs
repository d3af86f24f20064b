//! Launches and their arguments.

use std::sync::{Arc, Mutex};

use gpu_core::ErrorKind::{InvalidArgument, Race, Unsupported, WrongDevice};
use gpu_core::{Capability, DeviceKind, Grid, Kernel, NativeKernel, Waits};

use crate::check::{Check, Stop, equal, refused, same};
use crate::kernels::{MIX_WGSL, places};
use crate::lab::{Lab, fetch};
use crate::probe::Call;

cases! {
    O3: a_launch_reads_and_writes_as_its_signature_says;
    M3: a_launch_takes_two_slices_of_one_buffer;
    M4: a_launch_takes_only_its_own_devices_buffers;
    K1: arguments_that_do_not_match_the_signature_are_refused,
        a_kernel_is_loaded_once_for_each_device,
        threads_round_up_to_whole_workgroups,
        a_kernel_that_the_device_cannot_run_is_unsupported;
    K3: a_launch_that_breaks_a_requirement_is_refused,
        a_buffer_that_is_not_aligned_as_declared_is_refused,
        a_grid_that_ends_inside_a_cluster_is_refused,
        threads_round_up_to_the_groups_of_the_code_or_twin_that_runs,
        a_declaration_that_contradicts_itself_is_refused;
    K4: a_library_call_is_held_and_replayed_like_a_launch,
        library_calls_that_can_overlap_share_no_scratch_memory;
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

/// `(&mut out,)`: adds one to each element that has a thread, in groups of 4, or of 2 as its twin.
fn count_threads(lab: &Lab) -> Check<NativeKernel> {
    const CUDA: &str = "__global__ void count(unsigned* out, size_t n) {
        size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
        if (i < n) out[i]++;
    }";
    let declaration = NativeKernel::cuda(CUDA, "count").writes::<u32>("out");
    let twin = counting_twin(lab)?;
    Ok(declaration.with_length().group_size([4, 1, 1]).twin(&twin))
}

fn counting_twin(lab: &Lab) -> Check<Kernel> {
    const WGSL: &str = "@group(0) @binding(0) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(2) fn count(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&out) { out[id.x]++; }
        }";
    lab.require(Capability::Wgsl)?;
    Ok(Kernel::wgsl(WGSL, "count")?)
}

fn runs_native_code(lab: &Lab) -> bool {
    let info = lab.device().info();
    info.supports(Capability::NativeKernels) && info.kind != DeviceKind::Simulated
}

fn a_buffer_that_is_not_aligned_as_declared_is_refused(lab: &Lab) -> Check {
    // SAFETY: the parameters are the code's, and it checks each index.
    let count = unsafe { count_threads(lab)?.aligned(16).declare() }?;
    let stream = lab.stream()?;
    let mut x = stream.zeros::<u32>(6)?;
    let mut launch = |part| stream.launch(&count, Grid::threads(2), (x.slice_mut(part)?,));
    refused(
        launch(2..4),
        InvalidArgument,
        &["`out`", "16 bytes", "8 bytes past"],
    )?;
    launch(3..3)?;
    launch(4..6)?;
    same(&fetch(&stream, &x)?, &[0, 0, 0, 0, 1, 1])
}

fn a_grid_that_ends_inside_a_cluster_is_refused(lab: &Lab) -> Check {
    // SAFETY: the parameters are the code's, and it checks each index.
    let count = unsafe { count_threads(lab)?.cluster_size([2, 1, 1]).declare() }?;
    let stream = lab.stream()?;
    let mut x = stream.zeros::<u32>(8)?;
    let launched = stream.launch(&count, Grid::threads(12), (&mut x,));
    refused(launched, InvalidArgument, &["[2, 1, 1]", "[3, 1, 1]"])?;
    stream.launch(&count, Grid::threads(8), (&mut x,))?;
    same(&fetch(&stream, &x)?, &[1; 8])
}

fn threads_round_up_to_the_groups_of_the_code_or_twin_that_runs(lab: &Lab) -> Check {
    let declaration = count_threads(lab)?.requires("it has 2 blocks", |it| Ok(it.groups()[0] == 2));
    // SAFETY: the parameters are the code's, and it checks each index.
    let (count, stream) = (unsafe { declaration.declare() }?, lab.stream()?);
    let mut x = stream.zeros::<u32>(9)?;
    stream.launch(&count, Grid::threads(5), (&mut x,))?;
    let threads = if runs_native_code(lab) { 8 } else { 6 };
    same(
        &fetch(&stream, &x)?,
        &Vec::from_iter((0..9).map(|at| u32::from(at < threads))),
    )
}

fn a_declaration_that_contradicts_itself_is_refused(_: &Lab) -> Check {
    let code = || NativeKernel::cuda("", "k").writes::<u32>("x");
    let library = || NativeKernel::library("k", |_| Ok(()));
    for (declaration, words) in [
        (code().aligned(24), "power of two"),
        (code().aligned(512), "up to 256"),
        (code().value::<u32>("n").aligned(4), "right after"),
        (code().with_length().with_length(), "once"),
        (code().scratch("x", 8), "named `x`"),
        (
            code().scratch("room", 8).value::<u32>("n"),
            "follows `scratch`",
        ),
        (code().header("a.h", "").header("a.h", ""), "named `a.h`"),
        (code().cluster_size([2, 0, 1]), "no blocks"),
        (code().setup(|_| Ok(())), "only a library call"),
        (library().header("a.h", ""), "only CUDA C++"),
        (library().cooperative(), "its own kernels"),
    ] {
        // SAFETY: none is ever launched.
        refused(unsafe { declaration.declare() }, InvalidArgument, &[words])?;
    }
    Ok(())
}

/// The grid, the length of `out` and the address of the scratch memory, at each run of a closure.
type Seen = Arc<Mutex<Vec<([u32; 3], usize, usize)>>>;

/// A library call that queues nothing, and whose twin counts threads.
fn watched_call(lab: &Lab) -> Check<(Kernel, Seen)> {
    let seen = Seen::default();
    let seeing = seen.clone();
    let declaration = NativeKernel::library("watch", move |call| {
        let run = (
            call.groups(),
            call.len("out")?,
            call.pointer("room")?.addr(),
        );
        seeing.lock().unwrap().push(run);
        Ok(())
    });
    let declaration = declaration.writes::<u32>("out").scratch("room", 1000);
    // SAFETY: it queues nothing.
    let call = unsafe { declaration.twin(&counting_twin(lab)?).declare() }?;
    Ok((call, seen))
}

fn a_library_call_is_held_and_replayed_like_a_launch(lab: &Lab) -> Check {
    let ((call, seen), stream) = (watched_call(lab)?, lab.stream()?);
    let mut x = stream.zeros::<u32>(3)?;
    let hold = stream.hold()?;
    stream.launch(&call, Grid::threads(3), (&mut x,))?;
    equal(seen.lock().unwrap().len(), 0)?;
    drop(hold);
    stream.replay(&stream.capture(|s| s.launch(&call, Grid::threads(2), (x.slice_mut(1..)?,)))?)?;
    let counts = fetch(&stream, &x)?;
    let runs = Vec::from_iter(seen.lock().unwrap().iter().map(|run| (run.0, run.1)));
    match runs_native_code(lab) {
        true => equal(runs, vec![([3, 1, 1], 3), ([2, 1, 1], 2)]),
        false => equal((counts, runs.len()), (vec![1, 2, 2], 0)),
    }
}

fn library_calls_that_can_overlap_share_no_scratch_memory(lab: &Lab) -> Check {
    if !runs_native_code(lab) {
        return Err(Stop::Unsupported("the device calls no library".into()));
    }
    let ((call, seen), [a, b]) = (watched_call(lab)?, lab.streams(Waits::Explicit)?);
    let (mut x, mut y) = (a.zeros::<u32>(1)?, b.zeros::<u32>(1)?);
    let hold = a.hold()?;
    a.launch(&call, Grid::threads(1), (&mut x,))?;
    a.launch(&call, Grid::threads(1), (&mut x,))?;
    b.launch(&call, Grid::threads(1), (&mut y,))?;
    drop(hold);
    a.sync()?;
    let rooms = Vec::from_iter(seen.lock().unwrap().iter().map(|run| run.2));
    equal(
        (rooms.len(), rooms[0] == rooms[1], rooms[1] == rooms[2]),
        (3, false, true),
    )
}
