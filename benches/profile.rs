//! What a profile costs: a range beside a launch, and a step with `report` beside one without.
//!
//! `cargo bench --bench profile`. With `GPULANE_LIBCUPTI=none` it measures timed events.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use gpulane::profile::Profiler;
use gpulane::{Buffer, Grid, Kernel, Result, Stream, range};

const SOURCE: &str = "
    @group(0) @binding(0) var<uniform> rounds: u32;
    @group(0) @binding(1) var<storage> x: array<f32>;
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;

    @compute @workgroup_size(256)
    fn iterate(@builtin(global_invocation_id) id: vec3u) {
        var value = y[id.x];
        for (var round = 0u; round < rounds; round++) { value = fma(value, 0.5, 1.0); }
        y[id.x] = value + x[id.x];
    }

    @compute @workgroup_size(256)
    fn stream(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
        for (var round = 0u; round < rounds; round++) {
            let at = id.x + round * groups.x * 256u;
            y[at] += 2.0 * x[at];
        }
    }";

const BATCHES: usize = 9;
const ELEMENTS: usize = 1 << 26;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The seconds for each of `calls` calls.
fn each(calls: usize, call: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..calls).try_for_each(call)?;
    Ok(start.elapsed().as_secs_f64() / calls as f64)
}

struct Rig {
    stream: Stream,
    x: Buffer<f32>,
    y: Buffer<f32>,
}

/// A kernel with its workgroups and its rounds.
type Launch<'a> = (&'a Kernel, u32, u32);

/// The workgroups and the rounds for an amount of work.
type Shape<'a> = &'a dyn Fn(u32) -> (u32, u32);

impl Rig {
    /// The seconds for each launch: on the host, and until all have run.
    fn step(&mut self, (kernel, groups, rounds): Launch<'_>, launches: usize) -> Result<[f64; 2]> {
        let (start, grid) = (Instant::now(), Grid::groups([groups, 1, 1]));
        let host = each(launches, |_| {
            range!("kernel");
            self.stream
                .launch(kernel, grid, (rounds, &self.x, &mut self.y))
        })?;
        self.stream.sync()?;
        Ok([host, start.elapsed().as_secs_f64() / launches as f64])
    }

    /// The medians of `step` with no profile and with `report`, taken in turn.
    fn compare(&mut self, launch: Launch<'_>, launches: usize, figure: usize) -> Result<[f64; 2]> {
        let mut times = [Vec::new(), Vec::new()];
        for batch in 0..2 * BATCHES {
            let profiled = batch % 2 == 1;
            let profiler = profiled
                .then(|| Profiler::start(&"report".parse()?))
                .transpose()?;
            self.step(launch, 20)?;
            times[usize::from(profiled)].push(self.step(launch, launches)?[figure]);
            if let Some(profile) = profiler.map(Profiler::stop) {
                assert_eq!(
                    (profile.root().total.launches, profile.dropped_records()),
                    (20 + launches as u64, 0)
                );
            }
        }
        Ok(times.map(median))
    }
}

/// The seconds for one range, on the slowest of `threads` that open them at once.
fn ranges(options: &str, threads: usize, calls: usize, open: fn(usize)) -> Result<f64> {
    let batch = |_| {
        let (profiler, ready) = (Profiler::start(&options.parse()?)?, Barrier::new(threads));
        let work = || {
            range!("outer");
            ready.wait();
            each(calls, |call| {
                open(black_box(call));
                Ok(())
            })
        };
        let slowest = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
            let mut times = threads.into_iter().map(|thread| thread.join().unwrap());
            times.try_fold(0.0, |slowest, time| time.map(|time| time.max(slowest)))
        });
        let recorded: u64 = profiler.stop().ranges()[2..]
            .iter()
            .map(|range| range.calls)
            .sum();
        assert_eq!(recorded, (threads * calls) as u64);
        slowest
    };
    Ok(median((0..BATCHES).map(batch).collect::<Result<_>>()?))
}

fn main() -> Result<()> {
    let stream = gpulane::default_device()?.stream("main")?;
    println!("{}, median of {BATCHES}", stream.device().info().name);
    let (x, y) = (stream.zeros(ELEMENTS)?, stream.zeros(ELEMENTS)?);
    let mut rig = Rig { stream, x, y };
    let (iterate, streaming) = (
        Kernel::wgsl(SOURCE, "iterate")?,
        Kernel::wgsl(SOURCE, "stream")?,
    );

    let [launch, profiled] = rig.compare((&iterate, 1, 0), 500, 0)?;
    println!(
        "\na launch, on the host: {:.2} us; with `report`: {:.2} us",
        launch * 1e6,
        profiled * 1e6
    );

    let constant: fn(usize) = |_| {
        range!("inner");
    };
    let function: fn(usize) = |_| {
        range!();
    };
    let formatted: fn(usize) = |call| {
        range!("layer {}", call % 4);
    };
    for (what, options, calls, open) in [
        ("a range", "report", 200_000, constant),
        (
            "a range named for its function",
            "report",
            200_000,
            function,
        ),
        (
            "a range with a formatted name",
            "report",
            200_000,
            formatted,
        ),
        (
            "a range that goes in the timeline",
            "trace=unused",
            5_000,
            constant,
        ),
    ] {
        for threads in [1, 8] {
            let time = ranges(options, threads, calls, open)?;
            let (time, share) = (time * 1e9, 100.0 * time / launch);
            println!("{what:36} on {threads} thread(s) {time:7.1} ns {share:6.2}% of a launch");
        }
    }

    println!("\na step of 100 kernels of about 100 us, each in a range");
    let most = (ELEMENTS / 256) as u32;
    let shapes: [(&str, Shape<'_>, &Kernel); 3] = [
        ("arithmetic", &|size| (1024, size), &iterate),
        (
            "memory, 16 elements a thread",
            &|size| (size.min(most) / 16, 16),
            &streaming,
        ),
        (
            "memory, 1 element a thread",
            &|size| (size.min(most), 1),
            &streaming,
        ),
    ];
    for (what, shape, kernel) in shapes {
        let launch = |size| (kernel, shape(size).0, shape(size).1);
        let mut size = 50_000;
        for _ in 0..4 {
            size = ((f64::from(size) * 100e-6 / rig.step(launch(size), 20)?[1]) as u32).max(16);
        }
        let [plain, profiled] = rig.compare(launch(size), 100, 1)?.map(|time| time * 1e6);
        let (groups, ratio) = (shape(size).0, profiled / plain);
        println!(
            "{what:30} {groups:7} workgroups {plain:7.2} us; with `report` {profiled:7.2} us {ratio:6.3}x"
        );
    }
    Ok(())
}
