//! What calls take from the heap.

use gpulane::mock::{Mock, Schedule};
use gpulane::{Range, Result, Span, range};
use libtest_mimic::Trial;

use crate::harness::tests;
use crate::heap;

pub fn tests() -> Vec<Trial> {
    tests![
        a_range_with_nothing_listening_neither_formats_nor_allocates,
        slices_that_the_host_has_waited_for_leave_nothing_behind,
        streams_and_buffers_that_come_and_go_leave_nothing_behind
    ]
}

fn a_range_with_nothing_listening_neither_formats_nor_allocates() -> Result<()> {
    struct Loud;
    impl std::fmt::Display for Loud {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("the name was formatted")
        }
    }
    range!("the first range looks for tools");
    let before = heap::of_this_thread();
    range!();
    range!("layer {Loud}");
    drop((Range::new(Loud), Span::new(Loud)));
    assert_eq!(heap::of_this_thread(), before);
    Ok(())
}

fn slices_that_the_host_has_waited_for_leave_nothing_behind() -> Result<()> {
    let stream = Mock::builder()
        .trace_limit(0)
        .build()
        .device(0)?
        .stream("main")?;
    let mut log = stream.zeros::<u32>(5000)?;
    let mut live_after = |slots: std::ops::Range<usize>| -> Result<usize> {
        for slot in slots {
            stream.fill(log.slice_mut(slot..=slot)?, 1)?;
            stream.sync()?;
        }
        Ok(heap::live_on_this_thread().cast_unsigned())
    };
    let (warm, later) = (live_after(0..1000)?, live_after(1000..5000)?);
    let growth = later.wrapping_sub(warm).cast_signed();
    assert!(
        growth < 64 << 10,
        "4,000 more slices left {growth} more bytes"
    );
    Ok(())
}

fn streams_and_buffers_that_come_and_go_leave_nothing_behind() -> Result<()> {
    let device = Mock::builder()
        .schedule(Schedule::Earliest)
        .trace_limit(0)
        .build()
        .device(0)?
        .with_waits(gpulane::Waits::Inferred);
    let main = device.stream("main")?;
    let mut total = main.zeros::<u32>(64)?;
    // The host never waits, so nothing but the library's own polling can free anything.
    let mut live_after = |steps: usize| -> Result<usize> {
        for step in 0..steps {
            let part = device.stream("request")?.upload(&[step as u32; 8])?;
            main.copy(&part, total.slice_mut(step % 50..step % 50 + 8)?)?;
        }
        Ok(heap::live_on_this_thread().cast_unsigned())
    };
    let (warm, later) = (live_after(1000)?, live_after(4000)?);
    let growth = later.wrapping_sub(warm).cast_signed();
    assert!(
        growth < 64 << 10,
        "4,000 more steps left {growth} more bytes"
    );
    Ok(())
}
