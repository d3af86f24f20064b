//! What writing a kernel once in WGSL costs: on CUDA beside the same algorithm in CUDA C++, and in
//! the interpreter beside wgpu. `cargo bench --bench kernels -- cuda` or `-- interpreter` runs one.

mod workload;

use std::time::{Duration, Instant};

use gpu_wgsl::Program;
use gpu_wgsl::interpreter::{self, Argument, Hazard, Options};
use gpulane::{Buffer, Device, Error, Grid, Kernel, NativeKernel, Result, Stream};

use crate::workload::Workload;

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

fn launch(
    stream: &Stream,
    kernel: &Kernel,
    work: &Workload,
    x: &Buffer<f32>,
    y: &mut Buffer<u32>,
) -> Result<()> {
    let (grid, n) = (Grid::groups(work.groups), work.uniform);
    match work.name {
        "saxpy" => stream.launch(
            kernel,
            grid,
            (f32::from_bits(n), x, y.slice_mut(..)?.cast::<f32>()?),
        ),
        "histogram" => stream.launch(kernel, grid, (n, x, y)),
        _ => stream.launch(kernel, grid, (n, x, y.slice_mut(..)?.cast::<f32>()?)),
    }
}

fn result(stream: &Stream, kernel: &Kernel, work: &Workload, x: &Buffer<f32>) -> Result<Vec<u32>> {
    let mut y = stream.zeros(work.outputs)?;
    launch(stream, kernel, work, x, &mut y)?;
    stream.download(&y)?.wait()
}

fn native(work: &Workload) -> Result<Kernel> {
    let kernel =
        NativeKernel::cuda(include_str!("native.cu"), work.name).group_size(work.group_size);
    let kernel = match work.name {
        "saxpy" => kernel
            .value::<f32>("a")
            .reads::<f32>("x")
            .writes::<f32>("y")
            .with_length(),
        "histogram" => kernel
            .value::<u32>("n")
            .reads::<f32>("x")
            .writes::<u32>("bins"),
        _ => kernel
            .value::<u32>("n")
            .reads::<f32>("x")
            .writes::<f32>("y"),
    };
    // SAFETY: the parameters are the code's, and this file launches it only with the sizes of `work`.
    unsafe { kernel.declare() }
}

fn on_cuda(device: &Device) -> Result<()> {
    const ROUNDS: usize = 21;
    const LAUNCHES: u32 = 10;
    let stream = device.stream("kernels")?;
    println!(
        "{}: device time, the median of {ROUNDS} alternating rounds of {LAUNCHES} launches\n",
        device.info().name
    );
    println!(
        "| Kernel | CUDA C++ | WGSL | WGSL's speed | Translate and load |\n|---|---|---|---|---|"
    );
    for work in workload::all(8192, 4096) {
        let kernels = [native(&work)?, Kernel::wgsl(work.wgsl, "main")?];
        kernels[0].load(device)?;
        let start = Instant::now();
        kernels[1].load(device)?;
        let loading = start.elapsed().as_secs_f64();
        let (x, mut y) = (stream.upload(&work.input())?, stream.zeros(work.outputs)?);
        work.assert_same(
            &result(&stream, &kernels[0], &work, &x)?,
            &result(&stream, &kernels[1], &work, &x)?,
        );
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (kernel, times) in kernels.iter().zip(&mut times) {
                // This one keeps the device busy while the timed ones are queued.
                launch(&stream, kernel, &work, &x, &mut y)?;
                let start = stream.timestamp()?;
                (0..LAUNCHES).try_for_each(|_| launch(&stream, kernel, &work, &x, &mut y))?;
                times.push(stream.timestamp()?.since(&start)? / LAUNCHES);
            }
        }
        let [native, wgsl] = times.map(median);
        println!(
            "| {} | {:.1} µs | {:.1} µs | {:.3}× | {:.0} ms |",
            work.name,
            native * 1e6,
            wgsl * 1e6,
            native / wgsl,
            loading * 1e3
        );
    }
    Ok(())
}

fn interpret(
    program: &Program,
    work: &Workload,
    x: &[f32],
    check_races: bool,
) -> Result<(Duration, Vec<u32>)> {
    let mut options = Options::default();
    options.reports.set(Hazard::Race, check_races);
    // The simulator also tracks which bytes were written, so that is part of the cost.
    let (mut y, x_written, mut y_written) = (
        vec![0u32; work.outputs],
        vec![1; 4 * x.len()],
        vec![1; 4 * work.outputs],
    );
    y.fill(std::hint::black_box(0));
    let arguments = &mut [
        Argument::read(bytemuck::bytes_of(&work.uniform), None),
        Argument::read(bytemuck::cast_slice(x), Some(&x_written)),
        Argument::read_write(bytemuck::cast_slice_mut(&mut y), Some(&mut y_written)),
    ];
    let start = Instant::now();
    interpreter::run(program, work.groups, arguments, &options).map_err(Error::other)?;
    Ok((start.elapsed(), y))
}

fn in_the_interpreter(device: &Device) -> Result<()> {
    const ROUNDS: usize = 9;
    let stream = device.stream("kernels")?;
    println!(
        "{}: wall time, the median of {ROUNDS} alternating rounds\n",
        device.info().name
    );
    println!(
        "| Kernel | wgpu | Interpreter | Slower by | With race checks | Their cost |\n|---|---|---|---|---|---|"
    );
    for work in workload::all(1024, 256)
        .into_iter()
        .chain([workload::COLLATZ])
    {
        let (kernel, input) = (Kernel::wgsl(work.wgsl, "main")?, work.input());
        let program = gpu_wgsl::compile(work.wgsl, "main", &[]).map_err(Error::other)?;
        let (x, mut y) = (stream.upload(&input)?, stream.zeros(work.outputs)?);
        work.assert_same(
            &result(&stream, &kernel, &work, &x)?,
            &interpret(&program, &work, &input, true)?.1,
        );
        let mut times = [Vec::new(), Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            let start = Instant::now();
            launch(&stream, &kernel, &work, &x, &mut y)?;
            stream.sync()?;
            times[0].push(start.elapsed());
            times[1].push(interpret(&program, &work, &input, false)?.0);
            times[2].push(interpret(&program, &work, &input, true)?.0);
        }
        let [wgpu, plain, checked] = times.map(|times| median(times) * 1e3);
        println!(
            "| {} | {wgpu:.1} ms | {plain:.1} ms | {:.1}× | {checked:.1} ms | {:.1}× |",
            work.name,
            plain / wgpu,
            checked / plain
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let chosen: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    let wanted = |name: &str| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name);
    if wanted("cuda") {
        match gpulane::cuda::devices() {
            Ok(devices) => on_cuda(&devices[0])?,
            Err(error) => println!("skipped CUDA: {error}\n"),
        }
    }
    if wanted("interpreter") {
        match gpulane::wgpu::devices() {
            Ok(devices) => in_the_interpreter(&devices[0])?,
            Err(error) => println!("skipped the interpreter: {error}"),
        }
    }
    Ok(())
}
