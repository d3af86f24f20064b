//! WGSL kernels give the interpreter's answers on every backend, through the public API.

#[path = "../../gpu-wgsl/tests/agreement/cases/mod.rs"]
mod cases;
mod launch;
mod reports;

use gpu_wgsl::cuda::Variant;
use gpulane::{Device, DeviceKind, Error, ErrorKind, Grid, Kernel, Result, Stream, bf16};
use libtest_mimic::{Arguments, Trial};

use crate::cases::Case;
use crate::launch::{Placement, launch};
use crate::reports::{
    an_index_out_of_range_is_reported_where_checks_are_on,
    each_launch_and_replay_prints_its_lines_in_order,
};

fn placements(case: &Case) -> impl Iterator<Item = Placement> {
    let of_variant = |&variant| match variant {
        Variant::Fast => &[Placement::Aligned][..],
        _ => &[Placement::Shifted, Placement::IndirectViews],
    };
    case.variants().iter().flat_map(of_variant).copied()
}

fn subgroup_size(stream: &Stream) -> Result<u32> {
    let source = "@group(0) @binding(0) var<storage, read_write> out: u32;
        @compute @workgroup_size(1) fn main(@builtin(subgroup_size) size: u32) { out = size; }";
    let mut out = stream.zeros::<u32>(1)?;
    stream.launch(
        &Kernel::wgsl(source, "main")?,
        Grid::threads(1),
        (&mut out,),
    )?;
    Ok(stream.download(&out)?.wait()?[0])
}

fn agrees_with_the_interpreter(stream: &Stream, case: &Case) -> Result<()> {
    let program = case.program().map_err(Error::other)?;
    let kernel = Kernel::wgsl_with(&case.source, "main", &case.overrides)?;
    for placement in placements(case) {
        let actual = launch(
            stream,
            &kernel,
            case.groups,
            &case.arguments(&program),
            placement,
        )?;
        let outcome = case.check(&program, subgroup_size(stream)?, &actual);
        outcome.map_err(|differences| Error::other(format!("{placement:?}: {differences}")))?;
    }
    Ok(())
}

/// The simulator reports an index out of range, and loses its device to it.
fn is_reported_by_the_simulator(stream: &Stream, error: &Error) -> bool {
    stream.device().backend() == "mock" && error.kind() == ErrorKind::KernelFault
}

fn stays_inside_its_bindings(stream: &Stream, case: &Case) -> Result<()> {
    let kernel = Kernel::wgsl(&case.source, "main")?;
    for length in [case.length, 1, 0] {
        let mut case = case.clone();
        case.length = length;
        let before = case.arguments(&case.program().map_err(Error::other)?);
        for placement in placements(&case) {
            match launch(stream, &kernel, case.groups, &before, placement) {
                Err(error) if is_reported_by_the_simulator(stream, &error) => return Ok(()),
                after => assert_ne!(after?, before, "the kernel did not run"),
            }
        }
    }
    assert_ne!(
        stream.device().backend(),
        "mock",
        "the simulator let an index out of range pass"
    );
    Ok(())
}

fn a_load_out_of_range_sees_nothing_next_to_its_slice(stream: &Stream) -> Result<()> {
    let source = "@group(0) @binding(0) var<storage> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) me: u32) { out[me] = x[i32(me) - 32]; }";
    let (kernel, whole) = (
        Kernel::wgsl(source, "main")?,
        stream.upload(&Vec::from_iter(0..200u32))?,
    );
    for inside in [64..68, 65..70, 64..64] {
        let mut out = stream.zeros::<u32>(64)?;
        let launched = stream.launch(
            &kernel,
            Grid::threads(64),
            (whole.slice(inside.clone())?, &mut out),
        );
        match launched.and_then(|()| stream.download(&out)?.wait()) {
            Err(error) if is_reported_by_the_simulator(stream, &error) => break,
            seen => assert!(
                seen?
                    .iter()
                    .all(|&value| value == 0 || inside.contains(&(value as usize))),
                "{inside:?}"
            ),
        }
    }
    Ok(())
}

fn a_grid_is_not_limited_by_a_cap_on_one_axis(stream: &Stream) -> Result<()> {
    const LONG: u32 = 70_000;
    let source = "@group(0) @binding(0) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) size: vec3<u32>) {
            let at = (id.z * size.y + id.y) * size.x + id.x;
            out[at] += at + 1;
        }";
    let kernel = Kernel::wgsl(source, "main")?;
    for groups in [[LONG, 2, 1], [1, LONG, 2], [2, 1, LONG]] {
        let mut out = stream.zeros::<u32>(2 * LONG as usize)?;
        stream.launch(&kernel, Grid::groups(groups), (&mut out,))?;
        assert!(
            stream.download(&out)?.wait()?.into_iter().eq(1..=2 * LONG),
            "{groups:?}"
        );
    }
    Ok(())
}

fn all_of_a_devices_workgroup_memory_can_be_used_and_starts_at_zero(stream: &Stream) -> Result<()> {
    let source = "override words: u32;
        @group(0) @binding(0) var<storage, read_write> out: array<u32>;
        var<workgroup> cells: array<u32, words>;
        @compute @workgroup_size(256)
        fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) me: u32) {
            for (var i = me; i < words; i += 256) { cells[i] += 1; }
            workgroupBarrier();
            for (var i = me; i < words; i += 256) { out[id.x] += cells[words - 1 - i]; }
        }";
    let words = stream.device().info().limits.shared_bytes.min(256 << 10) / 1024 * 256;
    let kernel = Kernel::wgsl_with(source, "main", &[("words", words.into())])?;
    let mut out = stream.zeros::<u32>(1024)?;
    // The second launch finds what the first left behind, unless it is cleared.
    for _ in 0..2 {
        stream.launch(&kernel, Grid::threads(1024), (&mut out,))?;
    }
    assert_eq!(stream.download(&out)?.wait()?, vec![2 * words / 256; 1024]);
    Ok(())
}

