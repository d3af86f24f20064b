//! The wgpu backend beside raw wgpu on the same device. `cargo bench --bench wgpu` runs all, and
//! `-- launches`, `-- copies` or `-- kernels` one part.
//!
//! Every time is the host's, from the first call until the work is complete.

mod raw;
#[path = "../kernels/workload.rs"]
#[allow(
    dead_code,
    reason = "only native kernels need to be told their group size"
)]
mod workload;

use std::time::Instant;

use gpulane::wgpu::v31::wgpu::{BufferUsages as Usages, MapMode};
use gpulane::{Buffer, DeviceKind, Grid, Kernel, Result, SliceMut, Stream};

use raw::Raw;
use workload::Workload;

const ROUNDS: usize = 15;
const SAXPY: &str = include_str!("../kernels/saxpy.wgsl");

/// Prints a row with the median times of alternating rounds, after one that warms both up.
fn compare(name: &str, mut peer: impl FnMut(), mut ours: impl FnMut() -> Result<()>) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..=ROUNDS {
        let start = Instant::now();
        peer();
        let middle = Instant::now();
        ours()?;
        times[1].push(middle.elapsed());
        times[0].push(middle - start);
    }
    let [peer, ours] = times.map(|mut times| {
        times[1..].sort();
        times[1 + ROUNDS / 2].as_secs_f64() * 1e3
    });
    println!(
        "| {name} | {peer:.3} ms | {ours:.3} ms | {:.2}× |",
        peer / ours
    );
    Ok(())
}

fn launches(raw: &Raw, stream: &Stream) -> Result<()> {
    const COUNT: usize = 1000;
    let (input, kernel) = ([1.0f32; 256], Kernel::wgsl(SAXPY, "main")?);
    let bound = raw.bind(SAXPY, 1f32.to_bits(), &input, input.len());
    let (x, mut y) = (stream.upload(&input)?, stream.zeros::<f32>(input.len())?);
    let mut launch = |count: usize, value: fn(usize) -> f32| {
        for at in 0..count {
            stream.launch(&kernel, Grid::threads(256), (value(at), &x, &mut y))?;
        }
        stream.sync()
    };
    let submit = |submissions: usize, each: usize| {
        (0..submissions).for_each(|_| raw.dispatch(&bound, [1; 3], each));
        raw.wait();
    };
    compare(
        "1,000 small launches; raw: one pass",
        || submit(1, COUNT),
        || launch(COUNT, |_| 1.0),
    )?;
    compare(
        "The same; raw: a submit for each",
        || submit(COUNT, 1),
        || launch(COUNT, |_| 1.0),
    )?;
    compare(
        "The same, each with another value; raw: one pass and one value",
        || submit(1, COUNT),
        || launch(COUNT, |at| (at % 2 * 2) as f32),
    )?;
    compare(
        "100 times one launch and a wait",
        || (0..100).for_each(|_| submit(1, 1)),
        || (0..100).try_for_each(|_| launch(1, |_| 1.0)),
    )?;
    let ours = stream.download(&y)?.wait()?;
    assert_eq!(
        raw.download(&bound.output),
        bytemuck::cast_slice::<_, u32>(&ours)
    );
    Ok(())
}

fn copies(raw: &Raw, stream: &Stream, bytes: usize) -> Result<()> {
    const REPEATS: usize = 10;
    let data: Vec<u8> = (0..bytes).map(|at| (at % 251) as u8).collect();
    let (mut theirs_back, mut ours_back) = (vec![1; bytes], vec![1; bytes]);
    let (raw_a, raw_b) = (raw.storage(bytes), raw.storage(bytes));
    let up = raw.buffer(bytes, Usages::MAP_WRITE | Usages::COPY_SRC);
    let down = raw.buffer(bytes, Usages::MAP_READ | Usages::COPY_DST);
    let (mut a, mut b) = (stream.zeros::<u8>(bytes)?, stream.zeros::<u8>(bytes)?);
    let mut pinned = stream.device().pinned::<u8>(bytes)?;
    let size = format!("{} MiB", bytes >> 20);

    compare(
        &format!("{size} from a slice; raw: `write_buffer`"),
        || {
            raw.queue.write_buffer(&raw_a, 0, &data);
            raw.queue.submit([]);
            raw.wait();
        },
        || stream.write(&data, &mut a).and_then(|()| stream.sync()),
    )?;
    let fill_and_copy = || {
        raw.map(&up, MapMode::Write);
        let view = up.get_mapped_range_mut(..);
        view.expect("it is mapped").copy_from_slice(&data);
        up.unmap();
        raw.copy(&up, &raw_a, 1);
        raw.wait();
    };
    compare(
        &format!("{size} from a slice; raw: a staging buffer that it keeps"),
        fill_and_copy,
        || stream.write(&data, &mut a).and_then(|()| stream.sync()),
    )?;
    compare(
        &format!("{size} written to pinned memory and copied; raw: to a `MAP_WRITE` buffer"),
        fill_and_copy,
        || {
            pinned.write()?.copy_from_slice(&data);
            stream.copy(&pinned, &mut a).and_then(|()| stream.sync())
        },
    )?;
    let on_the_device = || {
        raw.copy(&raw_a, &raw_b, REPEATS);
        raw.wait();
    };
    let name = format!("{REPEATS} × {size} on the device, shifted by a byte; raw: not shifted");
    compare(&name, on_the_device, || {
        (0..REPEATS).try_for_each(|_| stream.copy(a.slice(1..)?, b.slice_mut(..bytes - 1)?))?;
        stream.sync()
    })?;
    compare(
        &format!("{REPEATS} × {size} on the device"),
        on_the_device,
        || {
            (0..REPEATS).try_for_each(|_| stream.copy(&a, &mut b))?;
            stream.sync()
        },
    )?;
    compare(
        &format!("{size} to a slice"),
        || raw.read(&raw_b, &down, |bytes| theirs_back.copy_from_slice(bytes)),
        || stream.read(&b, &mut ours_back),
    )?;
    compare(
        &format!("{size} to pinned memory; raw: to a mapped buffer"),
        || raw.read(&raw_b, &down, |_| {}),
        || stream.copy(&b, &mut pinned).and_then(|()| stream.sync()),
    )?;
    compare(
        &format!("{size} from pinned memory; raw: from a filled `MAP_WRITE` buffer"),
        || {
            raw.copy(&up, &raw_a, 1);
            raw.wait();
        },
        || stream.copy(&pinned, &mut a).and_then(|()| stream.sync()),
    )?;
    let name = format!("{size} from pinned memory; raw: from a buffer in host memory");
    if let Some(raw) = Raw::with_host_buffers(&raw.device.adapter_info()) {
        let host = raw.buffer(
            bytes,
            Usages::MAP_READ | Usages::COPY_SRC | Usages::COPY_DST,
        );
        let to = raw.storage(bytes);
        raw.queue.write_buffer(&host, 0, &data);
        let copy = || {
            raw.copy(&host, &to, 1);
            raw.wait();
        };
        compare(&name, copy, || {
            stream.copy(&pinned, &mut a).and_then(|()| stream.sync())
        })?;
        assert!(bytemuck::cast_slice::<_, u8>(&raw.download(&to)) == data);
    } else {
        println!("| {name} | skipped: the adapter lacks `MAPPABLE_PRIMARY_BUFFERS` | | |");
    }
    assert!(theirs_back == data && ours_back == data && stream.download(&a)?.wait()? == data);
    Ok(())
}

