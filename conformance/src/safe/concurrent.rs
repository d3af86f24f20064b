//! Concurrent views.

use gpu_core::{Capability, DeviceKind, ErrorKind, Grid, Kernel, Run, Strided, Waits};

use crate::Subject;
use crate::check::{Check, Stop, refused, same};
use crate::lab::{Lab, POLICIES, fetch};

cases! {
    O7: a_stream_uses_a_view_while_another_that_has_all_of_it_is_held,
        a_view_counts_as_a_write_against_all_else,
        each_stream_of_a_view_waits_for_the_work_before_it,
        two_streams_add_to_one_histogram,
        an_owned_view_is_shared_by_threads_and_gives_its_buffer_back,
        replays_keep_the_view_that_they_were_captured_with,
        replays_on_one_stream_stay_whole_within_a_view,
        a_long_read_of_a_view_is_one_call_to_its_stream,
        a_call_may_not_write_what_its_other_arguments_have,
        native_code_takes_a_view_only_if_it_is_declared_for_one,
        an_index_that_another_stream_changes_stays_in_bounds,
        a_backend_that_takes_no_races_has_the_accesses_ordered;
}

const BUMP: &str = "
@group(0) @binding(0) var<uniform> range: vec2u;
@group(0) @binding(1) var<storage, read_write> x: array<u32>;
@compute @workgroup_size(8)
fn bump(@builtin(global_invocation_id) id: vec3u) {
    if range.x + id.x < range.y { x[range.x + id.x] += 1u; }
}";

/// `(range, x)`: adds 1 to those elements.
fn bump(lab: &Lab) -> Check<Kernel> {
    lab.require(Capability::Wgsl)?;
    Ok(Kernel::wgsl(BUMP, "bump")?)
}

fn a_stream_uses_a_view_while_another_that_has_all_of_it_is_held(lab: &Lab) -> Check {
    lab.require(Capability::ConcurrentViews)?;
    let bump = bump(lab)?;
    for waits in POLICIES {
        let [a, b] = lab.streams(waits)?;
        let mut cache = a.upload(&[1u32, 2, 3, 4])?;
        a.sync()?;
        let (both, hold) = (cache.concurrent(), a.hold()?);
        a.launch(&bump, Grid::threads(2), ([0u32, 2], both))?;
        b.fill(both.slice(3..)?, 9)?;
        same(&fetch(&b, both.slice(2..)?)?, &[3, 9])?;
        drop(hold);
        same(&fetch(&a, &cache)?, &[2, 3, 3, 9])?;
    }
    Ok(())
}

fn a_view_counts_as_a_write_against_all_else(lab: &Lab) -> Check {
    let ([a, b], race) = (lab.streams(Waits::Explicit)?, ErrorKind::Race);
    let (mut x, mut out) = (a.upload(&[1u32; 4])?.named("x"), a.zeros::<u32>(2)?);
    a.sync()?;
    a.copy(x.slice(..2)?, &mut out)?;
    let words = ["\"x\", elements 0..2", "counts as a write"];
    refused(b.download(x.concurrent()), race, &words)?;
    a.sync()?;
    a.copy(x.concurrent().slice(..2)?, &mut out)?;
    refused(b.download(&x), race, &words)?;
    refused(b.download(x.concurrent()), race, &words)?;
    same(&fetch(&b, x.slice(2..)?)?, &[1, 1])?;
    b.wait(&a.record()?)?;
    same(&fetch(&b, &x)?, &[1; 4])
}

fn each_stream_of_a_view_waits_for_the_work_before_it(lab: &Lab) -> Check {
    let [a, b, c] = lab.streams(Waits::Inferred)?;
    let (mut x, mut seen) = (a.empty::<u32>(2)?, a.empty::<u32>(2)?);
    for step in 1..=4 {
        // The writer goes through a view of its own in every other step.
        match step % 2 {
            0 => lab.slow_fill(&a, &mut x, step)?,
            _ => lab.slow_fill(&a, x.concurrent(), step)?,
        }
        let both = x.concurrent();
        b.copy(both, &mut seen)?;
        same(&fetch(&c, both)?, &[step; 2])?;
    }
    same(&fetch(&a, &seen)?, &[4; 2])
}

