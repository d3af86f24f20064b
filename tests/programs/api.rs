//! A tour of the public API, in the shapes that programs rely on.

use gpulane::mock::Mock;
use gpulane::{
    Buffer, Collective, CommunicatorOptions, Device, Error, ErrorKind, Event, Grid, Kernel,
    Mirrored, MirroredProduct, Pending, Pinned, Range, Reduce, Result, Slice, Span, Stream, Waits,
    range,
};
use libtest_mimic::Trial;

use crate::harness::{assert_error, needing_gpu, test, tests};

const SAXPY: &str = "
    @group(0) @binding(0) var<uniform> a: f32;
    @group(0) @binding(1) var<storage> x: array<f32>;
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&y) { y[id.x] += a * x[id.x]; }
    }";

struct Gains(Vec<f32>);

impl MirroredProduct for Gains {
    type OnDevice = Buffer<f32>;

    fn to_device(&self, stream: &Stream) -> Result<Buffer<f32>> {
        stream.upload(&self.0)
    }
}

const _: () = {
    const fn shared<T: Send + Sync + 'static>() {}
    const fn cloned<T: Clone + Send + Sync>() {}
    const fn copied<T: Copy + Send + Sync>() {}
    const fn key<T: Eq + std::hash::Hash>() {}
    shared::<(Buffer<f32>, Pinned<f32>, Pending<Vec<f32>>, Span)>();
    cloned::<(
        Device,
        Stream,
        Event,
        Error,
        Kernel,
        Collective,
        Mirrored<Gains>,
    )>();
    copied::<Slice<'_, f32>>();
    key::<Device>();
};

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![
        the_tour_runs_under_every_schedule,
        a_race_report_reads_like_a_compilers
    ];
    trials.push(needing_gpu(test("api::the_tour_runs_on_cuda", || {
        tour(&gpulane::cuda::devices()?)
    })));
    let with_gpu = tests![
        the_average_over_one_rank_is_the_whole_input,
        the_fewest_channels_can_be_set_alone
    ];
    trials.extend(with_gpu.into_iter().map(needing_gpu));
    trials
}

fn the_tour_runs_under_every_schedule() -> Result<()> {
    Mock::builder()
        .devices(2)
        .schedules(20)
        .check(|mock| tour(&mock.devices()?));
    Ok(())
}

fn tour(all: &[Device]) -> Result<()> {
    range!();
    let _guard = Range::new("tour");
    let device = all[0].with_waits(Waits::Inferred);
    let (stream, copies) = (device.stream("compute")?, device.stream("copies")?);

    let x: Buffer<f32> = stream.upload(&[1.0, 2.0, 3.0, 4.0])?;
    let mut y: Buffer<f32> = stream.zeros(4)?.named("y");
    stream.fill(&mut y, 1.0)?;
    stream.write(&[5.0, 6.0], y.slice_mut(2..4)?)?;
    stream.copy(x.slice(..1)?, y.slice_mut(1..2)?)?;
    assert_eq!(stream.download(&y)?.wait()?, [1.0, 1.0, 5.0, 6.0]);
    let [left, mut right] = y.disjoint_mut([0..2, 2..4])?;
    stream.copy(&left, &mut right)?;
    assert_eq!(stream.download(&y)?.wait()?, [1.0; 4]);

    let mut staging: Pinned<f32> = device.pinned(4)?;
    assert_eq!(*staging.read()?, [0.0; 4]);
    staging.write()?.fill(2.0);
    copies.copy(&staging, &mut y)?;
    let copied = copies.record()?;
    stream.wait(&copied)?;

    let saxpy = Kernel::wgsl(SAXPY, "main")?;
    let gains = Mirrored::new(Gains(vec![100.0; 4]));
    let start = stream.timestamp()?;
    stream.launch(&saxpy, Grid::threads(4), (2.0f32, &x, &mut y))?;
    stream.launch(
        &saxpy,
        Grid::groups([1, 1, 1]),
        (1.0f32, gains.get(&stream)?, &mut y),
    )?;
    assert!(!stream.timestamp()?.since(&start)?.is_zero() && copied.is_done()?);
    assert_eq!(stream.download(&y)?.wait()?, [104.0, 106.0, 108.0, 110.0]);

    let queue = |rank: &Collective| {
        let stream = rank.device().stream("reduce")?;
        let mut both = stream.upload(&[1.0, rank.rank() as f32 + 7.0])?;
        rank.tagged("gradients")
            .all_reduce(&stream, both.slice_mut(..1)?, Reduce::Sum)?;
        rank.broadcast(&stream, both.slice_mut(1..)?, 0)?;
        stream.download(&both)
    };
    let results = Collective::local(all)?
        .iter()
        .map(queue)
        .collect::<Result<Vec<_>>>()?;
    results.into_iter().try_for_each(|both| {
        both.wait()
            .map(|both| assert_eq!(both, [all.len() as f32, 7.0]))
    })
}

fn the_average_over_one_rank_is_the_whole_input() -> Result<()> {
    let world = Collective::local(&gpulane::cuda::devices()?[..1])?.remove(0);
    let stream = world.device().stream("main")?;
    for len in [4097, 262_175] {
        let x = stream.upload(&vec![3f32; len])?;
        let (mut all, mut share) = (stream.zeros::<f32>(len)?, stream.zeros::<f32>(len)?);
        world.all_reduce_into(&stream, &x, &mut all, Reduce::Average)?;
        world.reduce_scatter_into(&stream, &x, &mut share, Reduce::Average)?;
        for y in [all, share] {
            let values = stream.download(&y)?.wait()?;
            assert_eq!(values.iter().filter(|&&value| value == 3.0).count(), len);
        }
    }
    Ok(())
}

fn the_fewest_channels_can_be_set_alone() -> Result<()> {
    let mut options = CommunicatorOptions::default();
    options.min_channels = Some(2);
    let world = Collective::connect(&gpulane::cuda::devices()?[..1], &options)?.remove(0);
    let stream = world.device().stream("main")?;
    world.barrier(&stream)?;
    stream.sync()
}

fn a_race_report_reads_like_a_compilers() -> Result<()> {
    let device = Mock::builder()
        .build()
        .device(0)?
        .with_waits(Waits::Explicit);
    let (compute, copies) = (device.stream("compute")?, device.stream("copies")?);
    let (mut x, mut y) = (
        copies.empty::<f32>(8)?.named("activations"),
        compute.zeros::<f32>(8)?,
    );
    let (saxpy, grid) = (Kernel::wgsl(SAXPY, "main")?, Grid::threads(8));
    let line = line!() + 1;
    copies.fill(x.slice_mut(2..6)?, 1.0)?;
    let outcome = compute.launch(&saxpy, grid, (2.0f32, &x, &mut y));
    let report = format!(
        "race on buffer \"activations\", elements 2..6\n  \
         read    by kernel `main`  on stream \"compute\"  at {file}:{next}\n  \
         written by fill           on stream \"copies\"   at {file}:{line}\n\
         nothing orders the write before the read\n\
         help: record an event on \"copies\" after line {line} and wait for it on \"compute\"",
        file = file!(),
        next = line + 1,
    );
    assert_error(outcome, ErrorKind::Race, &[&report]);
    Ok(())
}
