//! When work runs.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use gpu_core::{Capability, Grid, Result, Waits};
use gpu_mock::{Mock, Schedule};

use crate::kernels::{double, effect, wgsl};

fn counter() -> (gpu_core::Kernel, impl Fn() -> usize) {
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let kernel = effect("count", move || _ = counted.fetch_add(1, Ordering::Relaxed));
    (kernel, move || runs.load(Ordering::Relaxed))
}

#[test]
fn data_crosses_streams_kernels_and_devices_under_every_schedule() {
    let (double, increment) = (double(), wgsl("y[i] = x[i] + 1u;"));
    let program = |mock: &Mock| {
        let (first, second) = (mock.device(0)?, mock.device(1)?);
        let (a, b, c) = (first.stream("a")?, first.stream("b")?, second.stream("c")?);
        let x = a.upload(&[1u32, 2, 3, 4])?;
        let (mut y, mut z, mut far) = (b.empty::<u32>(4)?, a.empty::<u32>(4)?, c.empty::<u32>(4)?);
        b.launch(&double, Grid::threads(4), (&x, &mut y))?;
        a.launch(&increment, Grid::threads(4), (&y, &mut z))?;
        c.copy(&z, &mut far)?;
        b.fill(&mut z, 0)?;
        assert_eq!(c.download(&far)?.wait()?, [3, 5, 7, 9]);
        Ok(())
    };
    let builder = Mock::builder().devices(2).waits(Waits::Inferred);
    builder.clone().check(program);
    builder
        .without(Capability::PeerCopies)
        .without(Capability::PeerWaits)
        .check(program);
}

#[test]
fn the_latest_schedule_runs_only_what_is_waited_for_and_the_earliest_runs_all_at_once() -> Result<()>
{
    for (schedule, expected) in [
        (Schedule::Latest, [0, 1, 3]),
        (Schedule::Earliest, [3, 3, 3]),
    ] {
        let ((kernel, runs), device) = (
            counter(),
            Mock::builder().schedule(schedule).build().device(0)?,
        );
        let (a, b) = (device.stream("a")?, device.stream("b")?);
        b.launch(&kernel, Grid::threads(1), ())?;
        a.launch(&kernel, Grid::threads(1), ())?;
        let first = a.record()?;
        a.launch(&kernel, Grid::threads(1), ())?;
        assert_eq!(first.is_done()?, schedule == Schedule::Earliest);
        let queued = runs();
        first.wait()?;
        let waited = runs();
        a.sync()?;
        b.sync()?;
        assert_eq!([queued, waited, runs()], expected);
    }
    Ok(())
}

#[test]
fn a_seed_fixes_the_order_of_streams_and_seeds_reach_every_order() -> Result<()> {
    let order = |seed| -> Result<String> {
        let (log, device) = (
            Arc::new(Mutex::new(String::new())),
            Mock::builder().seed(seed).build().device(0)?,
        );
        let streams = [device.stream("a")?, device.stream("b")?];
        for (stream, letter) in [(0, 'a'), (0, 'A'), (1, 'b'), (1, 'B')] {
            let log = log.clone();
            streams[stream].launch(
                &effect("log", move || log.lock().unwrap().push(letter)),
                Grid::threads(1),
                (),
            )?;
        }
        streams.iter().try_for_each(|stream| stream.sync())?;
        Ok(log.lock().unwrap().clone())
    };
    let orders = (0..300).map(order).collect::<Result<Vec<_>>>()?;
    assert_eq!(orders, (0..300).map(order).collect::<Result<Vec<_>>>()?);
    let distinct: HashSet<_> = orders.iter().map(String::as_str).collect();
    assert_eq!(
        distinct,
        ["aAbB", "abAB", "abBA", "baAB", "baBA", "bBaA"].into()
    );
    Ok(())
}