fn two_streams_add_to_one_histogram(lab: &Lab) -> Check {
    const COUNT: &str = "
        @group(0) @binding(0) var<storage, read_write> bins: array<atomic<u32>>;
        @compute @workgroup_size(64)
        fn count(@builtin(global_invocation_id) id: vec3u) { atomicAdd(&bins[id.x % 4u], 1u); }";
    lab.require(Capability::Wgsl)?;
    let (count, [a, b]) = (Kernel::wgsl(COUNT, "count")?, lab.streams(Waits::Explicit)?);
    let mut bins = a.zeros::<u32>(4)?;
    b.wait(&a.record()?)?;
    let both = bins.concurrent();
    for stream in [&a, &b].repeat(10) {
        stream.launch(&count, Grid::threads(256), (both,))?;
    }
    a.wait(&b.record()?)?;
    same(&fetch(&a, &bins)?, &[20 * 64; 4])
}

fn an_owned_view_is_shared_by_threads_and_gives_its_buffer_back(lab: &Lab) -> Check {
    let (bump, streams) = (bump(lab)?, lab.streams::<3>(Waits::Explicit)?);
    let x = streams[0].zeros::<u32>(6)?.into_concurrent();
    streams[0].sync()?;
    let shared = x.clone();
    refused(
        x.clone().into_buffer(),
        ErrorKind::InvalidArgument,
        &["clones"],
    )?;
    lab.host.threads(3, move |at| {
        let range = [2 * at as u32, 2 * at as u32 + 2];
        for _ in 0..=at {
            streams[at].launch(&bump, Grid::threads(2), (range, &shared))?;
        }
        Ok(streams[at].sync()?)
    })?;
    same(
        &fetch(&lab.stream()?, &x.into_buffer()?)?,
        &[1, 1, 2, 2, 3, 3],
    )
}

fn replays_keep_the_view_that_they_were_captured_with(lab: &Lab) -> Check {
    lab.require(Capability::ConcurrentViews)?;
    let (bump, [a, b]) = (bump(lab)?, lab.streams(Waits::Explicit)?);
    let mut x = a.zeros::<u32>(4)?;
    a.sync()?;
    let both = x.concurrent();
    let step = a.capture(|s| {
        s.launch(&bump, Grid::threads(2), ([0u32, 2], both))?;
        s.launch(&bump, Grid::threads(1), ([1u32, 2], both))
    })?;
    let hold = a.hold()?;
    a.replay(&step)?;
    b.fill(both.slice(2..)?, 7)?;
    b.sync()?;
    refused(b.download(&x), ErrorKind::Race, &[])?;
    drop(hold);
    same(&fetch(&a, &x)?, &[1, 2, 7, 7])
}

fn replays_on_one_stream_stay_whole_within_a_view(lab: &Lab) -> Check {
    lab.require(Capability::ConcurrentViews)?;
    let (bump, stream) = (bump(lab)?, lab.stream()?);
    let x = stream.zeros::<u32>(2)?.into_concurrent();
    // The events cut it into several commands.
    let count = stream.capture(|s| {
        s.copy(x.slice(..1)?, x.slice(1..)?)?;
        s.wait(&s.record()?)?;
        s.launch(&bump, Grid::threads(1), ([1u32, 2], &x))?;
        s.wait(&s.record()?)?;
        s.copy(x.slice(1..)?, x.slice(..1)?)
    })?;
    let shared = stream.clone();
    let replay = move |_| Ok((0..300).try_for_each(|_| shared.replay(&count))?);
    lab.host.threads(2, replay)?;
    same(&fetch(&stream, &x)?, &[600, 600])
}

fn a_long_read_of_a_view_is_one_call_to_its_stream(lab: &Lab) -> Check {
    const LEN: usize = 70_000;
    lab.require(Capability::ConcurrentViews)?;
    let stream = lab.stream()?;
    let x = stream.zeros::<u32>(LEN)?.into_concurrent();
    // So a read takes several chunks.
    lab.device().pinned_pool().set_limit(Some(128 << 10));
    lab.host.threads(2, move |thread| {
        let mut values = vec![0; LEN];
        for round in 0..20 {
            match thread {
                0 => (0..8).try_for_each(|k| stream.fill(&x, 8 * round + k))?,
                _ => stream.read(&x, &mut values)?,
            }
            ensure!(
                values[0] == values[LEN - 1],
                "a fill came between the parts of a read"
            );
        }
        Ok(())
    })?;
    Ok(())
}

