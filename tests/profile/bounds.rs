//! An endless run takes bounded memory, and says what it left out.

use std::sync::Barrier;

use gpulane::mock::Mock;
use gpulane::profile::{Profile, Profiler};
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
        a_profile_that_has_ended_keeps_no_timeline,
        the_timeline_counts_what_it_drops,
        threads_fill_the_timeline_exactly_whatever_idle_ones_have_borrowed,
        a_device_gets_the_places_that_a_thread_has_not_filled,
        formatted_names_of_any_length_keep_their_own_rows,
        a_known_range_with_a_short_formatted_name_allocates_nothing,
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

/// This thread goes on, and opens no range in a later profile.
fn a_profile_that_has_ended_keeps_no_timeline() -> Result<()> {
    let profiler = Profiler::start(&options(""))?;
    drop(Range::new("step"));
    let before = heap::live();
    for _ in 0..10_000 {
        drop((Range::new("step"), Span::new("request")));
    }
    assert!(heap::live() > before + 400_000);
    drop(profiler.stop());
    assert!(heap::live() < before + 20_000);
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

/// The slices in the timeline that are named `name`.
fn listed(profile: &Profile, name: &str) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let outputs = options(&format!("trace={}", path.display()));
    profile.write(&outputs).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    events
        .filter(|event| event["name"] == name && event["ph"] == "X")
        .count()
}

fn threads_fill_the_timeline_exactly_whatever_idle_ones_have_borrowed() -> Result<()> {
    // Ranges have half of the limit, and the idle thread fills one place.
    for (calls, kept, dropped) in [(500, 2000, 0), (501, 2000, 4), (3000, 2000, 10_000)] {
        let profiler = Profiler::start(&options("timeline.limit=4002"))?;
        drop(Range::new("idle"));
        let pause = Barrier::new(5);
        let work = || {
            (0..100).for_each(|_| drop(Range::new("busy")));
            pause.wait();
            pause.wait();
            (100..calls).for_each(|_| drop(Range::new("busy")));
        };
        let (early, racing) = std::thread::scope(|scope| {
            (0..4).for_each(|_| drop(scope.spawn(work)));
            pause.wait();
            let early = profiler.snapshot();
            pause.wait();
            (early, profiler.snapshot())
        });
        assert_eq!((listed(&early, "busy"), early.dropped_records()), (400, 0));
        assert!((400..=kept).contains(&listed(&racing, "busy")));
        let profile = profiler.stop();
        assert_eq!(
            [listed(&profile, "idle"), listed(&profile, "busy")],
            [1, kept]
        );
        assert_eq!(profile.dropped_records(), dropped);
    }
    Ok(())
}

fn a_device_gets_the_places_that_a_thread_has_not_filled() -> Result<()> {
    let stream = Mock::builder().build().device(0)?.stream("main")?;
    let profiler = Profiler::start(&options("timeline.limit=200"))?;
    drop(Range::new("early"));
    for _ in 0..210 {
        stream.zeros::<u8>(1)?;
    }
    stream.sync()?;
    profiler.snapshot();
    drop(Range::new("late"));
    let profile = profiler.stop();
    let kept = ["early", "fill", "blocked", "late"].map(|name| listed(&profile, name));
    assert_eq!([kept[0], kept[1] + kept[2], kept[3]], [1, 199, 0]);
    Ok(())
}

fn formatted_names_of_any_length_keep_their_own_rows() -> Result<()> {
    let profiler = Profiler::start(&options("report"))?;
    // More names than a thread remembers, with many that end alike.
    let parts = || (0..300).map(|at| (at % 10, "é".repeat(at / 10)));
    for (number, tail) in parts().chain(parts()) {
        range!("{number}{tail}.");
        range!("{number}{tail}.");
    }
    let profile = profiler.stop();
    assert_eq!(profile.ranges().len(), 601);
    for (number, tail) in parts() {
        let name = format!("{number}{tail}.");
        assert_eq!(profile.range(&[&name, &name]).unwrap().calls, 2);
    }
    Ok(())
}

fn a_known_range_with_a_short_formatted_name_allocates_nothing() -> Result<()> {
    let _profiler = Profiler::start(&options("report"))?;
    let allocated = |layer: usize| {
        let before = heap::of_this_thread().0;
        range!("layer {layer}");
        heap::of_this_thread().0 - before
    };
    assert_ne!(allocated(7), 0);
    assert_eq!(allocated(7), 0);
    Ok(())
}
