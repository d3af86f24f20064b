//! The virtual clock, the trace and the inferred waits.

use std::time::Duration;

use gpu_core::{Grid, Result, Waits};
use gpu_mock::{Builder, Link, Mock, OperationKind, Schedule};

use crate::kernels::{double, effect};
use crate::next_line;

const MS: Duration = Duration::from_millis(1);

/// A chunk of 1,000 elements takes 2 ms to upload and 3 ms to double.
fn pipeline() -> Builder {
    Mock::builder()
        .waits(Waits::Inferred)
        .bandwidth(Link::Upload, 2e6)
        .kernel_time("double", 3 * MS)
}

fn run_pipeline(mock: &Mock, slots: usize) -> Result<Duration> {
    let (device, kernel) = (mock.device(0)?, double());
    let (copies, compute) = (device.stream("copies")?, device.stream("compute")?);
    let host = device.pinned::<u32>(1000)?;
    let mut inputs = (0..slots)
        .map(|_| copies.empty::<u32>(1000))
        .collect::<Result<Vec<_>>>()?;
    let mut output = compute.empty::<u32>(1000)?;
    let start = compute.timestamp()?;
    for chunk in 0..4 {
        copies.copy(&host, &mut inputs[chunk % slots])?;
        compute.launch(
            &kernel,
            Grid::threads(1000),
            (&inputs[chunk % slots], &mut output),
        )?;
    }
    compute.timestamp()?.since(&start)
}

#[test]
fn two_slots_overlap_copies_with_kernels_and_one_does_not_under_any_schedule() {
    for (slots, total, overlap) in [(1, 20 * MS, false), (2, 14 * MS, true)] {
        pipeline().schedules(30).check(|mock| {
            assert_eq!(run_pipeline(mock, slots)?, total, "{}", mock.trace());
            assert_eq!(mock.now(), total);
            let trace = mock.trace();
            let overlapped = trace
                .copies(Link::Upload)
                .any(|copy| trace.kernels("double").any(|kernel| copy.overlaps(kernel)));
            assert_eq!(overlapped, overlap);
            Ok(())
        });
    }
}

#[test]
fn kernels_share_a_device_but_not_two() -> Result<()> {
    let kernel = effect("work", || ());
    for (second, expected) in [(0, 1280), (1, 768)] {
        let mock = Mock::builder()
            .devices(2)
            .kernel_cost("work", Duration::from_micros)
            .build();
        let (a, b) = (
            mock.device(0)?.stream("a")?,
            mock.device(second)?.stream("b")?,
        );
        a.launch(&kernel, Grid::groups([2, 1, 1]), ())?;
        b.launch(&kernel, Grid::groups([1, 3, 1]), ())?;
        b.sync()?;
        assert_eq!(mock.now(), Duration::from_micros(expected));
    }
    Ok(())
}

#[test]
fn each_link_has_its_own_latency_and_bandwidth() -> Result<()> {
    let links = [Link::Upload, Link::Local, Link::Peer, Link::Download];
    let set = |builder: Builder, (link, n)| {
        builder
            .latency(link, n * MS)
            .bandwidth(link, 1e3 / f64::from(n))
    };
    let mock = links
        .into_iter()
        .zip([1, 2, 4, 8])
        .fold(Mock::builder().devices(2), set)
        .build();
    let (stream, far) = (
        mock.device(0)?.stream("main")?,
        mock.device(1)?.stream("far")?,
    );
    let (x, mut y, mut z) = (
        stream.upload(&[0u8; 10])?,
        stream.empty::<u8>(10)?,
        far.empty::<u8>(10)?,
    );
    stream.copy(&x, &mut y)?;
    stream.copy(&y, &mut z)?;
    stream.download(&y)?.wait()?;
    let found: Vec<_> = mock
        .trace()
        .iter()
        .map(|op| (op.kind.clone(), op.duration()))
        .collect();
    let expected = links
        .into_iter()
        .zip([11, 22, 44, 88])
        .map(|(link, n)| (OperationKind::Copy(link), n * MS));
    assert_eq!(found, expected.collect::<Vec<_>>());
    Ok(())
}

#[test]
fn threads_wait_side_by_side_on_one_clock() {
    let kernel = effect("work", || ());
    Mock::builder()
        .devices(3)
        .default_kernel_time(4 * MS)
        .schedules(20)
        .check(|mock| {
            let step = |index: usize| -> Result<Duration> {
                let stream = mock.device(index)?.stream("main")?;
                mock.sleep(index as u32 * MS);
                for _ in 0..3 {
                    stream.launch(&kernel, Grid::threads(1), ())?;
                    stream.sync()?;
                }
                Ok(mock.now())
            };
            let ends = mock.scope(|scope| {
                [0, 1, 2]
                    .map(|index| scope.spawn(move || step(index)))
                    .map(|thread| thread.join().unwrap())
            });
            assert_eq!(ends, [12 * MS, 13 * MS, 14 * MS]);
            Ok(())
        });
}

#[test]
fn the_trace_keeps_the_latest_operations_with_their_lines() -> Result<()> {
    let mock = Mock::builder().trace_limit(2).build();
    let stream = mock.device(0)?.stream("main")?;
    let mut x = stream.upload(&[0u8; 8])?;
    let line = next_line();
    (1..=3).try_for_each(|len| stream.fill(x.slice_mut(..len)?, 1))?;
    let trace = mock.trace();
    assert_eq!((trace.omitted(), trace[0].bytes, trace[1].bytes), (2, 2, 3));
    assert!(
        trace
            .to_string()
            .ends_with(&format!("mock:0 \"main\"  fill, 3 bytes, at {line}\n")),
        "{trace}"
    );
    Ok(())
}

#[test]
fn inferred_waits_are_listed_by_their_lines_and_explicit_ones_are_not() -> Result<()> {
    let mock = Mock::builder()
        .schedule(Schedule::Latest)
        .waits(Waits::Inferred)
        .build();
    let (a, b) = (mock.device(0)?.stream("a")?, mock.device(0)?.stream("b")?);
    let (mut x, mut y, mut expected) = (a.empty::<u8>(4)?, b.empty::<u8>(4)?, String::new());
    for _ in 0..3 {
        let written = next_line();
        a.fill(&mut x, 1)?;
        let read = next_line();
        b.copy(&x, &mut y)?;
        a.wait(&b.record()?)?;
        expected = format!("{read} on stream \"b\" waits for {written} on stream \"a\" (3 times)");
    }
    assert_eq!(
        mock.inferred_waits()
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>(),
        [expected]
    );
    Ok(())
}

#[test]
fn foreign_code_is_ordered_and_traced_but_gets_no_handles() -> Result<()> {
    let mock = Mock::builder()
        .schedule(Schedule::Latest)
        .waits(Waits::Inferred)
        .build();
    let (a, b) = (mock.device(0)?.stream("a")?, mock.device(0)?.stream("b")?);
    let mut x = a.upload(&[4u8])?;
    // SAFETY: the closure queues nothing.
    assert!(unsafe { b.external((&mut x,), |raw| Ok(raw.stream().is_err())) }?);
    assert_eq!(a.download(&x)?.wait()?, [4]);
    assert_eq!(
        (&mock.trace()[1].kind, mock.inferred_waits().len()),
        (&OperationKind::External, 2)
    );
    Ok(())
}