fn a_call_may_not_write_what_its_other_arguments_have(lab: &Lab) -> Check {
    let (stream, kind) = (lab.stream()?, ErrorKind::InvalidArgument);
    let mut x = stream.upload(&[1u32, 2, 3, 4, 5, 6])?.named("x");
    let both = x.concurrent();
    let (left, right, words) = (both.slice(..4)?, both.slice(2..)?, ["2..4", "\"x\""]);
    refused(stream.copy(left, right), kind, &words)?;
    let column = Strided::new(2, 1).source_pitch(2).destination_pitch(2);
    refused(stream.copy_2d(left, right, column), kind, &["2..3"])?;
    let run = |from, to| Run { from, to, len: 1 };
    refused(
        stream.copy_many(left, right, &[run(0, 0), run(2, 3)]),
        kind,
        &["from: 2"],
    )?;
    // SAFETY: it queues nothing.
    let external = unsafe { stream.external((left, right), |_| Ok(())) };
    refused(external, kind, &words)?;
    same(&fetch(&stream, both)?, &[1, 2, 3, 4, 5, 6])?;

    // Rows and runs may lie between each other.
    stream.copy_2d(both, both.slice(1..)?, column)?;
    stream.copy_many(both, both, &[run(5, 0), run(1, 4)])?;
    same(&fetch(&stream, both)?, &[6, 1, 3, 3, 1, 6])?;
    let mix = &lab.kernels()?.mix;
    refused(
        stream.launch(mix, Grid::threads(4), (1u32, left, right)),
        kind,
        &words,
    )
    .map(drop)
}

fn native_code_takes_a_view_only_if_it_is_declared_for_one(lab: &Lab) -> Check {
    let (stream, kernels) = (lab.stream()?, lab.kernels()?);
    let mut x = stream.upload(&[1u32, 2, 3, 4])?;
    let both = x.concurrent();
    let undeclared = stream.launch(&kernels.place, Grid::threads(1), (both,));
    refused(
        undeclared,
        ErrorKind::InvalidArgument,
        &["`out`", "`concurrent`"],
    )?;
    let halves = (10u32, both.slice(..2)?, both.slice(2..)?);
    stream.launch(&kernels.mix, Grid::threads(2), halves)?;
    same(&fetch(&stream, &x)?, &[1, 2, 31, 42])
}

fn an_index_that_another_stream_changes_stays_in_bounds(lab: &Lab) -> Check {
    const SCATTER: &str = "
        @group(0) @binding(0) var<storage> index: array<u32>;
        @group(0) @binding(1) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(64)
        fn scatter(@builtin(local_invocation_index) me: u32) {
            for (var round = 0u; round < 2000u; round++) { out[index[(me + round) % 64u]] = 1u; }
        }";
    lab.require(Capability::Wgsl)?;
    if lab.device().info().kind == DeviceKind::Simulated {
        return Err(Stop::Unsupported("a simulator reports this race".into()));
    }
    let (scatter, [a, b]) = (
        Kernel::wgsl(SCATTER, "scatter")?,
        lab.streams(Waits::Inferred)?,
    );
    let (mut index, mut out) = (a.zeros::<u32>(64)?, a.zeros::<u32>(128)?);
    let index = index.concurrent();
    for _ in 0..8 {
        a.launch(&scatter, Grid::threads(64), (index, out.slice_mut(..64)?))?;
        for value in [100, 3].repeat(8) {
            b.fill(index, value)?;
        }
    }
    same(&fetch(&a, out.slice(64..)?)?, &[0; 64])
}

fn a_backend_that_takes_no_races_has_the_accesses_ordered(subject: &Subject) -> Check {
    let lab = Lab::<1>::plain(subject)?;
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut x = a.empty::<u32>(4)?;
    let both = x.concurrent();
    lab.slow_fill(&a, both, 1)?;
    b.fill(both.slice(2..)?, 2)?;
    same(&fetch(&b, both)?, &[1, 1, 2, 2])
}
