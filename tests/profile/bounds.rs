//! An endless run takes bounded memory, and says what it left out.

use gpulane::mock::Mock;
use gpulane::profile::Profiler;
use gpulane::{Range, Result, Span, range};
use libtest_mimic::Trial;

use crate::harness::tests;
use crate::heap;
use crate::{options, total};

pub fn tests() -> Vec<Trial> {
    tests![
        endless_names_share_a_row_and_keep_what_is_inside_them,
        endless_threads_streams_and_simulators_take_no_more_memory,
        ranges_past_the_depth_or_the_size_of_the_tree_go_to_their_parents,
        the_timeline_counts_what_it_drops,
    ]
}

/// Runs `step` until all has filled up, and then as often again.
fn assert_levels_off(steps: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<()> {
    (0..steps).try_for_each(&mut step)?;
    let full = heap::live();
    (steps..2 * steps).try_for_each(&mut step)?;
    let grown = heap::live().saturating_sub(full);
    assert!(grown < 4 * steps, "{steps} more steps kept {grown} bytes");
    Ok(())
}

fn endless_names_share_a_row_and_keep_what_is_inside_them() -> Result<()> {
    let stream = Mock::builder()
        .trace_limit(0)
        .build()
        .device(0)?
        .stream("main")?;
    let profiler = Profiler::start(&options("timeline.limit=100"))?;
    assert_levels_off(3000, |step| {
        range!("step {step}");
        range!("load");
        stream.upload(&[0u8; 2]).and_then(|_| stream.sync())
    })?;
    let profile = profiler.stop();
    assert_eq!(total(&profile, &[]).uploaded_bytes, 12_000);
    assert_eq!(total(&profile, &["step 999"]).uploaded_bytes, 2);
    assert_eq!(profile.range(&["(others)", "load"]).unwrap().calls, 5000);
    assert!(profile.dropped_records() > 5000);
    Ok(())
}

fn endless_threads_streams_and_simulators_take_no_more_memory() -> Result<()> {
    let profiler = Profiler::start(&options("timeline.limit=20"))?;
    assert_levels_off(300, |step| {
        let work = move || {
            range!("thread");
            let _span = Span::new("span");
            let stream = Mock::builder()
                .build()
                .device(0)?
                .stream(&step.to_string())?;
            stream.upload(&[0u8]).and_then(|_| stream.sync())
        };
        std::thread::spawn(work).join().unwrap()
    })?;
    let profile = profiler.stop();
    let thread = profile.range(&["thread"]).unwrap();
    assert_eq!((thread.calls, thread.total.uploaded_bytes), (600, 600));
    Ok(())
}

fn ranges_past_the_depth_or_the_size_of_the_tree_go_to_their_parents() -> Result<()> {
    let stream = Mock::builder().build().device(0)?.stream("main")?;
    let profiler = Profiler::start(&options("report"))?;
    let long = "é".repeat(5000);
    let mut deep: Vec<_> = (0..300).map(|_| Range::new(&long)).collect();
    stream.upload(&[0u8])?;
    while deep.pop().is_some() {}
    let profile = profiler.snapshot();
    assert_eq!(
        (profile.ranges().len(), profile.dropped_records()),
        (257, 44)
    );
    assert_eq!(profile.ranges()[256].own.uploaded_bytes, 1);
    assert_eq!(profile.ranges()[256].name, long[..1024]);

    for step in 0..30_000 {
        range!("{}", step / 2);
        range!("{step}");
        range!("{step}");
    }
    stream.upload(&[0u8; 2])?;
    let profile = profiler.snapshot();
    assert!(profile.ranges().len() <= 16_384);
    assert_eq!(profile.root().own.uploaded_bytes, 2);
    Ok(())
}

fn the_timeline_counts_what_it_drops() -> Result<()> {
    let stream = Mock::builder().build().device(0)?.stream("main")?;
    for (text, dropped) in [("timeline.limit=6", 14), ("report", 0), ("", 0)] {
        let profiler = Profiler::start(&options(text))?;
        for _ in 0..10 {
            range!("fill");
            stream.zeros::<u8>(1)?;
        }
        assert_eq!(profiler.stop().dropped_records(), dropped, "{text}");
    }
    Ok(())
}
