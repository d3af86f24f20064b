//! The checks below the core, driven through the backend traits.

use std::ops::Range;
use std::sync::Arc;

use gpu_core::ErrorKind::Other;
use gpu_core::Result;
use gpu_core::backend::{Access, Device, Memory, Op, Origin, Region, Stream, StreamDescriptor};
use gpu_mock::{Mock, Schedule};
use proptest::prelude::*;

use crate::{assert_error, assert_fails, next_line};

pub fn stream(device: &dyn Device, name: &str) -> Box<dyn Stream> {
    device.stream(&StreamDescriptor::new(name)).unwrap()
}

#[track_caller]
pub fn submit(stream: &dyn Stream, op: Op<'_>) -> Result<()> {
    // SAFETY: the simulator refuses a bad operation before it runs, and keeps the memory of a good one.
    unsafe { stream.submit(&op, &Origin::caller()) }
}

#[track_caller]
fn fill(stream: &dyn Stream, memory: &Arc<dyn Memory>, range: Range<usize>) -> Result<()> {
    submit(
        stream,
        Op::Fill {
            pattern: &[1],
            to: Region::new(memory, range),
        },
    )
}

fn device(schedule: Schedule) -> Arc<dyn Device> {
    Mock::builder()
        .schedule(schedule)
        .backend()
        .devices()
        .unwrap()
        .remove(0)
}

#[test]
fn a_race_below_the_core_is_a_bug_report_with_both_lines_even_if_the_first_access_has_run()
-> Result<()> {
    let device = device(Schedule::Earliest);
    let (a, b, memory) = (
        stream(&*device, "a"),
        stream(&*device, "b"),
        device.allocate(16)?,
    );
    let first = next_line();
    fill(&*a, &memory, 0..8)?;
    let second = next_line();
    let outcome = fill(&*b, &memory, 6..12);
    assert_fails(
        outcome,
        Other,
        &["bytes 6..8", "bug in gpulane", &first, &second],
    );
    Ok(())
}

#[test]
fn the_host_may_touch_pinned_memory_only_after_seeing_the_work_end() -> Result<()> {
    let device = device(Schedule::Earliest);
    let (stream, memory, pinned) = (
        stream(&*device, "a"),
        device.allocate(8)?,
        device.allocate_pinned(8)?,
    );
    submit(
        &*stream,
        Op::Copy {
            from: Region::new(&pinned, 0..4),
            to: Region::new(&memory, 0..4),
        },
    )?;
    pinned.host_access(0..8, Access::Read)?;
    pinned.host_access(4..8, Access::Write)?;
    assert_fails(
        pinned.host_access(3..8, Access::Write),
        Other,
        &["bytes 3..4", "the host"],
    );
    assert!(stream.record()?.is_done()?);
    pinned.host_access(0..8, Access::Write)
}

#[test]
fn a_broken_rule_fails_a_check_even_if_its_error_is_swallowed() {
    let failure = Mock::builder().try_check(|mock| {
        let device = mock.device(0)?.raw().clone();
        let memory = device.allocate(4)?;
        for name in ["a", "b"] {
            let _ = fill(&*stream(&*device, name), &memory, 0..4);
        }
        Ok(())
    });
    assert_error(failure.unwrap_err().error(), Other, &["nothing orders"]);
}

#[test]
fn an_operation_that_breaks_a_promise_is_refused() -> Result<()> {
    let devices = Mock::builder()
        .devices(2)
        .without(gpu_core::Capability::PeerCopies)
        .backend()
        .devices()?;
    let (stream, near, far) = (
        stream(&*devices[0], "a"),
        devices[0].allocate(8)?,
        devices[1].allocate(8)?,
    );
    let foreign = device(Schedule::Latest).allocate(8)?;
    let copy = |from, to| submit(&*stream, Op::Copy { from, to });
    let cases = [
        (fill(&*stream, &near, 4..9), "outside"),
        (fill(&*stream, &near, 4..4), "empty"),
        (fill(&*stream, &far, 0..4), "cannot reach"),
        (fill(&*stream, &foreign, 0..4), "another backend"),
        (
            copy(Region::new(&near, 0..4), Region::new(&far, 0..4)),
            "cannot reach",
        ),
        (
            copy(Region::new(&near, 0..4), Region::new(&near, 4..7)),
            "sizes",
        ),
        (
            copy(Region::new(&near, 0..4), Region::new(&near, 3..7)),
            "also uses",
        ),
    ];
    cases
        .into_iter()
        .for_each(|(outcome, text)| assert_fails(outcome, Other, &[text]));
    Ok(())
}

#[derive(Clone, Debug)]
enum Call {
    Touch {
        stream: usize,
        bytes: Range<usize>,
        write: bool,
    },
    Record(usize),
    Wait {
        stream: usize,
        event: prop::sample::Index,
    },
    Observe(prop::sample::Index),
    Replace(usize),
}

fn call() -> impl Strategy<Value = Call> {
    let touch = |(stream, start, len, write)| Call::Touch {
        stream,
        bytes: start..start + len,
        write,
    };
    prop_oneof![
        6 => (0..3usize, 0..12usize, 1..5usize, any::<bool>()).prop_map(touch),
        4 => (0..3usize).prop_map(Call::Record),
        4 => (0..3usize, any::<prop::sample::Index>()).prop_map(|(stream, event)| Call::Wait { stream, event }),
        1 => any::<prop::sample::Index>().prop_map(Call::Observe),
        1 => (0..3usize).prop_map(Call::Replace),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    })]

    /// The model keeps, for each stream, the set of all accesses that are ordered before it.
    #[test]
    fn exactly_the_unordered_conflicts_are_refused(calls in prop::collection::vec(call(), 0..100), seed: u64) {
        let device = device(Schedule::Random(seed));
        let memory = device.allocate(16)?;
        let mut streams = [(); 3].map(|()| (stream(&*device, "s"), 0u128));
        let (mut accesses, mut events, mut seen) = (Vec::<(Range<usize>, bool)>::new(), Vec::new(), 0);
        for call in calls {
            match call {
                Call::Touch { stream, bytes, write } => {
                    let (stream, before) = &mut streams[stream];
                    let races = accesses.iter().enumerate().any(|(at, (other, wrote))| {
                        (*before | seen) >> at & 1 == 0 && (write || *wrote) && other.start < bytes.end && bytes.start < other.end
                    });
                    let sink = device.allocate(bytes.len())?;
                    let read = Op::Copy { from: Region::new(&memory, bytes.clone()), to: Region::new(&sink, 0..bytes.len()) };
                    let outcome = if write { fill(&**stream, &memory, bytes.clone()) } else { submit(&**stream, read) };
                    prop_assert_eq!(outcome.is_err(), races);
                    if !races {
                        *before |= 1 << accesses.len();
                        accesses.push((bytes, write));
                    }
                }
                Call::Record(at) => events.push((streams[at].0.record()?, streams[at].1)),
                Call::Replace(at) => streams[at] = (stream(&*device, "s"), 0),
                Call::Wait { .. } | Call::Observe(_) if events.is_empty() => {}
                Call::Wait { stream, event } => {
                    let (event, covered) = event.get(&events);
                    streams[stream].0.wait(&**event, &Origin::caller())?;
                    streams[stream].1 |= covered;
                }
                Call::Observe(event) => {
                    let (event, covered) = event.get(&events);
                    event.wait()?;
                    seen |= covered;
                }
            }
        }
    }
}
