//! The host's time for a call in gpulane and in CubeCL, in one run on one NVIDIA GPU.
//!
//! `cargo run --release --manifest-path benches/cubecl/Cargo.toml`

use std::hint::black_box;
use std::time::Instant;

use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;
use gpu_testkit::timing::{Outcome, compare, each};
use gpulane::{Grid, Kernel};

const LEN: usize = 256;
const CALLS: usize = 400;

const ADD: &str = "
    @group(0) @binding(0) var<storage> a: array<f32>;
    @group(0) @binding(1) var<storage> b: array<f32>;
    @group(0) @binding(2) var<storage, read_write> c: array<f32>;
    @compute @workgroup_size(256) fn add(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&c) { c[id.x] = a[id.x] + b[id.x]; }
    }";

#[cube(launch)]
fn add(a: &Array<f32>, b: &Array<f32>, c: &mut Array<f32>) {
    if ABSOLUTE_POS < c.len() {
        c[ABSOLUTE_POS] = a[ABSOLUTE_POS] + b[ABSOLUTE_POS];
    }
}

/// The time of each of `count` launches and of the wait after them. CubeCL launches on a thread of its
/// own, so a time with no wait would leave its work out.
fn launches(
    count: usize,
    mut launch: impl FnMut() -> Outcome,
    sync: impl Fn() -> Outcome,
) -> Outcome<f64> {
    let start = Instant::now();
    for _ in 0..CALLS / count {
        (0..count).try_for_each(|_| launch())?;
        sync()?;
    }
    Ok(start.elapsed().as_secs_f64() / CALLS as f64)
}

fn main() -> Outcome {
    let (stream, kernel) = (
        gpulane::cuda::devices()?[0].stream("main")?,
        Kernel::wgsl(ADD, "add")?,
    );
    let (a, b, mut c) = (
        stream.upload(&[1f32; LEN])?,
        stream.upload(&[2f32; LEN])?,
        stream.empty::<f32>(LEN)?,
    );
    let mut ours = || Ok(stream.launch(&kernel, Grid::threads(LEN), (&a, &b, &mut c))?);

    let client = CudaRuntime::client(&Default::default());
    let handles = [1.0, 2.0, 0.0].map(|it| client.create_from_slice(f32::as_bytes(&[it; LEN])));
    let theirs = || {
        // SAFETY: each has that many floats.
        let [a, b, c] = handles
            .clone()
            .map(|it| unsafe { ArrayArg::from_raw_parts(it, LEN) });
        add::launch::<CudaRuntime>(
            &client,
            CubeCount::Static(1, 1, 1),
            CubeDim::new_1d(LEN as u32),
            a,
            b,
            c,
        );
        Ok(())
    };
    let their_sync = || Ok(cubecl::future::block_on(client.sync())?);

    println!("{}", stream.device().info().name);
    for (title, count) in [("A launch among 400", CALLS), ("A launch and a wait", 1)] {
        compare(
            title,
            31,
            None,
            &mut [
                ("CubeCL", &mut || launches(count, theirs, their_sync)),
                ("gpulane", &mut || {
                    launches(count, &mut ours, || Ok(stream.sync()?))
                }),
            ],
        )?;
    }
    compare(
        "Allocating and dropping 1 MiB",
        31,
        None,
        &mut [
            ("CubeCL", &mut || {
                each(CALLS, || Ok(drop(black_box(client.empty(1 << 20)))))
            }),
            ("gpulane", &mut || {
                each(CALLS, || Ok(drop(black_box(stream.empty::<u8>(1 << 20)?))))
            }),
        ],
    )?;

    let sums = client.read_one(handles[2].clone())?;
    assert_eq!(f32::from_bytes(&sums), [3.0; LEN]);
    assert_eq!(stream.download(&c)?.wait()?, [3.0; LEN]);
    Ok(())
}