#[test]
fn a_loop_on_is_done_ends_even_if_it_keeps_queuing() {
    let (kernel, _) = counter();
    Mock::builder().schedules(10).check(|mock| {
        let stream = mock.device(0)?.stream("main")?;
        for busy in [false, true] {
            stream.launch(&kernel, Grid::threads(1), ())?;
            stream.host_fn(|| Ok(()))?;
            stream.launch(&kernel, Grid::threads(1), ())?;
            let (event, mut polls) = (stream.record()?, 0);
            while !event.is_done()? {
                polls += 1;
                assert!(polls < 2_000);
                if busy {
                    stream.launch(&kernel, Grid::threads(1), ())?;
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_program_that_never_waits_stays_a_bounded_way_ahead() -> Result<()> {
    let (kernel, runs) = counter();
    let device = Mock::builder()
        .schedule(Schedule::Latest)
        .waits(Waits::Inferred)
        .build()
        .device(0)?;
    let (a, b) = (device.stream("a")?, device.stream("b")?);
    let mut sink = b.empty::<u8>(1 << 20)?;
    for _ in 0..3_000 {
        b.copy(&a.zeros::<u8>(1 << 20)?, &mut sink)?;
        a.launch(&kernel, Grid::threads(1), ())?;
    }
    assert!((2_000..3_000).contains(&runs()), "{}", runs());
    assert!(
        device.pool().stats().reserved < 300 << 20,
        "{:?}",
        device.pool().stats()
    );
    Ok(())
}

#[test]
fn a_future_completes_under_a_plain_executor() {
    let program = |mock: &Mock| {
        let stream = mock.device(0)?.stream("main")?;
        let x = stream.upload(&[5u8])?;
        stream.host_fn(|| Ok(()))?;
        assert_eq!(pollster::block_on(stream.download(&x)?)?, [5]);
        Ok(())
    };
    Mock::builder().schedules(10).check(program);
    program(&Mock::builder().schedule(Schedule::Latest).build()).unwrap();
}

#[test]
fn dropped_streams_do_not_pile_up() -> Result<()> {
    let (kernel, runs) = counter();
    let device = Mock::builder()
        .schedule(Schedule::Latest)
        .build()
        .device(0)?;
    for opened in 1..=2_000 {
        device
            .stream("brief")?
            .launch(&kernel, Grid::threads(1), ())?;
        assert!(
            (1..=20).contains(&(opened - runs())),
            "{opened}, {}",
            runs()
        );
    }
    Ok(())
}

#[test]
fn the_last_64_dropped_streams_are_remembered_while_an_older_one_is_held() -> Result<()> {
    let simulator = Mock::builder().schedule(gpu_mock::Schedule::Earliest);
    let device = simulator
        .waits(gpu_core::Waits::Explicit)
        .build()
        .device(0)?;
    let main = device.stream("main")?;
    let mut x = main.empty::<u8>(64)?;
    let _held = device.stream("held")?.hold()?;
    for at in 0..64 {
        device.stream("short")?.fill(x.slice_mut(at..=at)?, 1)?;
    }
    let _next = device.stream("next")?;
    let race = main.fill(x.slice_mut(..1)?, 2);
    crate::assert_fails(race, gpu_core::ErrorKind::Race, &["\"short\""]);
    Ok(())
}

#[test]
fn a_read_does_not_wait_for_the_reader_of_a_tensor_that_was_dropped_in_a_capture() {
    Mock::builder().schedules(5).check(|mock| {
        let device = mock.device(0)?;
        let (main, consumer) = (device.stream("main")?, device.stream("consumer")?);
        let x = std::sync::Arc::new(main.upload(&[7f32])?);
        let tensor = consumer.export_read_only(x.clone(), &[1])?;
        let _hold = consumer.hold()?;
        main.capture(|s| {
            consumer.wait(&s.record()?)?;
            drop(tensor);
            s.wait(&consumer.record()?)
        })?;
        assert_eq!(main.download(&*x)?.wait()?, [7.0]);
        Ok(())
    });
}