fn bf16_converts_as_the_half_crate_does_on_slices_of_any_length(stream: &Stream) -> Result<()> {
    let source = "enable bf16;
        @group(0) @binding(0) var<storage> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> narrow: array<bf16>;
        @group(0) @binding(2) var<storage, read_write> wide: array<f32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
            if id.x >= arrayLength(&narrow) { return; }
            narrow[id.x] = to_bf16(x[id.x]);
            wide[id.x] = from_bf16(narrow[id.x]);
        }";
    let kernel = Kernel::wgsl(source, "main")?;
    // Every `bf16`, with the fractions around a tie after it.
    let around =
        |high: u32| [0, 0x7FFF, 0x8000, 0x8001].map(|low| f32::from_bits(high << 16 | low));
    let x = Vec::from_iter((0..1 << 16).flat_map(around).skip(1));
    let count = x.len();
    let input = stream.upload(&x)?;
    let mut narrow = stream.upload(&vec![bf16::PI; count + 2])?;
    let (mut wide, grid) = (stream.empty::<f32>(count)?, Grid::threads(count));
    stream.launch(
        &kernel,
        grid,
        (&input, narrow.slice_mut(1..=count)?, &mut wide),
    )?;

    let (got, back) = (
        stream.download(&narrow)?.wait()?,
        stream.download(&wide)?.wait()?,
    );
    assert_eq!([got[0], got[count + 1]], [bf16::PI; 2]);
    for ((x, got), back) in x.into_iter().zip(&got[1..]).zip(back) {
        let right = got.to_bits() == bf16::from_f32(x).to_bits() || x.is_nan() && got.is_nan();
        assert!(right, "{:#x} gave {:#x}", x.to_bits(), got.to_bits());
        assert_eq!(back.to_bits(), u32::from(got.to_bits()) << 16);
    }

    let mut integers = stream.zeros::<u16>(count)?;
    let refusal = stream.launch(&kernel, grid, (&input, &mut integers, &mut wide));
    let refusal = refusal.expect_err("`u16` is no `bf16`").to_string();
    assert!(refusal.contains("it is `array<bf16>`"), "{refusal}");
    Ok(())
}

type Open = fn() -> Result<Device>;
type Test = Box<dyn FnOnce(&Stream) -> Result<()> + Send>;

/// Generated cases test a GPU's compiler. `gpu-wgsl` already runs them on the interpreter and on lavapipe.
fn tests(device: &Device) -> Vec<(String, Test)> {
    macro_rules! named {
        ($($test:ident),*) => { vec![$((stringify!($test).to_owned(), Box::new($test) as Test)),*] };
    }
    let mut tests = named![
        a_load_out_of_range_sees_nothing_next_to_its_slice,
        a_grid_is_not_limited_by_a_cap_on_one_axis,
        each_launch_and_replay_prints_its_lines_in_order,
        an_index_out_of_range_is_reported_where_checks_are_on,
        bf16_converts_as_the_half_crate_does_on_slices_of_any_length,
        all_of_a_devices_workgroup_memory_can_be_used_and_starts_at_zero
    ];
    for case in cases::all()
        .into_iter()
        .filter(|case| device.info().kind == DeviceKind::Gpu || case.variants().len() > 1)
        .filter(|case| !case.strays || device.backend() == "cuda")
    {
        let name = format!("agrees_with_the_interpreter::{}", case.name);
        tests.push((
            name,
            Box::new(move |stream| agrees_with_the_interpreter(stream, &case)),
        ));
    }
    for case in cases::out_of_range() {
        let name = format!("stays_inside_its_bindings::{}", case.name);
        tests.push((
            name,
            Box::new(move |stream| stays_inside_its_bindings(stream, &case)),
        ));
    }
    tests
}

fn main() {
    if let Ok(task) = std::env::var(reports::CHILD) {
        return reports::child(&task).unwrap();
    }
    let backends: [(&str, Open); 3] = [
        ("cuda", || {
            let device = gpulane::cuda::devices()?.remove(0);
            gpulane::cuda::libraries::nvrtc().and(Ok(device))
        }),
        ("wgpu", || Ok(gpulane::wgpu::devices()?.remove(0))),
        ("mock", || gpulane::mock::Mock::builder().build().device(0)),
    ];
    let mut trials = Vec::new();
    for (backend, open) in backends {
        let optional = backend == "cuda" || std::env::var_os("CI").is_none();
        if let Some(error) = open()
            .err()
            .filter(|error| optional && error.kind() == ErrorKind::Unavailable)
        {
            let reason = error
                .to_string()
                .lines()
                .next()
                .unwrap_or_default()
                .to_owned();
            trials.push(
                Trial::test(format!("{backend} ({reason})"), move || Err(error.into()))
                    .with_ignored_flag(true),
            );
            continue;
        }
        for (name, test) in tests(&open().unwrap()) {
            let run = move || test(&open()?.stream("test")?);
            trials.push(Trial::test(format!("{backend}::{name}"), move || {
                run().map_err(|error| format!("{error:?}").into())
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