fn launch(
    stream: &Stream,
    kernel: &Kernel,
    work: &Workload,
    grid: Grid,
    x: &Buffer<f32>,
    y: SliceMut<'_, u32>,
) -> Result<()> {
    let n = work.uniform;
    match work.name {
        "saxpy" => stream.launch(kernel, grid, (f32::from_bits(n), x, y.cast::<f32>()?)),
        "histogram" => stream.launch(kernel, grid, (n, x, y)),
        _ => stream.launch(kernel, grid, (n, x, y.cast::<f32>()?)),
    }
}

/// Ours writes to a slice that starts `skip` elements into its buffer, and runs `extra` idle
/// workgroups.
fn kernel(
    raw: &Raw,
    stream: &Stream,
    name: &str,
    work: &Workload,
    skip: usize,
    extra: u32,
) -> Result<()> {
    let grid = Grid::groups([work.groups[0] + extra, work.groups[1], work.groups[2]]);
    let launches = if work.name == "product" { 2 } else { 20 };
    // Raw wgpu's own way past its cap: fold the grid into two axes, and the index back into one.
    let (source, groups) = match work.groups {
        [x, 1, 1] if x > 65_535 => {
            let source = work.wgsl.replace("id.x", "(id.x + id.y * (32768u * 256u))");
            (source, [32_768, x.div_ceil(32_768), 1])
        }
        groups => (work.wgsl.to_owned(), groups),
    };
    let (input, kernel) = (work.input(), Kernel::wgsl(work.wgsl, "main")?);
    let bound = raw.bind(&source, work.uniform, &input, work.outputs);
    let (x, mut y) = (stream.upload(&input)?, stream.zeros(skip + work.outputs)?);
    compare(
        &format!("{launches} × {name}"),
        || {
            raw.dispatch(&bound, groups, launches);
            raw.wait();
        },
        || {
            (0..launches)
                .try_for_each(|_| launch(stream, &kernel, work, grid, &x, y.slice_mut(skip..)?))?;
            stream.sync()
        },
    )?;
    let ours = stream.download(y.slice(skip..)?)?.wait()?;
    work.assert_same(&raw.download(&bound.output), &ours);
    Ok(())
}

fn main() -> Result<()> {
    let device = match gpulane::wgpu::devices() {
        Ok(mut devices) => devices.swap_remove(0),
        Err(error) => {
            println!("skipped: {error}");
            return Ok(());
        }
    };
    let (stream, (raw_device, queue)) =
        (device.stream("bench")?, gpulane::wgpu::v31::raw(&device)?);
    let adapter = raw_device.adapter_info();
    let raw = Raw {
        device: raw_device,
        queue,
    };
    let is_gpu = device.info().kind == DeviceKind::Gpu;
    let (side, product_side) = if is_gpu { (8192, 2048) } else { (256, 64) };

    println!(
        "{}, {:?}, {} {}: the median of {ROUNDS} alternating rounds\n",
        adapter.name, adapter.backend, adapter.driver, adapter.driver_info
    );
    println!("| Work | Raw wgpu | gpulane | gpulane's speed |\n|---|---|---|---|");
    let chosen: Vec<_> = std::env::args()
        .skip(1)
        .filter(|it| !it.starts_with('-'))
        .collect();
    let wanted = |name: &str| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name);
    if wanted("launches") {
        launches(&raw, &stream)?;
    }
    if wanted("copies") {
        copies(&raw, &stream, if is_gpu { 256 << 20 } else { 4 << 20 })?;
    }
    if wanted("kernels") {
        let all = workload::all(side, product_side);
        all.iter()
            .try_for_each(|work| kernel(&raw, &stream, work.name, work, 0, 0))?;
        kernel(
            &raw,
            &stream,
            "saxpy into a slice at element 1; raw: at 0",
            &all[0],
            1,
            0,
        )?;
        let name = "saxpy over a prime number of workgroups; raw: three fewer";
        kernel(&raw, &stream, name, &all[0], 0, 3)?;
    }
    Ok(())
}
